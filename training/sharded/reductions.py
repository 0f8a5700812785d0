"""Bucketed reduce-scatter and all-reduce of fp32 gradients, which are cast to `dtype` for communication."""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...common.sharding import overlap
from .buckets import Bucket, Finish, assign_buckets


class ReduceScatter:
    """Gives each rank the sum over all ranks of its own shard of `flat`, the concatenated gradients of `weights`.

    A bucket overlaps the shards of only a few ranks, so reducing it to its owners would leave the other links idle.
    Instead every rank reduces an equal chunk of every bucket, and one all-to-all then moves the chunks to their owners.
    """

    def __init__(
        self, flat: Tensor, weights: Sequence[Tensor], total: int, ranks: ProcessGroup, dtype: torch.dtype
    ) -> None:
        self._flat = flat
        self._ranks = ranks
        count, me = ranks.size(), ranks.rank()
        self._chunks = flat.new_zeros(len(flat) // count, dtype=dtype)  # This rank's chunks, in the order of `flat`.

        # Bucket boundaries are rounded up to a multiple of the world size. A bucket may thus include a few elements of
        # the next parameter, whose gradient is already complete because the backward pass runs in reverse order.
        sizes = [weight.numel() for weight in weights]
        bounds = [count * math.ceil(bound / count) for bound in (0, *accumulate(sizes))]
        groups = assign_buckets(sizes, total)
        spans = [range(bounds[indices.start], bounds[indices.stop]) for indices in groups]
        self.buckets = [
            Bucket([weights[index] for index in indices], functools.partial(self._send, span))
            for indices, span in zip(groups, spans)
        ]

        def pieces(reducer: int, owner: int) -> list[range]:
            owned = _chunk(range(len(flat)), owner, count)
            return [overlap(_chunk(span, reducer, count), owned) for span in reversed(spans)]

        arriving = [pieces(reducer=rank, owner=me) for rank in range(count)]
        self._sent = [sum(map(len, pieces(reducer=me, owner=rank))) for rank in range(count)]
        self._received = [sum(map(len, of_rank)) for of_rank in arriving]
        self._targets = [flat[piece.start : piece.stop] for of_rank in arriving for piece in of_rank if piece]

    def collect(self) -> None:
        """Moves the reduced chunks into this rank's shard after all buckets have finished. The rest stays unreduced."""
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
    """Returns buckets that average `flat` over the ranks. It holds `sizes[i]` elements for `weights[i]`."""

    def send(values: Tensor) -> Finish:
        buffer = values.to(dtype)
        work = dist.all_reduce(buffer, group=ranks, async_op=True)

        def finish() -> None:
            work.wait()
            values.copy_(buffer).div_(ranks.size())

        return finish

    bounds = [0, *accumulate(sizes)]
    return [
        Bucket(
            [weights[index] for index in indices],
            functools.partial(send, flat[bounds[indices.start] : bounds[indices.stop]]),
        )
        for indices in assign_buckets(sizes, total)
    ]


def _chunk(span: range, rank: int, ranks: int) -> range:
    length = len(span) // ranks
    return span[rank * length : (rank + 1) * length]
