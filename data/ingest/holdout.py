"""Fills both splits of a corpus whose documents all hashed into one. Copies of a document stay in one split."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..draws import RESERVED_FRACTION
from ..errors import DataError
from ..store.shards import Shard, ShardWriter
from .recipe import Recipe

LARGEST_PREFERRED_SHARE = 0.25  # A document with more of the corpus's tokens is too much to lose from training.


def split_again(folder: Path, shards: list[Shard], recipe: Recipe) -> dict[str, list[Shard]]:
    """Writes new shards for documents that all fell into the same split, as happens when there are few.

    It holds out the document whose length is nearest to the fraction or, if there is only one, its tail. It
    prefers a document that the tokenizer's training left out.
    """
    dtype, fraction = recipe.dtype, recipe.fraction

    def documents() -> Iterator[np.ndarray]:
        return (document for shard in shards for document in shard.documents(folder, dtype))

    total = sum(shard.num_tokens for shard in shards)

    def rank(document: np.ndarray) -> tuple[bool, float, float]:
        drawn = recipe.draw(document)
        is_reserved = recipe.draws_by_text and drawn < RESERVED_FRACTION
        is_preferred = is_reserved and len(document) <= LARGEST_PREFERRED_SHARE * total
        return not is_preferred, abs(len(document) - fraction * total), drawn

    chosen = min(documents(), key=rank)
    group = {document.tobytes() for document in recipe.kept_together(chosen)}
    alone = all(document.tobytes() in group for document in documents())
    length = len(chosen) - 1
    if alone and recipe.has_mask:
        raise DataError("One conversation is too few to hold any out. Add more, or set data.validation_fraction=0.")
    if alone and length < 2:
        raise DataError("One token of text is too little to hold any out. Add text, or set data.validation_fraction=0.")
    cut = min(max(round(length * (1 - fraction)), 1), length - 1)

    with ShardWriter(folder, "train-rest", dtype) as train, ShardWriter(folder, "validation-chosen", dtype) as held:
        for document in documents():
            if alone:
                train.add(np.append(document[:cut], document[-1]))
                held.add(document[cut:])
            elif document.tobytes() in group:
                held.add(document)
            else:
                train.add(document)
        return {"train": train.seal(), "validation": held.seal()}
