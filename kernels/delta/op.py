"""Wraps the gated delta rule in a pair of `torch.library` ops, which `torch.compile` keeps whole.

Their first arguments are those of a `Call`. `first`, `last`, `continues` and `group` are those of a `Split`, or None.
So are `log_rate`, `bias` and `floor` of a `ForgetGate`.
An op cannot return None, so a result that was not asked for is an empty tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..derivatives import define_op
from ..lightning.split import Edges
from .channel_chunked import ChannelPasses
from .chunked import TorchPasses
from .forget_gate import gate_of
from .passes import Call, Passes, check_values
from .settings import Kept, empty_kept
from .split import arriving_states, final_gradients, row_transitions

TENSORS = 12  # `delta_rule` takes this many tensors before its options.


def _empty_results(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    initial: Tensor | None,
    log_rate: Tensor | None,
    bias: Tensor | None,
    first: Tensor | None,
    last: Tensor | None,
    continues: Tensor | None,
    group: str | None,
    floor: float | None,
    scale: float,
    normalize: bool,
    weighted: bool,
    backend: str,
    want_final: bool,
    want_gradients: bool,
) -> list[Tensor]:
    _, H, V = v.shape
    K = k.shape[2]
    final = beta.new_empty((cu_seqlens.shape[0] - 1, H, K, V) if want_final else (0,))
    from_ranks = [] if first is None else [beta.new_empty(first.shape[0], H, K, size) for size in (V, K)]
    kept = empty_kept(k, v, cu_seqlens, want_gradients) if backend == "triton" else ()
    return [v.new_empty(v.shape), final, *from_ranks, *kept]


@define_op("delta_rule", fake=_empty_results)
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    initial: Tensor | None,
    log_rate: Tensor | None,
    bias: Tensor | None,
    first: Tensor | None,
    last: Tensor | None,
    continues: Tensor | None,
    group: str | None,
    floor: float | None,
    scale: float,
    normalize: bool,
    weighted: bool,
    backend: str,
    want_final: bool,
    want_gradients: bool,
) -> list[Tensor]:
    """Returns the outputs, the final states, and then all that the backward pass needs.

    If rows are split between ranks, that begins with the state that arrives in each row, and the row's transition.
    """
    call = Call(q, k, v, log_decay, beta, cu_seqlens, scale, normalize, weighted, gate_of(log_rate, bias, floor))
    if backend == "torch" or not q.is_cuda:
        check_values(call)
    from_ranks = []
    with torch.autocast(q.device.type, enabled=False):
        kept = empty_kept(k, v, cu_seqlens, want_gradients) if backend == "triton" else ()
        passes = _passes(call, backend, kept, is_restored=False)
        if group is not None:
            edges = _edges(first, last, continues)
            transitions = row_transitions(passes, call, edges)
            arriving = arriving_states(passes, call, transitions, edges, group)
            initial = edges.receive(arriving, documents=len(cu_seqlens) - 1)
            from_ranks = [arriving, transitions]
        o, final = passes.forward(initial, want_final)
    return [o, beta.new_empty(0) if final is None else final, *from_ranks, *passes.kept()]


def _empty_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    initial: Tensor | None,
    log_rate: Tensor | None,
    bias: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    optional = (beta.new_empty((0,) if x is None else x.shape) for x in (initial, log_rate, bias))
    return [*(x.new_empty(x.shape) for x in (q, k, v, log_decay, beta)), *optional]


@define_op("delta_rule_backward", fake=_empty_gradients)
def delta_rule_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    initial: Tensor | None,
    log_rate: Tensor | None,
    bias: Tensor | None,
    first: Tensor | None,
    last: Tensor | None,
    continues: Tensor | None,
    group: str | None,
    floor: float | None,
    scale: float,
    normalize: bool,
    weighted: bool,
    backend: str,
    kept: list[Tensor],
    do: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    """Returns the gradients of q, k, v, `log_decay`, `beta`, `initial`, `log_rate` and `bias`."""
    call = Call(q, k, v, log_decay, beta, cu_seqlens, scale, normalize, weighted, gate_of(log_rate, bias, floor))
    want_initial = initial is not None
    with torch.autocast(q.device.type, enabled=False):
        if group is None:
            passes = _passes(call, backend, kept, is_restored=True)
        else:
            arriving, transitions, *kept = kept
            passes = _passes(call, backend, kept, is_restored=True)
            edges = _edges(first, last, continues)
            initial = edges.receive(arriving, documents=len(cu_seqlens) - 1)
            d_final = final_gradients(passes, do, transitions, edges, group)
        gradients = passes.backward(initial, do, d_final, want_initial)
    return [beta.new_empty(0) if gradient is None else gradient for gradient in gradients]


def _passes(call: Call, backend: str, kept: Sequence[Tensor], is_restored: bool) -> Passes:
    """Returns the passes over a call. `kept` is what its forward pass has filled if it `is_restored`, or is to fill."""
    if backend == "torch":
        return ChannelPasses(call) if call.is_per_channel else TorchPasses(call)
    from .channel_launcher import TritonChannelPasses
    from .launcher import TritonPasses

    passes = (TritonChannelPasses if call.is_per_channel else TritonPasses)(call, Kept(*kept), is_restored)
    if not is_restored:
        passes.prepare_chunks()
    return passes


def _edges(first: Tensor | None, last: Tensor | None, continues: Tensor | None) -> Edges:
    assert first is not None and last is not None and continues is not None
    return Edges(first, last, continues)


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    *ctx.options, ctx.want_final, want_gradients = inputs[TENSORS:]
    if not want_gradients:
        raise ValueError("delta_rule keeps what its backward pass needs only with want_gradients=True")
    _, _, *kept = output
    ctx.mark_non_differentiable(*kept)
    q, k, v, *others = inputs[:TENSORS]
    *_, weighted, backend = ctx.options
    if weighted and backend == "triton":  # The backward kernels then use only the shape of v.
        v = v.new_zeros(v.shape[2]).expand(v.shape)
    ctx.save_for_backward(q, k, v, *others, *kept)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_results: list[Tensor | None]) -> tuple:
    saved = ctx.saved_tensors
    _, _, v, _, _, _, *optional = saved
    do, d_final, *_ = d_results
    if do is None:  # The loss used only the final states.
        do = v.new_zeros(v.shape)
    found = delta_rule_backward(
        *saved[:TENSORS], *ctx.options, list(saved[TENSORS:]), do, d_final if ctx.want_final else None
    )
    gradients = (*found[:5], None, *(None if x is None else dx for x, dx in zip(optional, found[5:])))
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


delta_rule.register_autograd(_differentiate, setup_context=_save)
