"""The forward and the backward pass of Lightning Attention: `launcher.py` for Triton, or `chunked.py` for PyTorch.

Autograd calls them through `direct.py` in eager mode, and through `op.py` under `torch.compile`. Both take:

    inputs      `[q, k, v]`, each `[N, H, D]`, or `[qkv]`: all three in one `[N, 3 H, D]`, with one gradient
    log_decay   `[H]`, which gets no gradient, or `[N, H]`, which does
    silu        whether the inputs have yet to pass through SiLU. It needs a decay `[H]`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import check_bounds
from ..derivatives import refuse_gradient
from .chunked import backward as torch_backward
from .chunked import forward as torch_forward
from .settings import override_sweep, sweep_override


def split_qkv(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v, whether `inputs` holds them apart or in one tensor."""
    q, k, v = inputs if len(inputs) == 3 else inputs[0].unflatten(1, (3, -1)).unbind(1)
    return q, k, v


def activated_qkv(inputs: Sequence[Tensor], silu: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v as the recurrence takes them: after SiLU, if they have yet to pass through it."""
    return split_qkv([F.silu(x) for x in inputs] if silu else inputs)


def forward(
    inputs: list[Tensor],
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    want_final: bool,
    backend: str,
    silu: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the outputs, the final states if wanted, and the state entering each span (see `sweep_triton.py`)."""
    if silu and log_decay.ndim != 1:
        raise ValueError("SiLU is fused only with a decay per head. Apply it to the inputs first.")
    log_decay = log_decay.contiguous()
    cu_seqlens = cu_seqlens.contiguous()
    initial = _contiguous(initial)
    if backend == "torch" or not log_decay.is_cuda:  # on a GPU, the launcher checks without making the CPU wait
        _check_values(log_decay, cu_seqlens, total=len(inputs[0]))
    if backend == "triton":
        from .launcher import forward as triton_forward

        q, k, v = split_qkv(inputs)
        o, final, carry = triton_forward(q, k, v, log_decay, initial, cu_seqlens, scale, want_final, silu)
    else:
        with torch.autocast(log_decay.device.type, enabled=False):
            q, k, v = activated_qkv(inputs, silu)
            o, final = torch_forward(q, k, v, log_decay, initial, cu_seqlens, scale)
        carry = log_decay.new_empty(0)
    return o, final if want_final else None, carry


def backward(
    inputs: list[Tensor],
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    carry: Tensor,
    do: Tensor,
    d_final: Tensor | None,
    scale: float,
    backend: str,
    silu: bool,
) -> list[Any]:
    """Returns the gradients of each of `inputs`, and those of `log_decay` and `initial` or None.

    The forward pass is `S_t = a_t S_{t-1} + k_t^T v_t` and `o_t = scale q_t S_t`. The state's gradient obeys a
    recurrence of the same form, which runs from the last token to the first and starts from `d_final`:

        dS_t = a_{t+1} dS_{t+1} + scale q_t^T do_t

        dq_t = scale do_t S_t^T        dk_t = v_t dS_t^T        dv_t = k_t dS_t
        d log a_t = a_t <dS_t, S_{t-1}>                         d_initial = a_1 dS_1

    So dq, dk and dv are each a linear attention too, with other tensors in the roles of q, k and v. No state is saved
    for each token: S is recomputed from the inputs and, in Triton, from `carry`, which holds one state per span.
    """
    log_decay = log_decay.contiguous()
    cu_seqlens = cu_seqlens.contiguous()
    initial = _contiguous(initial)
    d_final = _contiguous(d_final)
    if backend == "triton":
        from .launcher import backward as triton_backward

        if silu:  # the kernels read an input at the offsets at which they write its gradient
            inputs = [x.contiguous() for x in inputs]
        d_inputs = [x.new_empty(x.shape) for x in inputs]
        d_log_decay, d_initial = triton_backward(
            split_qkv(inputs), split_qkv(d_inputs), log_decay, initial, cu_seqlens, scale, carry, do, d_final, silu
        )
    else:
        with torch.autocast(log_decay.device.type, enabled=False):
            q, k, v = activated_qkv(inputs, silu)
            dq, dk, dv, d_log_decay, d_initial = torch_backward(
                q, k, v, log_decay, initial, cu_seqlens, scale, do, d_final
            )
        d_inputs = [dq, dk, dv] if len(inputs) == 3 else [torch.cat([dq, dk, dv], 1)]
        if silu:
            d_inputs = [torch.ops.aten.silu_backward(dx, x).contiguous() for dx, x in zip(d_inputs, inputs)]
        if initial is None:
            d_initial = None
    return [*d_inputs, d_log_decay, d_initial]


def save_context(ctx: Any, arguments: tuple, carry: Tensor, inputs: Sequence[Tensor]) -> None:
    """Saves for autograd what `backward_from_context` needs from a call of `forward`."""
    _, log_decay, initial, cu_seqlens, scale, want_final, backend, silu = arguments
    if log_decay.ndim == 1:
        refuse_gradient("A log_decay of shape [H]", log_decay)
    ctx.save_for_backward(*inputs, log_decay, initial, cu_seqlens, carry)
    ctx.set_materialize_grads(False)
    ctx.scale = scale
    ctx.want_final = want_final
    ctx.backend = backend
    ctx.silu = silu
    ctx.sweep_override = sweep_override.get()  # on a GPU, the backward pass runs in another thread


def backward_from_context(
    ctx: Any, saved: tuple, do: Tensor | None, d_final: Tensor | None, run_backward: Callable
) -> tuple:
    """Unpacks what `save_context` saved, calls `backward` or its op, and orders the gradients as autograd wants."""
    *inputs, log_decay, initial, cu_seqlens, carry = saved
    if do is None:  # only the final states were used
        _, _, v = split_qkv(inputs)
        do = torch.zeros_like(v)
    if not ctx.want_final:
        d_final = None
    with override_sweep(ctx.sweep_override):
        *d_inputs, d_log_decay, d_initial = run_backward(
            inputs, log_decay, initial, cu_seqlens, carry, do, d_final, ctx.scale, ctx.backend, ctx.silu
        )
    if log_decay.ndim == 1:
        d_log_decay = None
    if initial is None:
        d_initial = None
    return d_inputs, d_log_decay, d_initial, None, None, None, None, None


def _check_values(log_decay: Tensor, cu_seqlens: Tensor, total: int) -> None:
    if not (log_decay <= 0).all():
        raise ValueError(f"log_decay must be at most 0 and not NaN, but is {log_decay}. For a slope s, pass -s.")
    check_bounds(cu_seqlens, total)


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
