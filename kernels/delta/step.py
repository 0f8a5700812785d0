"""The gated delta rule for one token of each sequence: the step of decoding."""

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import check_grouped_qkv, check_tensor
from ..derivatives import define_op, refuse_forward_mode
from ..lightning.step import empty_outputs
from .forget_gate import ForgetGate, check_log_decay, gate_of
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
    gate: ForgetGate | None = None,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor]:
    """Computes `S' = a S + beta k^T (v - k a S)` and `o = scale q S'`, where `a = exp(log_decay)`. It has no gradients.

    It takes the arguments of `gated_delta_rule` with T = 1, and a `state` of `[B, H, K, V]`. It leaves that as it is,
    unless `overwrite` lets the next states take its place.

    Returns:
        The outputs `[B, 1, H, V]`, and the next states in fp32.
    """
    check_grouped_qkv(q, k, v)
    B, T, H, V = v.shape
    if T != 1:
        raise ValueError(f"A step takes one token of each sequence, not {T}: use gated_delta_rule")
    check_log_decay(log_decay, gate, (B, 1, H, k.shape[3]), q)
    check_tensor("beta", beta, shapes=[(B, 1, H)], device=q.device)
    check_tensor("state", state, shapes=[(B, H, k.shape[3], V)], device=q.device)
    log_rate, bias, floor = gate or (None, None, None)
    inputs = (q, k, v, log_decay, beta, state, log_rate, bias)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        raise ValueError("A step has no gradients: call it under torch.no_grad(), or use gated_delta_rule")
    state = state.to(torch.promote_types(q.dtype, torch.float32))
    if log_decay.ndim < 4:
        log_decay = log_decay.expand(B, 1, H)
    if resolve_backend(backend, q.device, q.dtype) == "triton":
        if overwrite:
            state = state.contiguous()
            o = _step_in_place(q, k, v, log_decay, beta, state, log_rate, bias, floor, float(scale), normalize_qk)
            return o, state
        from .step_triton import launch

        refuse_forward_mode("delta_rule_step")
        return launch(q, k, v, log_decay, beta, state, scale=float(scale), normalize=normalize_qk, gate=gate)

    log_decay = (log_decay if gate is None else gate.to(state.dtype).log_decay(log_decay)).to(state.dtype)
    decay_minus_1 = log_decay.expm1().reshape(B, H, -1, 1)  # This stays precise where a is close to 1.
    Q, K = (x[:, 0].to(state.dtype).repeat_interleave(H // x.shape[2], 1) for x in (q, k))
    if normalize_qk:
        Q, K = (x * inverse_length(x) for x in (Q, K))
    state = torch.addcmul(state, decay_minus_1, state)
    u = beta[:, 0, :, None] * (v[:, 0] - (K[..., None] * state).sum(2))
    state = torch.addcmul(state, K[..., None], u[..., None, :].to(state.dtype))
    o = scale * (Q[..., None] * state).sum(2)
    return o[:, None].to(v.dtype), state


@define_op("delta_rule_step_", fake=empty_outputs, mutates=("state",))
def _step_in_place(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    log_rate: Tensor | None,
    bias: Tensor | None,
    floor: float | None,
    scale: float,
    normalize: bool,
) -> Tensor:
    from .step_triton import launch

    gate = gate_of(log_rate, bias, floor)
    return launch(q, k, v, log_decay, beta, state, scale=scale, normalize=normalize, gate=gate, overwrite=True)[0]
