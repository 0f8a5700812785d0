"""Reads one source as shuffled rows, some of which may be filled with shorter sequences from all over the text.

Each epoch of the source's token stream is cut into rows, and those are divided into windows and permuted within each.
The rows that are to hold shorter sequences pool their tokens, which are cut and permuted again. Every row thus has the
same shape, and an epoch still reads each token once.

A window must hold many documents, or a model adapts to the few that it has, and the loss jumps when the next window
begins. Yet it must leave most of a large source untouched, because a branch with rows of another length can continue
only after its end.

Checkpoints store positions in this order: changing it, or the constants, would make resumed runs repeat data.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from .stream import Batch, Span, TokenStream, ceil_div, check_request, join, permutation

WINDOW_DOCUMENTS = 1 << 16  # A window has room for this many documents of the source's average length.
WINDOW_SEQUENCES = 1 << 21  # A window stops growing at this many sequences, whose starts are held in memory.
WINDOW_TOKENS = 1 << 26  # Every window has room for at least this many tokens, and for `WINDOW_ROWS` rows.
WINDOW_ROWS = 64


class LengthShare(NamedTuple):
    """From `position` on, until a later entry begins, this share of the rows is filled with sequences of `length`."""

    position: int
    length: int
    share: float


class RowStream:
    """Serves the tokens of `stream` from position `first` on, in rows of `row_len`. Positions are those of `stream`.

    Args:
        mix: the schedule of shorter sequences, in order of position. Each length divides `row_len`.
    """

    def __init__(self, stream: TokenStream, row_len: int, first: int = 0, mix: Sequence[LengthShare] = ()) -> None:
        self.tokens_per_epoch = stream.tokens_per_epoch
        self.first = first
        self._stream = stream
        self._row_len = row_len
        self._mix = mix
        shortest = min((entry.length for entry in mix), default=row_len)
        tokens = WINDOW_DOCUMENTS * stream.corpus.num_tokens // stream.corpus.num_documents
        tokens = max(min(tokens, WINDOW_SEQUENCES * shortest), WINDOW_TOKENS)
        self._window_rows = max(tokens // row_len, WINDOW_ROWS)
        self._plan = lru_cache(2)(self._plan_window)

    def batch(self, position: int, rows: int, seq_len: int) -> Batch:
        """Returns the rows from `position` on. Each of their sequences starts a document."""
        check_request(position, rows, seq_len)
        sequences = (x for row in range(rows) for x in self._sequences(position + row * seq_len, seq_len))
        return join([self._stream.batch(start, 1, length) for start, length in sequences], seq_len)

    def spans(self, position: int, count: int) -> list[Span]:
        """Returns where the corpus holds the `count` inputs from `position` on."""
        return [span for sequence in self._sequences(position, count) for span in self._stream.spans(*sequence)]

    def window_end(self, position: int) -> int:
        """Returns the position up to which the token stream has been touched by the rows before `position`."""
        rows = ceil_div(position - self.first, self._row_len)
        return self.first + (self._window_of(rows - 1).stop * self._row_len if rows else 0)

    def _sequences(self, position: int, count: int) -> Iterator[tuple[int, int]]:
        """Yields the `count` tokens from `position` on, as starts in the token stream and lengths."""
        end = position + count
        while position < end:
            row, column = divmod(position - self.first, self._row_len)
            window = self._window_of(row)
            lengths, places, starts = self._plan(window)
            length = int(lengths[row - window.start])
            number, skipped = divmod(column, length)
            taken = min(length - skipped, end - position)
            yield int(starts[length][places[row - window.start], number]) + skipped, taken
            position += taken

    def _window_of(self, row: int) -> range:
        """Returns the rows that are shuffled with this one. A row that spans the end of an epoch keeps its place."""
        epoch = (self.first + row * self._row_len) // self.tokens_per_epoch
        low = max(0, ceil_div(epoch * self.tokens_per_epoch - self.first, self._row_len))
        high = ((epoch + 1) * self.tokens_per_epoch - self.first) // self._row_len
        if row >= high:
            return range(row, row + 1)
        windows = ceil_div(high - low, self._window_rows)
        size = ceil_div(high - low, windows)
        start = row - (row - low) % size
        return range(start, min(start + size, high))

    def _plan_window(self, window: range) -> tuple[np.ndarray, np.ndarray, dict[int, np.ndarray]]:
        """Returns each row's sequence length, its place among the rows of that length, and their sequences' starts."""
        begin = self.first + window.start * self._row_len
        row_starts = begin + permutation(len(window), "window", self._stream.seed, begin) * self._row_len
        lengths = self._lengths(window)
        places = np.empty_like(lengths)
        starts = {}
        for length in np.unique(lengths).tolist():
            pool = lengths == length
            places[pool] = np.arange(pool.sum())
            cut = row_starts[pool, None] + np.arange(0, self._row_len, length)
            if length < self._row_len:
                cut = cut.ravel()[permutation(cut.size, "window", self._stream.seed, begin, length)].reshape(cut.shape)
            starts[length] = cut
        return lengths, places, starts

    def _lengths(self, window: range) -> np.ndarray:
        """Returns the length of the sequences in each row.

        Of a stage's first rows, its first length takes its rounded share, the next its share of the rest, and so on.
        """
        lengths = np.full(len(window), self._row_len)
        for position, stage in groupby(self._mix, lambda entry: entry.position):
            numbers = np.arange(window.start, window.stop) - (position - self.first) // self._row_len
            is_open = numbers >= 0
            lengths[is_open] = self._row_len
            rest = 1.0
            for _, length, share in stage:
                ratio = share / rest if share < rest else 1.0
                before, after = (np.floor(n * ratio + 0.5).astype(np.int64) for n in (numbers, numbers + 1))
                lengths[is_open & (after > before)] = length
                is_open &= after == before
                numbers = numbers - before
                rest -= share
        return lengths
