"""Cuts documents into chunks and carries states between them, for recurrences whose state decays elementwise.

Each chunk first finds its *own* state, as if it began from zero. `carry` then gives it the state that enters it, and
all chunks finish side by side. So one long document fills a GPU as many short ones do.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LOG_ZERO = -1000.0  # stands in for a log decay of -inf: its exponential is 0, and 0 times it is not NaN


class Chunks(NamedTuple):
    """Every document cut into chunks. The CPU cannot know how many there are, so the last few may be empty."""

    starts: Tensor  # int32 [chunks]
    lengths: Tensor  # int32 [chunks]
    firsts: Tensor  # int32 [documents + 1]: each document's first chunk
    size: int

    @classmethod
    def of(cls, cu_seqlens: Tensor, total: int, size: int) -> "Chunks":
        firsts = F.pad(((cu_seqlens.diff() + size - 1) // size).cumsum(0), (1, 0))
        chunks = torch.arange(most_chunks(total, len(cu_seqlens) - 1, size), device=cu_seqlens.device)
        documents = torch.searchsorted(firsts[1:-1].contiguous(), chunks, right=True)
        starts = cu_seqlens[documents] + (chunks - firsts[documents]) * size
        lengths = (cu_seqlens[documents + 1] - starts).clamp(0, size)
        return cls(starts.int(), lengths.int(), firsts.int(), size)

    def split(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Cuts tokens `[N, ...]` into `[chunks, size, ...]`, padded with zeros."""
        places = torch.arange(self.size, device=x.device)
        tokens = torch.where(self._real(), self.starts[:, None] + places, len(x))
        return torch.cat([x, x.new_zeros(1, *x.shape[1:])])[tokens].to(dtype)

    def join(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Puts chunks back together as tokens, without the padding."""
        return x[self._real()].to(dtype).contiguous()

    def _real(self) -> Tensor:
        return torch.arange(self.size, device=self.lengths.device) < self.lengths[:, None]


def most_chunks(total: int, documents: int, size: int) -> int:
    return total // size + documents


def carry(
    states: Tensor, totals: Tensor, rates: Tensor | None, start: Tensor | None, chunks: Chunks, reverse: bool
) -> Tensor:
    """Runs `S' = exp(total rate) S + own`, and overwrites each chunk's own state with the one that enters it.

    Args:
        states: `[chunks, R, C]`.
        totals: `[chunks, R]`.
        rates: `[R, C]`. None is 1.
        start: `[documents, R, C]`. None is 0.
        reverse: whether time runs backward.

    Returns:
        The state that leaves each document.
    """
    counts = chunks.firsts.diff()
    S = totals.new_zeros(len(counts), *states.shape[1:]) if start is None else start.clone()
    for turn in range(int(counts.max())):
        documents = (counts > turn).nonzero()[:, 0]
        at = chunks.firsts[documents] + (counts[documents] - 1 - turn if reverse else turn)
        log_decay = totals[at, :, None] if rates is None else totals[at, :, None] * rates
        before = S[documents]
        S[documents] = torch.addcmul(before, before, log_decay.expm1()) + states[at]  # This keeps a slow decay precise.
        states[at] = before
    return S
