"""Reads a stream's rows in a shuffled order, so that one long document does not fill a whole step.

Checkpoints store positions in this order: changing it would make resumed runs repeat data.
"""

from functools import lru_cache

from .stream import Batch, Stream, check_request, join, permutation


class ShuffledRows:
    """Cuts the stream into rows of `row_len` tokens, and permutes each `window` of them."""

    def __init__(self, stream: Stream, row_len: int, window: int, seed: int) -> None:
        self._stream = stream
        self._row_len = row_len
        self._window = window
        self._order = lru_cache(4)(lambda n: permutation(window, "rows", seed, n))

    def batch(self, position: int, rows: int, seq_len: int) -> Batch:
        """Returns the rows from `position` on. `seq_len` may be a divisor of `row_len`, which reads the same tokens."""
        check_request(position, rows, seq_len)
        if position % seq_len or self._row_len % seq_len:
            raise ValueError(f"seq_len={seq_len} must divide position={position} and row_len={self._row_len}.")
        starts = range(position, position + rows * seq_len, seq_len)
        return join([self._stream.batch(self.source_of(start), 1, seq_len) for start in starts])

    def source_of(self, position: int) -> int:
        """Returns where the stream holds the token that is read at `position`."""
        row, column = divmod(position, self._row_len)
        number, place = divmod(row, self._window)
        source_row = number * self._window + int(self._order(number)[place])
        return source_row * self._row_len + column
