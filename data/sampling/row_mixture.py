"""Mixes sources row by row, as conversations and shuffled rows need, since such a row has only one source.

Checkpoints store positions in this order: changing it would make resumed runs repeat data.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from .mixture import Mixture, Piece
from .packing import PackedStream
from .row_stream import LengthShare, RowStream
from .stream import Batch, TokenStream, check_request, join


class RowMixtureStream:
    """Interleaves the sources' rows of one `seq_len`. A weight is a share of the rows.

    Args:
        firsts: the sources whose rows are shuffled, each with the position at which its shuffled rows begin.
        mix: the schedule of shorter sequences, by positions in this stream. Each of those sources follows it.
    """

    def __init__(
        self,
        mixture: Mixture,
        seed: int | None,
        seq_len: int,
        starts: Mapping[str, int] | None = None,
        splits_long: bool = False,
        firsts: Mapping[str, int] | None = None,
        mix: Sequence[LengthShare] = (),
    ) -> None:
        self._shares = mixture.shares
        self._seq_len = seq_len
        self._starts = starts or {}
        self.streams: dict[str, PackedStream | RowStream | TokenStream] = {}
        for name, corpus in mixture.corpora.items():
            if corpus.chat:
                self.streams[name] = PackedStream(corpus, seq_len, seed, splits_long)
            elif firsts and name in firsts:
                self.streams[name] = RowStream(
                    TokenStream(corpus, seed), seq_len, firsts[name], self._mix_of(name, mix)
                )
            else:
                self.streams[name] = TokenStream(corpus, seed)

    def batch(self, position: int, rows: int, seq_len: int) -> Batch:
        check_request(position, rows, seq_len)
        places = (self._place(position + row * seq_len, seq_len) for row in range(rows))
        return join([self.streams[name].batch(start, 1, seq_len) for name, start in places])

    def pieces(self, position: int, count: int) -> list[Piece]:
        """Returns where the inputs of one row come from. Any padding follows them."""
        name, start = self._place(position, count)
        return [Piece(name, *span) for span in self.streams[name].spans(start, count)]

    def tokens_by_source(self, position: int) -> dict[str, int]:
        """Returns each source's position in its own stream.

        The first source takes its rounded share of the rows, the next its share of the remaining rows, and so on.
        """
        rows = position // self._seq_len
        rest = Fraction(1)
        counts = {}
        for name, share in self._shares.items():
            own = math.floor(rows * share / rest + Fraction(1, 2))
            counts[name] = self._starts.get(name, 0) + own * self._seq_len
            rows -= own
            rest -= share
        return counts

    def _mix_of(self, name: str, mix: Sequence[LengthShare]) -> list[LengthShare]:
        """Translates a schedule to one source's positions, without the stages in which that source has no row."""
        own = {entry.position: self.tokens_by_source(entry.position)[name] for entry in mix}
        last_stages = {position: stage for stage, position in own.items()}.values()
        return [entry._replace(position=own[entry.position]) for entry in mix if entry.position in last_stages]

    def _place(self, position: int, seq_len: int) -> tuple[str, int]:
        """Returns the source of a row, or of an even part of one, and its position in that source's stream."""
        if self._seq_len % seq_len or position % seq_len:
            raise ValueError(f"These rows are packed for seq_len={self._seq_len}, not {seq_len} at {position}.")
        before = self.tokens_by_source(position)
        after = self.tokens_by_source(position + self._seq_len)
        return next((name, before[name] + position % self._seq_len) for name in before if after[name] > before[name])
