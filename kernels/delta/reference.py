"""Defines the gated delta rule, one token at a time and in fp64. It is slow, and tests compare all paths with it."""

from itertools import pairwise

import torch
from torch import Tensor

from .forget_gate import ForgetGate

NORM_EPS = 1e-6  # This is added to a squared norm, as in Qwen3.5.


def inverse_length(x: Tensor) -> Tensor:
    """Returns the factor `[..., 1]` that normalises each vector along the last axis."""
    return (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


def recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    scale: float = 1.0,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    normalize_qk: bool = False,
    gate: ForgetGate | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the final states, for the arguments of `gated_delta_rule`."""
    B, T, H, V = v.shape
    G, K = k.shape[2:]
    q, k, v, beta = (x.double().flatten(0, 1) for x in (q, k, v, beta))
    if normalize_qk:
        q, k = (x * inverse_length(x) for x in (q, k))
    q, k = (x.repeat_interleave(H // G, 1) for x in (q, k))
    a = (log_decay.double() if gate is None else gate.to(torch.float64).log_decay(log_decay)).exp()
    a = (a if a.ndim == 4 else a.expand(B, T, H)[..., None]).flatten(0, 1)
    bounds = [b * T for b in range(B + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    tokens = list(zip(q.unbind(), k.unbind(), v.unbind(), a.unbind(), beta.unbind()))
    outputs = []
    states = []
    for n, (start, end) in enumerate(pairwise(bounds)):
        S = q.new_zeros(H, K, V) if initial_state is None else initial_state[n].double()
        for q_t, k_t, v_t, a_t, beta_t in tokens[start:end]:
            S = a_t[:, :, None] * S
            u_t = beta_t[:, None] * (v_t - (k_t[:, :, None] * S).sum(1))
            S = S + k_t[:, :, None] * u_t[:, None, :]
            outputs.append(scale * (q_t[:, :, None] * S).sum(1))
        states.append(S)
    return torch.stack(outputs).unflatten(0, (B, T)), torch.stack(states)
