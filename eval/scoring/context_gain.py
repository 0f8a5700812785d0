"""Measures what a model gains from a longer context, as the loss of the same tokens after contexts of several lengths.

The loss by position cannot show this, because each position has other tokens, and late ones only occur in long texts.
"""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...common.errors import ConfigError
from ...common.progress import progress_bar
from ..options import ContextRange
from .likelihood import Text, score_texts
from .perplexity import Document


def sample_passages(documents: Iterable[Document], length: int, count: int, seed: int, source: str) -> list[np.ndarray]:
    """Draws up to `count` passages of `length` inputs and one more id, evenly from all that the documents hold."""
    generator = random.Random(seed)
    passages = (ids[at : at + length + 1] for ids, _ in documents for at in range(0, len(ids) - length, length))
    kept: list[np.ndarray] = []
    for number, passage in enumerate(passages):  # This is reservoir sampling.
        if number < count:
            kept.append(passage.copy())
        elif (place := generator.randrange(number + 1)) < count:
            kept[place] = passage.copy()
    if not kept:
        raise ConfigError(
            f"No document of {source} has more than {length:,} tokens. Lower context, or name other data."
        )
    return kept


def score_contexts(model: Any, passages: Sequence[np.ndarray], ranges: Sequence[ContextRange]) -> list[dict[str, Any]]:
    """Scores the tokens of each passage that have enough context for every range, once for each range.

    A range's gain is the first range's loss minus its own. The standard error is that of the passages' gains.
    """
    first = max(context.least for context in ranges)
    targets = len(passages[0]) - 1 - first
    losses = np.zeros((len(ranges), len(passages)))
    with progress_bar("tokens") as progress:
        advance = partial(progress.advance, progress.add_task("", total=None))
        for own, context in zip(losses, ranges):
            texts = (text for passage in passages for text in _windows(passage, first, context))
            logprobs = np.concatenate([scores.logprobs[0] for scores in score_texts(model, texts, advance)])
            own[:] = -logprobs.reshape(len(passages), targets).mean(1)
    return [
        {
            **context._asdict(),
            "passages": len(passages),
            "tokens": targets * len(passages),
            "loss": float(own.mean()),
            "gain": float(gains.mean()),
            "gain_stderr": float(gains.std(ddof=1)) / math.sqrt(len(gains)) if len(gains) > 1 else None,
        }
        for context, own, gains in zip(ranges, losses, losses[0] - losses)
    ]


def _windows(passage: np.ndarray, first: int, context: ContextRange) -> Iterator[Text]:
    """Yields overlapping windows that score each id after `passage[first]` once, with a context in this range."""
    stride = context.most - context.least
    for scored in range(first, len(passage) - 1, stride):
        yield Text.of(passage[scored - context.least : scored + stride + 1], context=context.least + 1)
