"""Expert parallelism: each of R ranks holds E / R consecutive experts, and tokens travel to them and back.

A token goes once to every rank that holds any of its choices, and comes back as the weighted sum of those experts'
outputs. No token is dropped, so the host must read how many each rank sends, once in each forward pass of a layer.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from ..derivatives import define_op
from .passes import steps_of
from .routing import Routing

# This takes tokens, their choices among this rank's experts, their weights, and the number of choices that are not -1.
LocalExperts = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def add_remote_experts(
    base: Tensor | None, n: Tensor, routing: Routing, own_experts: LocalExperts, group: Any, backend: str
) -> Tensor:
    """Returns `base` plus the chosen experts' weighted outputs. All ranks of the process group call it together.

    Args:
        group: the process group's `group_name`.
    """
    ranks = _resolve_process_group(group)
    size, me = ranks.size(), ranks.rank()
    each = len(routing.counts) // size
    destinations = torch.arange(size, device=n.device)[:, None, None]
    travels = (routing.chosen // each == destinations).any(2)  # [R, N]
    travels[me, 0] = True  # No rank then works on an empty tensor.
    leaving = torch.stack([travels.sum(1), routing.counts.view(size, each).sum(1)], 1)
    arriving = _all_to_all(leaving, [1] * size, [1] * size, group)
    sent, _, received, choices = torch.cat([leaving, arriving], 1).T.tolist()

    tokens = travels.nonzero_static(size=sum(sent))[:, 1]
    slots = (travels.flatten().cumsum(0).view_as(travels) - 1).masked_fill(~travels, -1).T.int().contiguous()

    def dispatched(x: Tensor) -> Tensor:
        return _all_to_all(_Spread.apply(x, tokens, slots, backend), sent, received, group)

    weights, chosen = dispatched(torch.cat([routing.weights, routing.chosen], 1)).chunk(2, 1)
    chosen = chosen.detach().int() - me * each
    chosen = chosen.masked_fill((chosen < 0) | (chosen >= each), -1)
    y = own_experts(dispatched(n), chosen, weights.contiguous(), sum(choices))
    return _Collect.apply(base, _all_to_all(y, received, sent, group), tokens, slots, backend)


@define_op("all_to_all", fake=lambda x, sent, received, group: x.new_empty(sum(received), x.shape[1]))
def _all_to_all(x: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    """Sends `sent[r]` rows to each rank r. As an op, selective recomputation keeps its result and sends nothing."""
    out = x.new_empty(sum(received), x.shape[1])
    dist.all_to_all_single(out, x.contiguous(), received, sent, group=_resolve_process_group(group))  # type: ignore[arg-type]
    return out


def _note_return(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, sent, received, group = inputs
    ctx.way_back = (received, sent, group)


_all_to_all.register_autograd(
    lambda ctx, d_out: (_all_to_all(d_out, *ctx.way_back), None, None, None), setup_context=_note_return
)


class _Spread(torch.autograd.Function):
    """Returns `x[tokens]`. Its backward pass adds each token's copies in a fixed order, where indexing's would not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, slots: Tensor, backend: str) -> Tensor:
        ctx.slots, ctx.backend = slots, backend
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple:
        return steps_of(ctx.backend).combine(d_rows, ctx.slots, None, None), None, None, None


class _Collect(torch.autograd.Function):
    """Adds each token's rows to `base`, which may be None."""

    @staticmethod
    def forward(ctx: Any, base: Tensor | None, rows: Tensor, tokens: Tensor, slots: Tensor, backend: str) -> Tensor:
        ctx.tokens = tokens
        return steps_of(backend).combine(rows, slots, None, base)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        return d_out if ctx.needs_input_grad[0] else None, d_out.index_select(0, ctx.tokens), None, None, None
