"""Ids that another program tokenised -> documents as a corpus stores them."""

from collections.abc import Generator
from itertools import pairwise

import numpy as np

from ..errors import DataError
from ..formats.records import Ids
from ..origins.sources import Part
from ..tokenizer import Encoder
from .cursor import Cursor, records_after


def import_parts(
    parts: list[Part], start: Cursor, encoder: Encoder
) -> Generator[tuple[Cursor, list[np.ndarray]], None, None]:
    """As `encode_parts`, for parts that hold ids."""
    for cursor, ids in records_after(parts, start, Ids):
        yield cursor, as_documents(ids, encoder) if ids else []


def as_documents(ids: Ids, encoder: Encoder) -> list[np.ndarray]:
    """Each ends with the end-of-text token, whether that stood after it, before it, or nowhere."""
    if len(ids.values) == 0:
        return []
    _check_range(ids, encoder)
    eos = encoder.eos_token_id
    values = ids.values.astype(encoder.dtype, copy=False)
    unclosed = ids.ends[values[ids.ends - 1] != eos]
    if len(unclosed):
        values = np.insert(values, unclosed, eos)
    padding = encoder.tokenizer.pad_token_id if ids.may_be_padded else None
    if padding not in (None, eos, encoder.tokenizer.unk_token_id):
        values = values[values != padding]
    edges = [0, *(np.flatnonzero(values == eos) + 1).tolist()]
    return [values[start:end] for start, end in pairwise(edges) if end - start > 1]


def _check_range(ids: Ids, encoder: Encoder) -> None:
    for id_ in (int(ids.values.min()), int(ids.values.max())):
        if not 0 <= id_ < encoder.vocab_size:
            raise DataError(
                f"{ids.place} has the id {id_:,}, and the tokenizer {encoder.name!r} has only 0 to "
                f"{encoder.vocab_size - 1:,}. Set tokenizer to the one that wrote it, and check any token_dtype."
            )
