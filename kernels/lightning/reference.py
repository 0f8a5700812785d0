"""The definition of Lightning Attention: one token at a time, in fp64. Slow, and the oracle for every other path."""

import torch
from torch import Tensor


def recurrent_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    scale: float = 1.0,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `S_t = a_t S_{t-1} + k_t^T v_t`, `o_t = scale q_t S_t`, with the arguments of `lightning_attention`."""
    B, T, H, K = q.shape
    q, k, v = (x.double().flatten(0, 1) for x in (q, k, v))
    per_channel = log_decay if log_decay.ndim == 4 else log_decay[..., None]
    a = per_channel.double().exp().expand(B, T, H, -1).flatten(0, 1)[..., None]
    bounds = [b * T for b in range(B + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    tokens = list(zip(q.unbind(), k.unbind(), v.unbind(), a.unbind()))
    outputs = []
    states = []
    for n in range(len(bounds) - 1):
        S = q.new_zeros(H, K, v.shape[-1]) if initial_state is None else initial_state[n].double()
        for q_t, k_t, v_t, a_t in tokens[bounds[n] : bounds[n + 1]]:
            S = a_t * S + k_t[:, :, None] * v_t[:, None, :]
            outputs.append(scale * (q_t[:, :, None] * S).sum(1))
        states.append(S)
    return torch.stack(outputs).unflatten(0, (B, T)), torch.stack(states)
