"""The gated delta rule, whose decay has one value for each head, and KDA, whose decay has one for each key channel.

v, the decay and beta may have more heads than q and k. Unless `use_qk_l2norm_in_kernel` is set, no key's norm may
exceed 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..delta.forget_gate import ForgetGate
from ..delta.step import delta_rule_step
from ..delta_rule import gated_delta_rule
from .calls import Call, Results, no_decay, refuse, shaped


def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, state_v_first: bool = False,
    cu_seqlens: Tensor | None = None, cu_seqlens_cpu: Tensor | None = None, chunk_indices: Tensor | None = None,
    cp_context: object = None, return_intermediate_states: bool = False, disable_recompute: bool = False,
    use_graph: bool = False, max_num_seqs: int | None = None,
    *, use_gate_in_kernel: bool = False, A_log: Tensor | None = None, dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> Results:  # fmt: skip
    """Computes `gated_delta_rule` with the log decay `g` `[B, T, H]`.

    With `use_gate_in_kernel`, the log decay is `-exp(A_log) softplus(g + dt_bias)`. With `use_beta_sigmoid_in_kernel`,
    beta first passes through a sigmoid, which `allow_neg_eigval` doubles.
    """
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    refuse(use_graph=use_graph, max_num_seqs=max_num_seqs)
    log_decay = _head_decay(v, g, use_gate_in_kernel, A_log, dt_bias)
    beta = _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = Call(scale, initial_state, output_final_state, state_v_first, cu_seqlens)
    return call.run(gated_delta_rule, None, [q, k, v, log_decay, beta], normalize_qk=use_qk_l2norm_in_kernel)


def fused_recurrent_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, gk: Tensor | None = None, gv: Tensor | None = None,
    beta: Tensor | None = None, scale: float | None = None, initial_state: Tensor | None = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None, dt_bias: Tensor | None = None, use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None,
) -> Results:  # fmt: skip
    """Computes `chunk_gated_delta_rule`, and is faster for one token.

    By default there is no decay, and beta is 1. `gk` `[B, T, H, K]` adds a log decay for each key channel.
    """
    refuse(gv=gv)
    log_decay = _head_decay(v, g, use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        log_decay = _wide(log_decay)[..., None] + _channel_decay("gk", gk, k, v)
    beta = _strength(v.new_ones(v.shape[:3]) if beta is None else beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = Call(scale, initial_state, output_final_state, state_v_first, cu_seqlens)
    return call.run(gated_delta_rule, delta_rule_step, [q, k, v, log_decay, beta], normalize_qk=use_qk_l2norm_in_kernel)


def chunk_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False, use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False,
    safe_gate: bool = False, lower_bound: float | None = None, disable_recompute: bool = False,
    return_intermediate_states: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None, cp_context: object = None, use_graph: bool = False,
    max_num_seqs: int | None = None,
    *, A_log: Tensor | None = None, dt_bias: Tensor | None = None, chunk_size: int = 64,
) -> Results:  # fmt: skip
    """Computes `chunk_gated_delta_rule` with the log decay `g` `[B, T, H, K]`.

    With `use_gate_in_kernel` and a `lower_bound`, the log decay is `lower_bound sigmoid(exp(A_log) (g + dt_bias))`.
    `A_log` is `[H]` and `dt_bias` `[H K]`.
    """
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    refuse(use_graph=use_graph, max_num_seqs=max_num_seqs)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate=True with use_gate_in_kernel=True needs a lower_bound, such as -5")
    g = _channel_decay("g", g, k, v)
    gate = _forget_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else None
    beta = _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = Call(scale, initial_state, output_final_state, state_v_first, cu_seqlens)
    return call.run(gated_delta_rule, None, [q, k, v, g, beta], normalize_qk=use_qk_l2norm_in_kernel, gate=gate)


def fused_recurrent_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A_log: Tensor | None = None,
    dt_bias: Tensor | None = None, scale: float | None = None, initial_state: Tensor | None = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False, lower_bound: float | None = None,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None,
) -> Results:  # fmt: skip
    """Computes `chunk_kda`, and is faster for one token."""
    g = _channel_decay("g", g, k, v)
    gate = _forget_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else None
    beta = _strength(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = Call(scale, initial_state, output_final_state, state_v_first, cu_seqlens)
    return call.run(
        gated_delta_rule, delta_rule_step, [q, k, v, g, beta], normalize_qk=use_qk_l2norm_in_kernel, gate=gate
    )


def _head_decay(v: Tensor, g: Tensor | None, is_raw: bool, A_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    if is_raw and (g is None or A_log is None):
        raise ValueError("use_gate_in_kernel=True needs g and A_log")
    if g is None:
        return no_decay(v)
    g = shaped("g", g, v.shape[:3], like=v)
    if not is_raw or A_log is None:
        return g
    return -_wide(A_log).exp() * F.softplus(_wide(g) if dt_bias is None else _wide(g) + dt_bias)


def _channel_decay(name: str, g: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return shaped(name, g, (*v.shape[:3], k.shape[-1]), like=v)


def _forget_gate(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> ForgetGate:
    H, K = g.shape[2:]
    log_rate = g.new_zeros(H) if A_log is None else A_log.flatten()
    return ForgetGate(log_rate, g.new_zeros(H, K) if dt_bias is None else dt_bias.reshape(-1, K), lower_bound)


def _strength(beta: Tensor, is_raw: bool, is_doubled: bool) -> Tensor:
    if is_doubled and not is_raw:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
    beta = _wide(beta).sigmoid() if is_raw else beta
    return 2 * beta if is_doubled else beta


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
