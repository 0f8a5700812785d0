"""Extracts and exchanges the last few tokens of each document, which are the state of a layer with a bounded window.

A *tail* is `[documents, size, ...]`, with the newest token last. Zeros stand before a document's start.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .derivatives import define_op
from .lightning.split import Split


def last_tokens(x: Tensor, starts: Tensor, ends: Tensor, size: int) -> Tensor:
    """Returns the tails of the documents that lie from `starts` to `ends` in x `[N, ...]`."""
    tokens = ends[:, None] - size + torch.arange(size, device=x.device)
    gathered = x.index_select(0, tokens.clamp(min=0).flatten()).view(*tokens.shape, *x.shape[1:])
    return only(tokens >= starts[:, None], gathered)


def only(wanted: Tensor, x: Tensor) -> Tensor:
    """Zeroes x wherever its first axes are not `wanted`. No gradient reaches those places, not even NaN."""
    return torch.where(wanted.view(*wanted.shape, *[1] * (x.ndim - wanted.ndim)), x, 0)


def newest(counts: Tensor, size: int) -> Tensor:
    """Returns `[documents, size]`: which places of each tail its last `counts` tokens take."""
    return torch.arange(size, device=counts.device) >= size - counts[:, None]


def tails_from_earlier_ranks(x: Tensor, size: int, split: Split) -> Tensor:
    """Fetches, for each row, the tail that its first document has where this rank's tokens x `[N, ...]` begin.

    A rank exchanges tokens only with those that are within `size` columns of it.
    """
    assert split.before is not None
    rows = x.reshape(len(split.before), -1, x[0].numel())
    columns = _exchange(rows[:, -size:].transpose(0, 1), size, split.length, split.group)
    tails = columns.transpose(0, 1).reshape(len(rows), size, *x.shape[1:])
    return only(newest(split.before, size), tails)


def rank_columns(length: int, rank: int, ranks: int) -> range:
    """Returns the columns that a rank holds of rows with that length."""
    return range(length * rank // ranks, length * (rank + 1) // ranks)


def _empty_before(last: Tensor, size: int, *_: Any) -> Tensor:
    return last.new_empty(size, *last.shape[1:])


@define_op("exchange_tails", fake=_empty_before)
def _exchange(last: Tensor, size: int, length: int, group: str) -> Tensor:
    """Sends this rank's `last` columns `[up to size, rows, channels]`, and returns the `size` before its first."""
    route = _Route(size, length, group)
    outgoing = torch.cat([last[_within(columns, route.offered)] for columns in route.sent])
    incoming = route.all_to_all(outgoing, sent=route.sent, received=route.received)
    return F.pad(incoming, (0, 0, 0, 0, size - len(incoming), 0))


def _empty_last(d_before: Tensor, offered: int, *_: Any) -> Tensor:
    return d_before.new_empty(offered, *d_before.shape[1:])


@define_op("exchange_tails_backward", fake=_empty_last)
def _return_gradients(d_before: Tensor, offered: int, length: int, group: str) -> Tensor:
    """Sends each column's gradient back to the rank that holds it, which adds up those of all later ranks."""
    route = _Route(len(d_before), length, group)
    outgoing = d_before[len(d_before) - sum(map(len, route.received)) :]
    incoming = route.all_to_all(outgoing, sent=route.received, received=route.sent)
    d_last = _empty_last(d_before, offered).zero_()
    for columns, gradient in zip(route.sent, incoming.split([len(columns) for columns in route.sent])):
        d_last[_within(columns, route.offered)] += gradient
    return d_last


class _Route:
    """Which columns this rank sends to each of its group, and which it receives from each."""

    def __init__(self, size: int, length: int, group: str) -> None:
        self._group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
        rank = dist.get_rank(self._group)
        ranks = dist.get_world_size(self._group)
        held = [rank_columns(length, other, ranks) for other in range(ranks)]
        wanted = [range(columns.start - size, columns.start) for columns in held]
        self.offered = held[rank][-size:]
        self.sent = [_overlap(held[rank], columns) for columns in wanted]
        self.received = [_overlap(columns, wanted[rank]) for columns in held]

    def all_to_all(self, outgoing: Tensor, sent: list[range], received: list[range]) -> Tensor:
        incoming = outgoing.new_empty(sum(map(len, received)), *outgoing.shape[1:])
        dist.all_to_all_single(
            incoming,
            outgoing.contiguous(),
            output_split_sizes=[len(columns) for columns in received],
            input_split_sizes=[len(columns) for columns in sent],
            group=self._group,
        )
        return incoming


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(columns: range, whole: range) -> slice:
    """Returns where some columns, which may be none, lie in a tensor that holds `whole`."""
    first = columns.start - whole.start
    return slice(first, first + len(columns))


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    last, _, ctx.length, ctx.group = inputs
    ctx.offered = last.shape[0]


def _backward(ctx: Any, d_before: Tensor) -> tuple:
    return _return_gradients(d_before, ctx.offered, ctx.length, ctx.group), None, None, None


_exchange.register_autograd(_backward, setup_context=_save)
