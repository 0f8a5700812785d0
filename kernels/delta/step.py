"""The gated delta rule for one token of each sequence: the step of decoding."""

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import check_grouped_qkv, check_tensor
from ..derivatives import define_op, refuse_forward_mode
from ..lightning.step import empty_outputs
from .reference import inverse_length


def delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    scale: float = 1.0,
    backend: str = "auto",
    *,
    normalize_qk: bool = False,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor]:
    """Computes `S' = a S + beta k^T (v - a k S)` and `o = scale q S'`, where `a = exp(log_decay)`. It has no gradients.

    It takes the arguments of `gated_delta_rule` with T = 1, and a `state` of `[B, H, K, V]`. It leaves that as it is,
    unless `overwrite` lets the next states take its place.

    Returns:
        The outputs `[B, 1, H, V]`, and the next states in fp32.
    """
    check_grouped_qkv(q, k, v)
    B, T, H, V = v.shape
    if T != 1:
        raise ValueError(f"A step takes one token of each sequence, not {T}: use gated_delta_rule")
    check_tensor("log_decay", log_decay, shapes=[(H,), (B, 1, H)], device=q.device)
    check_tensor("beta", beta, shapes=[(B, 1, H)], device=q.device)
    check_tensor("state", state, shapes=[(B, H, k.shape[3], V)], device=q.device)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, log_decay, beta, state)):
        raise ValueError("A step has no gradients: call it under torch.no_grad(), or use gated_delta_rule")
    state = state.to(torch.promote_types(q.dtype, torch.float32))
    decay_minus_1 = log_decay.to(state.dtype).expand(B, 1, H).expm1()  # This stays precise where a is close to 1.
    if resolve_backend(backend, q.device, q.dtype) == "triton":
        if overwrite:
            state = state.contiguous()
            return _step_in_place(q, k, v, decay_minus_1, beta, state, float(scale), normalize_qk), state
        from .step_triton import launch

        refuse_forward_mode("delta_rule_step")
        return launch(q, k, v, decay_minus_1, beta, state, scale=float(scale), normalize=normalize_qk)

    Q, K = (x[:, 0].to(state.dtype).repeat_interleave(H // x.shape[2], 1) for x in (q, k))
    if normalize_qk:
        Q, K = (x * inverse_length(x) for x in (Q, K))
    state = torch.addcmul(state, decay_minus_1[:, 0, :, None, None], state)
    u = beta[:, 0, :, None] * (v[:, 0] - (K[..., None] * state).sum(2))
    state = torch.addcmul(state, K[..., None], u[..., None, :].to(state.dtype))
    o = scale * (Q[..., None] * state).sum(2)
    return o[:, None].to(v.dtype), state


@define_op("delta_rule_step_", fake=empty_outputs, mutates=("state",))
def _step_in_place(
    q: Tensor, k: Tensor, v: Tensor, decay_minus_1: Tensor, beta: Tensor, state: Tensor, scale: float, normalize: bool
) -> Tensor:
    from .step_triton import launch

    return launch(q, k, v, decay_minus_1, beta, state, scale=scale, normalize=normalize, overwrite=True)[0]
