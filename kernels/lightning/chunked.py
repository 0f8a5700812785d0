"""Lightning Attention in plain PyTorch: chunked, linear in the number of tokens, on any device.

Tokens lie on one axis, `[N, H, D]`, and `cu_seqlens` cuts it into documents. `log_decay` is `[H]` or `[N, H]`.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
LOG_ZERO = -1e4  # stands in for a log decay of -inf, so that a^0 is 1 and not NaN


def forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, initial: Tensor | None, cu_seqlens: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and each document's final state."""
    chunks = Chunks(cu_seqlens, log_decay, scale, torch.promote_types(q.dtype, torch.float32))
    Q, K, V = map(chunks.split, (q, k, v))
    S, final = chunks.states(K * chunks.to_end, V, initial, reverse=False)
    O = (Q @ K.mT).mul_(chunks.M) @ V + (Q * chunks.from_start) @ S
    return chunks.join(O, v.dtype), final


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    do: Tensor,
    d_final: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """Returns the gradients of q, k, v, a decay per token, and the initial states.

    Each gradient has a part from within its chunk, through the masked scores `(Q K^T) * M`, and a part from the other
    chunks, through the state S that enters the chunk or the gradient dS of the one that leaves it.
    """
    chunks = Chunks(cu_seqlens, log_decay, scale, torch.promote_types(q.dtype, torch.float32))
    Q, K, V, dO = map(chunks.split, (q, k, v, do))
    written = K * chunks.to_end
    S, _ = chunks.states(written, V, initial, reverse=False)
    dS, d_initial = chunks.states(Q * chunks.from_start, dO, d_final, reverse=True)
    scores = Q @ K.mT
    dA = (dO @ V.mT).mul_(chunks.M)

    # These are the inter-chunk parts of dQ and dK, which the decay's gradient needs separately.
    dQ = (dO @ S.mT).mul_(chunks.from_start)
    dK = (V @ dS.mT).mul_(chunks.to_end)
    d_log_decay = None
    if log_decay.ndim == 2:  # `chunk_backward_kernel` explains the terms
        P = (scores * dA).tril_(-1)
        from_t_on = (P.sum(-1) - P.sum(-2) + (Q * dQ).sum(-1)).flip(-1).cumsum(-1).flip(-1)
        before_t = F.pad((K * dK).sum(-1), (1, -1)).cumsum(-1)
        outside = (S * dS).sum((-1, -2))[..., None] * chunks.log_total[..., 0].exp()
        d_log_decay = chunks.join(from_t_on + before_t + outside, log_decay.dtype)

    dQ.add_(dA @ K)
    dK.add_(dA.mT @ Q)
    dV = scores.mul_(chunks.M).mT @ dO + written @ dS
    return chunks.join(dQ, q.dtype), chunks.join(dK, k.dtype), chunks.join(dV, v.dtype), d_log_decay, d_initial


def own_states(k: Tensor, v: Tensor, log_decay: Tensor, cu_seqlens: Tensor, scale: float, reverse: bool) -> Tensor:
    """Returns each document's final state, starting from zero. With `reverse`, pass q and do to get its first dS."""
    chunks = Chunks(cu_seqlens, log_decay, scale, torch.promote_types(k.dtype, torch.float32))
    weight = chunks.from_start if reverse else chunks.to_end
    _, final = chunks.states(chunks.split(k) * weight, chunks.split(v), start=None, reverse=reverse)
    return final


class Chunks:
    """Cuts every document into zero-padded chunks `[n, H, C, D]`, and holds the decay factors within each chunk."""

    def __init__(self, cu_seqlens: Tensor, log_decay: Tensor, scale: float, dtype: torch.dtype) -> None:
        self.dtype = dtype
        starts = cu_seqlens[:-1].long()
        lengths = cu_seqlens.diff().long()
        C = max(1, min(CHUNK, int(lengths.max())))
        self.counts = (lengths + C - 1) // C  # chunks in each document
        self.first = self.counts.cumsum(0) - self.counts  # each document's first chunk
        document = torch.repeat_interleave(self.counts)  # of each chunk
        offset = (torch.arange(len(document), device=starts.device) - self.first[document]) * C
        m = (lengths[document] - offset).clamp(max=C)  # real rows in each chunk
        r = torch.arange(C, device=starts.device)
        real = r < m[:, None]
        self.tokens = torch.where(real, (starts[document] + offset)[:, None] + r, cu_seqlens[-1])
        self.real_rows = real.flatten().nonzero()[:, 0]

        g = log_decay.double().clamp(min=LOG_ZERO)
        # b is the sum of the logs up to each row, and total their sum over the chunk.
        if g.ndim == 1:  # one mask serves all chunks
            b = g[:, None, None] * (r[:, None] + 1)
            total = g[:, None, None] * m[:, None, None, None]
        else:
            b = F.pad(g, (0, 0, 0, 1))[self.tokens].mT.cumsum(-1)[..., None]
            total = b[:, :, -1:]
        self.M = (scale * (b - b.mT).clamp(max=0).to(dtype).exp()).tril()
        self.from_start = scale * b.to(dtype).exp()
        self.to_end = (total - b).clamp(max=0).to(dtype).exp()
        self.log_total = total.to(dtype)
        self.decay_minus_1 = self.log_total.expm1()  # a^m - 1 stays precise where a^m is close to 1

    def split(self, x: Tensor) -> Tensor:
        """Cuts tokens `[N, H, D]` into chunks. The padding reads a row of zeros after the last token."""
        padded = F.pad(x, (0, 0, 0, 0, 0, 1)).index_select(0, self.tokens.flatten())
        return padded.unflatten(0, self.tokens.shape).transpose(1, 2).to(self.dtype).contiguous()

    def join(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Puts chunks back together as tokens, without the padding."""
        return x.transpose(1, 2).flatten(0, 1).index_select(0, self.real_rows).to(dtype)

    def in_turn(self, reverse: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields, for each step through time, the documents that still have a chunk, and those chunks."""
        for j in range(int(self.counts.max())):
            documents = (self.counts > j).nonzero()[:, 0]
            yield documents, self.first[documents] + (self.counts[documents] - 1 - j if reverse else j)

    def states(self, K: Tensor, V: Tensor, start: Tensor | None, reverse: bool) -> tuple[Tensor, Tensor]:
        """Runs `S' = a^m S + K^T V`. Returns the state that enters each chunk, and each document's last."""
        entering = K.mT @ V  # each chunk's local state, until the loop replaces it with the entering state
        shape = (len(self.counts), *entering.shape[1:])
        S = entering.new_zeros(shape) if start is None else start.to(self.dtype, copy=True).contiguous()
        for documents, at in self.in_turn(reverse):
            before = S[documents]
            S[documents] = torch.addcmul(before, before, self.decay_minus_1[at]) + entering[at]
            entering[at] = before
        return entering, S
