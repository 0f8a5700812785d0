"""The two ways to add up fp32 gradients between ranks. They travel as `dtype`, and arrive as fp32 again."""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...common.sharding import overlap
from .buckets import Bucket, Finish, cut_into_runs


class ReduceScatter:
    """Leaves each rank with the sum of its own run of `flat`, where the gradients of `weights` lie end to end.

    A bucket falls within the runs of few ranks, and to sum it there would leave the other links idle. So every rank
    sums an equal chunk of every bucket, and one small exchange then takes the chunks to their owners.
    """

    def __init__(
        self, flat: Tensor, weights: Sequence[Tensor], total: int, ranks: ProcessGroup, dtype: torch.dtype
    ) -> None:
        self._flat = flat
        self._ranks = ranks
        count, me = ranks.size(), ranks.rank()
        self._chunks = flat.new_zeros(len(flat) // count, dtype=dtype)  # this rank's, in the order of `flat`

        # Rounded up to whole chunks, a bucket takes a few values from those behind it, which have left before it.
        sizes = [weight.numel() for weight in weights]
        bounds = [count * math.ceil(bound / count) for bound in (0, *accumulate(sizes))]
        runs = cut_into_runs(sizes, total)
        spans = [range(bounds[run.start], bounds[run.stop]) for run in runs]
        self.buckets = [
            Bucket([weights[index] for index in run], functools.partial(self._send, span))
            for run, span in zip(runs, spans)
        ]

        def pieces(summer: int, owner: int) -> list[range]:
            owned = _chunk(range(len(flat)), owner, count)
            return [overlap(_chunk(span, summer, count), owned) for span in reversed(spans)]

        arriving = [pieces(summer=rank, owner=me) for rank in range(count)]
        self._sent = [sum(map(len, pieces(summer=me, owner=rank))) for rank in range(count)]
        self._received = [sum(map(len, of_rank)) for of_rank in arriving]
        self._targets = [flat[piece.start : piece.stop] for of_rank in arriving for piece in of_rank if piece]

    def collect(self) -> None:
        """Once all buckets are summed, puts the sums into this rank's run. The other runs keep their local values."""
        received = self._chunks.new_empty(sum(self._received))
        sent = self._chunks[: sum(self._sent)]
        dist.all_to_all_single(received, sent, self._received, self._sent, group=self._ranks)
        if self._targets:
            torch._foreach_copy_(self._targets, received.split([len(target) for target in self._targets]))

    def _send(self, span: range) -> Finish:
        if not span:
            return lambda: None
        count = self._ranks.size()
        values = self._flat[span.start : span.stop].to(self._chunks.dtype)
        chunk = self._chunks[span.start // count : span.stop // count]
        return dist.reduce_scatter_tensor(chunk, values, group=self._ranks, async_op=True).wait


def all_reduce_buckets(
    flat: Tensor, weights: Sequence[Tensor], sizes: Sequence[int], total: int, ranks: ProcessGroup, dtype: torch.dtype
) -> list[Bucket]:
    """Buckets that leave every rank with the mean of `flat`, which has `sizes` values for each of `weights`."""

    def send(values: Tensor) -> Finish:
        communication_dtype = values.to(dtype)
        work = dist.all_reduce(communication_dtype, group=ranks, async_op=True)

        def finish() -> None:
            work.wait()
            values.copy_(communication_dtype).div_(ranks.size())

        return finish

    bounds = [0, *accumulate(sizes)]
    return [
        Bucket([weights[index] for index in run], functools.partial(send, flat[bounds[run.start] : bounds[run.stop]]))
        for run in cut_into_runs(sizes, total)
    ]


def _chunk(span: range, rank: int, ranks: int) -> range:
    length = len(span) // ranks
    return span[rank * length : (rank + 1) * length]
