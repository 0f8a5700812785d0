"""Tokenises text that has no safe place to cut, such as a genome or Chinese, in bounded memory.

A window's first and last tokens may differ from those of the whole text. So windows overlap, and two are joined
where they give the same tokens for the middle of their overlap.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from .errors import DataError

WINDOW_CHARS = 1 << 15
OVERLAP_CHARS = 1 << 12  # This is several times the longest tokens, which are runs of spaces.
MAX_WINDOW_CHARS = 1 << 21  # windows that cannot be joined are doubled, up to this
SHIFTS = 32  # The next window is tried at this many starts, since in "aaaa..." a prepended space shifts every token.


class _CannotJoin(Exception):
    """Two windows cannot be joined at this place in the text."""


class _Window(NamedTuple):
    start: int
    end: int
    ids: np.ndarray
    positions: np.ndarray  # where each token starts in the whole text

    def between(self, start: int, end: int) -> np.ndarray:
        """Returns the ids and, in a second row, the positions of the tokens that start in a range."""
        inside = (start <= self.positions) & (self.positions < end)
        return np.stack([self.ids[inside], self.positions[inside]])


def encode_in_windows(backend: Tokenizer, text: str, dtype: np.dtype) -> np.ndarray:
    """Returns the text's ids, using the smallest windows that can be joined."""
    size = WINDOW_CHARS
    while size <= MAX_WINDOW_CHARS:
        try:
            return np.concatenate([ids.astype(dtype) for ids in _stretches(backend, text, size)])
        except _CannotJoin as error:
            [place] = error.args
            size *= 2
    raise DataError(
        f"The tokenizer finds no place to divide {MAX_WINDOW_CHARS:,} characters around {text[place : place + 40]!r}. "
        "Break that text up, or set another data.tokenizer."
    )


def _stretches(backend: Tokenizer, text: str, size: int) -> Iterator[np.ndarray]:
    """Yields the ids between one join of two windows and the next."""
    window = _encode(backend, text, start=0, size=size)
    done = 0
    while window.end < len(text):
        following = _following(backend, text, window)
        join = window.end - OVERLAP_CHARS // 2
        ids, _ = window.between(done, join)
        yield ids
        window = following
        done = join
    yield window.ids[window.positions >= done]


def _following(backend: Tokenizer, text: str, window: _Window) -> _Window:
    """Returns a window that starts near the end of this one and agrees with it."""
    overlap_start = window.end - OVERLAP_CHARS
    middle = (overlap_start + OVERLAP_CHARS // 4, window.end - OVERLAP_CHARS // 4)
    expected = window.between(*middle)
    if expected.size:
        token_start = int(window.positions[window.positions >= overlap_start][0])
        for shift in range(SHIFTS):
            following = _encode(backend, text, start=token_start - shift, size=window.end - window.start)
            if np.array_equal(following.between(*middle), expected):
                return following
    raise _CannotJoin(overlap_start)


def _encode(backend: Tokenizer, text: str, start: int, size: int) -> _Window:
    # A batch call frees the GIL.
    [encoding] = backend.encode_batch([text[start : start + size]], add_special_tokens=False)
    positions = start + np.array([first for first, _ in encoding.offsets], np.int64)
    return _Window(start, start + size, np.array(encoding.ids, np.int64), positions)
