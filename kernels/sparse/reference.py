"""Sparse attention for one document, in fp64 and with all scores in memory. Its queries are its last tokens."""

import torch
from torch import Tensor

from .budget import Budget


def reference_attention(q: Tensor, k: Tensor, v: Tensor, picks: Tensor, budget: Budget) -> Tensor:
    """Computes what `sparse_attention` does, from q `[N, H, D]`, k and v `[M, G, D]`, and picks `[N, H, picks]`."""
    scores, is_far = _scores(q, k, budget)
    blocks = torch.arange(len(k), device=k.device) // budget.block
    is_picked = torch.stack([pick[..., None] == blocks for pick in picks.unbind(2)]).any(0)
    p = scores.masked_fill(is_far & ~is_picked, -torch.inf).softmax(-1)
    return torch.einsum("ihj,jhd->ihd", p, _for_each_head(v, q))


def reference_block_scores(q: Tensor, k: Tensor, budget: Budget) -> Tensor:
    """Returns `[N, H, whole blocks]`: the best score of each block's keys, or -inf if it is no far block."""
    scores, is_far = _scores(q, k, budget)
    whole = len(k) // budget.block
    return scores.where(is_far, -torch.inf)[..., : whole * budget.block].unflatten(2, (whole, budget.block)).amax(3)


def _scores(q: Tensor, k: Tensor, budget: Budget) -> tuple[Tensor, Tensor]:
    """Returns the causal scores `[N, H, M]`, and which keys lie in far blocks."""
    j = torch.arange(len(k), device=k.device)
    i = j[len(k) - len(q) :, None, None]
    scores = torch.einsum("ihd,jhd->ihj", q.double(), _for_each_head(k, q)) / q.shape[2] ** 0.5
    is_far = (i >= budget.keys) & (i // budget.block - j // budget.block >= budget.window // budget.block)
    return scores.masked_fill(j > i, -torch.inf), is_far


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], 1)
