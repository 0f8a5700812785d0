"""The selective scan in plain PyTorch, on any device. Chunks go through their tokens side by side."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..recurrence.chunks import Chunks, carry

CHUNK = 32
GROUP_VALUES = 2**18  # in the states of the chunks that go together. The backward pass keeps those of all their tokens


class _Group(NamedTuple):
    """Some chunks, `[chunks, CHUNK, ...]`, in shapes that broadcast against their states `[chunks, d, N]`."""

    at: slice
    u: Tensor
    step: Tensor
    B: Tensor
    C: Tensor
    A: Tensor

    def decay(self, t: int) -> Tensor:
        return (self.step[:, t] * self.A).exp_()

    def states(self, h: Tensor) -> Iterator[Tensor]:
        """Returns the state after each token, starting from h."""
        for t in range(CHUNK):
            h = self.decay(t).mul_(h).addcmul_(self.step[:, t] * self.u[:, t], self.B[:, t])
            yield h


def _groups(u: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, chunks: Chunks) -> list[_Group]:
    u, step = (chunks.split(x, A.dtype)[..., None] for x in (u, step))
    B, C = (chunks.split(x, A.dtype)[:, :, None] for x in (B, C))
    size = max(1, GROUP_VALUES // A.numel())
    places = [slice(first, first + size) for first in range(0, len(u), size)]
    return [_Group(at, u[at], step[at], B[at], C[at], A) for at in places]


def _total_steps(groups: list[_Group]) -> Tensor:
    return torch.cat([group.step.sum((1, 3)) for group in groups])


def forward(
    u: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, initial: Tensor | None, chunks: Chunks
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs, each document's final state, and the state that enters each chunk."""
    groups = _groups(u, step, A, B, C, chunks)
    entering = A.new_zeros(len(chunks.starts), *A.shape)
    for group in groups:
        *_, entering[group.at] = group.states(entering[group.at])
    final = carry(entering, _total_steps(groups), A, initial, chunks, reverse=False)
    y = A.new_empty(len(entering), CHUNK, len(A))
    for group in groups:
        for t, h in enumerate(group.states(entering[group.at])):
            y[group.at, t] = (group.C[:, t] @ h.mT)[:, 0]
    return chunks.join(y, u.dtype), final, entering


def backward(
    u: Tensor,
    step: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    entering: Tensor,
    chunks: Chunks,
    dy: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    """Returns the gradients of u, the step, A, B, C and the initial states."""
    groups = _groups(u, step, A, B, C, chunks)
    dY = chunks.split(dy, A.dtype)[..., None]
    d_leaving = torch.zeros_like(entering)
    for group in groups:
        for t in reversed(range(CHUNK)):
            d_leaving[group.at].addcmul_(dY[group.at, t], group.C[:, t]).mul_(group.decay(t))
    d_initial = carry(d_leaving, _total_steps(groups), A, d_final, chunks, reverse=True)

    du, d_step, dB, dC = (A.new_empty(len(entering), CHUNK, x.shape[1]) for x in (u, step, B, C))
    dA = torch.zeros_like(A)
    for group in groups:
        at, dh = group.at, d_leaving[group.at]
        h = [entering[at], *group.states(entering[at])]
        for t in reversed(range(CHUNK)):
            u_t, step_t = group.u[:, t], group.step[:, t]
            dh.addcmul_(dY[at, t], group.C[:, t])
            dC[at, t] = (dY[at, t].mT @ h[t + 1])[:, 0]
            dB[at, t] = ((step_t * u_t).mT @ dh)[:, 0]
            d_written = (group.B[:, t] @ dh.mT)[:, 0]
            d_log_decay = dh.mul_(group.decay(t)) * h[t]
            du[at, t] = d_written * step_t[..., 0]
            d_step[at, t] = d_written * u_t[..., 0] + (d_log_decay * A).sum(2)
            dA += d_log_decay.mul_(step_t).sum(0)
    du, d_step, dB, dC = (chunks.join(dx, x.dtype) for dx, x in zip((du, d_step, dB, dC), (u, step, B, C)))
    return [du, d_step, dA, dB, dC, d_initial]
