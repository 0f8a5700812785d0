"""The definition of the selective scan: one token at a time, in fp64. Slow, and the oracle for every other path."""

import torch
from torch import Tensor


def recurrent_selective_scan(
    u: Tensor,
    step: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `h_t = exp(step_t A) h_{t-1} + step_t u_t B_t` and `y_t = h_t . C_t`, as `selective_scan` does."""
    rows, T, _ = u.shape
    bounds = [row * T for row in range(rows + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    tokens = list(zip(*(x.double().flatten(0, 1).unbind() for x in (u, step, B, C))))
    outputs = []
    states = []
    for n in range(len(bounds) - 1):
        h = torch.zeros_like(A).double() if initial_state is None else initial_state[n].double()
        for u_t, step_t, B_t, C_t in tokens[bounds[n] : bounds[n + 1]]:
            h = (step_t[:, None] * A.double()).exp() * h + (step_t * u_t)[:, None] * B_t
            outputs.append(h @ C_t)
        states.append(h)
    return torch.stack(outputs).view(u.shape), torch.stack(states)
