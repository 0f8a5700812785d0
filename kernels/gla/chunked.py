"""Gated linear attention in plain PyTorch, on any device. Tokens are `[N, H, D]`, and chunks `[chunks, H, C, D]`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..recurrence.chunks import LOG_ZERO, Chunks, carry
from .levels import CHUNKS, levels_of, operand_dtype

CHUNK = CHUNKS["torch"]


class _Level(NamedTuple):
    is_later: Tensor  # [C, 1]: which half of its block a token is in
    spans: Tensor  # [C, C]
    pairs: Tensor  # [C, C], symmetric
    decay: Tensor
    x: Tensor


class _Passes:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, cu_seqlens: Tensor, scale: float) -> None:
        self.chunks = Chunks.of(cu_seqlens, len(q), CHUNK)
        self.dtype = torch.promote_types(q.dtype, torch.float32)
        self.Q, self.K, self.V = scale * self.split(q), self.split(k), self.split(v)
        self.G = self.split(log_decay).clamp(min=LOG_ZERO)
        self.marks = levels_of(CHUNK, self.dtype, q.device)
        self.from_start = (self.marks.from_start @ self.G).exp()
        self.to_end = (self.marks.to_end @ self.G).exp()

    def split(self, x: Tensor) -> Tensor:
        return self.chunks.split(x, self.dtype).transpose(1, 2).contiguous()

    def join(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.chunks.join(x.transpose(1, 2), dtype)

    def states(self, keys: Tensor, values: Tensor, start: Tensor | None, reverse: bool) -> tuple[Tensor, Tensor]:
        """Returns the state that enters each chunk, and the one that leaves each document."""
        states = keys.mT @ values
        start = None if start is None else start.flatten(1, 2)
        leaving = carry(states.flatten(1, 2), self.G.sum(2).flatten(1), None, start, self.chunks, reverse)
        return states, leaving.view(-1, *states.shape[1:])

    def levels(self) -> Iterator[_Level]:
        t = torch.arange(CHUNK, device=self.G.device)[:, None]
        for level, (spans, pairs) in enumerate(zip(self.marks.spans, self.marks.pairs)):
            is_later = (t >> level) % 2 == 1
            decay = (spans @ self.G).exp_()
            yield _Level(is_later, spans, pairs, decay, x=torch.where(is_later, self.Q, self.K).mul_(decay))


def forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, initial: Tensor | None, cu_seqlens: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs, each document's final state, and each token's scores within its chunk, `[N, H, C]`."""
    p = _Passes(q, k, v, log_decay, cu_seqlens, scale)
    S, final = p.states(p.K * p.to_end, p.V, initial, reverse=False)
    scores = (p.Q * p.K).sum(-1).diag_embed()
    for level in p.levels():
        scores.addcmul_(level.x @ level.x.mT, level.pairs.tril())
    o = scores @ p.V + (p.Q * p.from_start) @ S
    return p.join(o, v.dtype), final, p.join(scores, operand_dtype(q.dtype))


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    scores: Tensor,
    do: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    """Returns the gradients of q, k, v, the decay and the initial states."""
    p = _Passes(q, k, v, log_decay, cu_seqlens, scale)
    dO, written = p.split(do), p.K * p.to_end
    S, _ = p.states(written, p.V, initial, reverse=False)
    dS, d_initial = p.states(p.Q * p.from_start, dO, d_final, reverse=True)

    dQ = (dO @ S.mT).mul_(p.from_start)
    dK = (p.V @ dS.mT).mul_(p.to_end)
    dG = p.marks.from_start.T @ (p.Q * dQ) + p.marks.to_end.T @ (p.K * dK)
    dG += ((S * dS).sum(-1) * p.G.sum(2).exp())[:, :, None]

    d_scores = dO @ p.V.mT
    d_own = d_scores.diagonal(dim1=-2, dim2=-1)[..., None]
    dQ.addcmul_(d_own, p.K)
    dK.addcmul_(d_own, p.Q)
    d_pairs = d_scores.tril() + d_scores.tril().mT
    for level in p.levels():
        dx = (d_pairs * level.pairs) @ level.x
        dG += level.spans.T @ (dx * level.x)
        dx *= level.decay
        dQ.addcmul_(dx, level.is_later)
        dK.addcmul_(dx, ~level.is_later)
    dV = p.split(scores).mT @ dO + written @ dS
    return [
        p.join(scale * dQ, q.dtype),
        p.join(dK, k.dtype),
        p.join(dV, v.dtype),
        p.join(dG, log_decay.dtype),
        d_initial,
    ]
