"""Lightning Attention over rows that are split between ranks, each holding one slice of every row.

A slice acts on the state as `S -> keep S + own`, where `keep` is its total decay, or 0 if a document starts in it.
Each rank computes its local state `own`, one all-gather exchanges those states, and all ranks then sweep at
the same time. The backward pass mirrors this with dS.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..derivatives import define_op
from .chunked import own_states as torch_states
from .op import attention
from .passes import activated_qkv, split_qkv


class Edges(NamedTuple):
    """Where each row of a slice meets its neighbours. All three are `[rows]`."""

    first: Tensor  # the document that receives the state
    last: Tensor  # the document that hands it on
    continues: Tensor  # whether the first document began before this slice

    def receive(self, states: Tensor, documents: int) -> Tensor:
        """Gives each row's state to the document that continues there, and zeros to all other documents."""
        states = torch.where(self.continues.view(-1, *[1] * (states.ndim - 1)), states, 0)
        return states.new_zeros(documents, *states.shape[1:]).index_copy(0, self.first, states)


class Split(NamedTuple):
    """How this rank's tokens join those of the others."""

    group: str  # a process group's `group_name`, since an op cannot take the group. Its ranks hold the slices in order.
    edges: Edges
    # Layers with a bounded window exchange tokens instead of states, and need these two fields.
    length: int = 0  # of a whole row
    before: Tensor | None = None  # int32 [rows]: the tokens that each row's first document has on earlier ranks


def split_attention(
    inputs: list[Tensor], log_decay: Tensor, cu_seqlens: Tensor, scale: float, backend: str, split: Split, silu: bool
) -> Tensor:
    """Returns this rank's outputs, for the arguments of `attention`."""
    # The exchanges take no part in autograd: every gradient comes from the backward pass of `attention`.
    fixed_inputs = [x.detach() for x in inputs]
    fixed_decay = log_decay.detach()
    first, last, continues = split.edges
    initial = exchange_states(
        inputs=fixed_inputs, silu=silu, do=None, log_decay=fixed_decay, cu_seqlens=cu_seqlens, scale=scale,
        first=first, last=last, continues=continues, group=split.group, backend=backend,
    )  # fmt: skip
    needs_backward = torch.is_grad_enabled()
    o, final, _ = attention(inputs, log_decay, initial, cu_seqlens, scale, needs_backward, backend, silu)
    if not needs_backward:
        return o
    options = _Options(group=split.group, scale=scale, backend=backend, silu=silu)
    return _LaterRanks.apply(o, final, options, fixed_decay, cu_seqlens, first, last, continues, *fixed_inputs)


class _Options(NamedTuple):
    """The arguments of `exchange_states` that are not tensors."""

    group: str
    scale: float
    backend: str
    silu: bool


class _LaterRanks(torch.autograd.Function):
    """Passes o through. Its backward pass gives the final states the gradient of the later ranks' outputs."""

    @staticmethod
    def forward(ctx: Any, o: Tensor, final: Tensor, options: _Options, *tensors: Tensor) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        return o.clone()

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple:
        tensors = ctx.saved_tensors
        log_decay, cu_seqlens, first, last, continues, *inputs = tensors
        group, scale, backend, silu = ctx.options
        d_final = exchange_states(
            inputs=inputs, silu=silu, do=do, log_decay=log_decay, cu_seqlens=cu_seqlens, scale=scale,
            first=first, last=last, continues=continues, group=group, backend=backend,
        )  # fmt: skip
        no_gradients = [None] * (1 + len(tensors))  # for the options and the saved tensors
        return do, d_final, *no_gradients


def _empty_states(inputs: list[Tensor], do: Tensor | None, log_decay: Tensor, cu_seqlens: Tensor, *_: Any) -> Tensor:
    _q, k, v = split_qkv(inputs)
    return log_decay.new_empty(cu_seqlens.shape[0] - 1, *k.shape[1:], v.shape[2])


@define_op("exchange_states", fake=_empty_states)
def exchange_states(
    inputs: list[Tensor],
    do: Tensor | None,
    log_decay: Tensor,
    cu_seqlens: Tensor,
    first: Tensor,
    last: Tensor,
    continues: Tensor,
    group: str,
    scale: float,
    backend: str,
    silu: bool,
) -> Tensor:
    """Gets the initial states from the earlier ranks or, given `do`, the final states' gradients from later ones."""
    edges = Edges(first, last, continues)
    log_decay = log_decay.contiguous()
    states = _own_states(inputs, do, log_decay, cu_seqlens, scale, backend, silu)
    keep = _kept_fraction(log_decay, edges, total=len(inputs[0]))
    if do is None:  # S leaves a row by its last document, and enters by its first
        arriving = _pass_along(own=states[last], keep=keep, group=group, reverse=False)
        return edges.receive(arriving, documents=len(states))
    # dS leaves a row by its first document, if that began on an earlier rank, and enters by its last.
    leaving = torch.where(continues[:, None, None, None], states[first], 0)
    arriving = _pass_along(own=leaving, keep=keep, group=group, reverse=True)
    return torch.zeros_like(states).index_copy(0, last, arriving)


def _own_states(
    inputs: list[Tensor],
    do: Tensor | None,
    log_decay: Tensor,
    cu_seqlens: Tensor,
    scale: float,
    backend: str,
    silu: bool,
) -> Tensor:
    """Returns each document's last S or, given `do`, its first dS, from this slice's tokens alone."""
    q, k, v = split_qkv(inputs) if backend == "triton" else activated_qkv(inputs, silu)
    keys, values = (k, v) if do is None else (q, do)
    reverse = do is not None
    if backend == "triton":
        from .launcher import own_states as triton_states

        return triton_states(keys, values, log_decay, cu_seqlens, scale, reverse, silu)
    return torch_states(keys, values, log_decay, cu_seqlens, scale, reverse)


def _kept_fraction(log_decay: Tensor, edges: Edges, total: int) -> Tensor:
    """Returns `[rows, H]`: the factor on a state that passes through a whole row of this slice."""
    rows = len(edges.first)
    per_token = log_decay.ndim == 2
    log_total = log_decay.unflatten(0, (rows, -1)).sum(1) if per_token else log_decay * (total // rows)
    no_document_starts = edges.continues & (edges.first == edges.last)
    return torch.where(no_document_starts[:, None], log_total.exp(), 0)


def _pass_along(own: Tensor, keep: Tensor, group: str, reverse: bool) -> Tensor:
    """Applies `S -> keep S + own` of all earlier ranks, or with `reverse` of all later ones, to a state of zero."""
    S = torch.zeros_like(own).flatten(2)
    for message in earlier_messages(torch.cat([own.flatten(2), keep[..., None]], 2), group, reverse):
        their_own = message[..., :-1]
        their_keep = message[..., -1:]
        S = torch.addcmul(their_own, their_keep, S)
    return S.view_as(own)


def earlier_messages(message: Tensor, group: str, reverse: bool) -> list[Tensor]:
    """All-gathers a tensor. Returns those of the ranks that precede this one in time, or in reversed time."""
    process_group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    rank = dist.get_rank(process_group)
    messages = list(message.new_empty(dist.get_world_size(process_group), *message.shape))
    dist.all_gather(messages, message, process_group)
    return messages[:rank:-1] if reverse else messages[:rank]
