"""Lightning Attention for one token of each sequence: the step of decoding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import resolve_backend
from ..checks import check_qkv, check_tensor
from ..derivatives import define_op, refuse_forward_mode


def attention_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    state: Tensor,
    silu: bool = False,
    backend: str = "auto",
    *,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor]:
    """Computes `S' = a S + k^T v` and `o = q S'`, where `a = exp(log_decay)`. It has no gradients.

    Args:
        q, k: `[B, 1, H, K]`.
        v: `[B, 1, H, V]`.
        log_decay: `[H]`, `[B, 1, H]` or `[B, 1, H, K]`, at most 0.
        state: `[B, H, K, V]`.
        silu: whether q, k and v have yet to pass through SiLU.
        backend: as for `lightning_attention`.
        overwrite: whether the next states may take the place of `state`. Otherwise it is left as it is.

    Returns:
        The outputs `[B, 1, H, V]`, and the next states in fp32.
    """
    check_qkv(q, k, v)
    B, T, H, K = q.shape
    V = v.shape[3]
    if T != 1:
        raise ValueError(f"A step takes one token of each sequence, not {T}: use lightning_attention")
    check_tensor("log_decay", log_decay, shapes=[(H,), (B, 1, H), (B, 1, H, K)], device=q.device)
    check_tensor("state", state, shapes=[(B, H, K, V)], device=q.device)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, log_decay, state)):
        raise ValueError("A step has no gradients: call it under torch.no_grad(), or use lightning_attention")
    log_decay = (log_decay if log_decay.ndim == 4 else log_decay[..., None]).expand(B, 1, H, K)
    state = state.to(torch.promote_types(q.dtype, torch.float32))
    if resolve_backend(backend, q.device, q.dtype) == "triton":
        state = state.contiguous()
        if overwrite:
            return _step_in_place(q, k, v, log_decay, state, silu), state
        from .step_triton import launch

        refuse_forward_mode("attention_step")
        return launch(q, k, v, log_decay, state, silu)
    return _torch_step(q, k, v, log_decay, state, silu)


def empty_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape)


@define_op("attention_step_", fake=empty_outputs, mutates=("state",))
def _step_in_place(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, state: Tensor, silu: bool) -> Tensor:
    from .step_triton import launch

    return launch(q, k, v, log_decay, state, silu, overwrite=True)[0]


def _torch_step(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, state: Tensor, silu: bool) -> tuple[Tensor, Tensor]:
    Q, K, V = (x[:, 0].to(state.dtype) for x in (q, k, v))
    if silu:
        Q, K, V = F.silu(Q), F.silu(K), F.silu(V)
    decay_minus_1 = log_decay.to(state.dtype).expm1()[:, 0, :, :, None]  # This stays precise where a is close to 1.
    state = state + torch.addcmul(decay_minus_1 * state, K[..., None], V[..., None, :])
    o = (Q[..., None] * state).sum(2)
    return o[:, None].to(v.dtype), state
