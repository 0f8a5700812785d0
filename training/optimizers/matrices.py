"""Applies a function to whole matrices that are sharded between ranks. One rank processes each matrix."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...common.sharding import Sharding

BATCH_VALUES = 2**26  # One call gets at most this many values, which bounds the function's memory.


class Matrix(NamedTuple):
    parameter: int  # its index in the group
    start: int  # where it begins in the flattened parameter, which may stack several matrices
    rows: int
    columns: int

    @property
    def values(self) -> range:
        return range(self.start, self.start + self.rows * self.columns)


class _Batch(NamedTuple):
    shape: tuple[int, int, int]
    pieces: list[slice]  # Concatenated, these slices of what the rank receives are the matrices.


class ShardedMatrices:
    """The `matrices` of one parameter group, in order. `ranks` is None if the group is not sharded.

    Each rank processes an equally large range of them. Under ZeRO-1 and ZeRO-2 that is nearly the range that it holds,
    so only the matrices that straddle two partitions are communicated.
    """

    def __init__(self, matrices: Sequence[Matrix], sharding: Sharding, ranks: ProcessGroup | None = None) -> None:
        self._ranks = ranks if sharding.ranks > 1 else None
        me = 0 if ranks is None else ranks.rank()
        workers = _workers(matrices, sharding.ranks)
        mine = [matrix for matrix, worker in zip(matrices, workers) if worker == me]

        def place(rank: int, matrix: Matrix) -> slice:
            return sharding.place(rank, matrix.parameter, matrix.values)

        # A worker gets a rank's shard from its own first matrix to the next worker's, with any padding.
        firsts = [next((m for m, w in zip(matrices, workers) if w >= worker), None) for worker in range(sharding.ranks)]

        def cut(rank: int, worker: int) -> int:
            first = firsts[worker] if worker < sharding.ranks else None
            return sharding.length if first is None else place(rank, first).start

        self._sent = [stop - start for start, stop in pairwise(cut(me, w) for w in range(sharding.ranks + 1))]
        self._received = [cut(rank, me + 1) - cut(rank, me) for rank in range(sharding.ranks)]
        arrivals = [0, *accumulate(self._received)]

        def pieces(matrix: Matrix) -> list[slice]:
            moved = [_moved(place(rank, matrix), by=arrivals[rank] - cut(rank, me)) for rank in range(sharding.ranks)]
            return [piece for piece in moved if piece.stop > piece.start]

        self._batches = [
            _Batch((len(batch), batch[0].rows, batch[0].columns), _joined(x for m in batch for x in pieces(m)))
            for batch in _of_equal_shapes(mine)
        ]

    def apply(self, function: Callable[[Tensor], Tensor], shard: Tensor) -> None:
        """Transforms this rank's `shard` in place by a function of `[n, rows, columns]`. All ranks call it together."""
        mine = shard
        if self._ranks is not None:
            mine = shard.new_empty(sum(self._received))
            dist.all_to_all_single(mine, shard, self._received, self._sent, group=self._ranks)
        for batch in self._batches:
            pieces = [mine[piece] for piece in batch.pieces]
            result = function(torch.cat(pieces).view(batch.shape)).flatten()
            torch._foreach_copy_(pieces, result.split([piece.stop - piece.start for piece in batch.pieces]))
        if self._ranks is not None:
            dist.all_to_all_single(shard, mine, self._sent, self._received, group=self._ranks)


def _workers(matrices: Sequence[Matrix], ranks: int) -> list[int]:
    """Splits all values evenly between the ranks, and assigns each matrix to the rank that gets its midpoint."""
    bounds = [0, *accumulate(len(matrix.values) for matrix in matrices)]
    return [(start + stop) * ranks // (2 * bounds[-1]) for start, stop in pairwise(bounds)]


def _of_equal_shapes(matrices: Sequence[Matrix]) -> list[list[Matrix]]:
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.rows, matrix.columns].append(matrix)
    batches = []
    for (rows, columns), equal in by_shape.items():
        count = max(1, BATCH_VALUES // (rows * columns))
        batches += [equal[start : start + count] for start in range(0, len(equal), count)]
    return batches


def _joined(pieces: Iterable[slice]) -> list[slice]:
    """Merges adjacent slices, because each slice adds CPU overhead to every step."""
    joined: list[slice] = []
    for piece in pieces:
        if joined and joined[-1].stop == piece.start:
            piece = slice(joined.pop().start, piece.stop)
        joined.append(piece)
    return joined


def _moved(piece: slice, by: int) -> slice:
    return slice(piece.start + by, piece.stop + by)
