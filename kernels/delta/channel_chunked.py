"""Computes the delta rule with a decay for each key channel (KDA) in plain PyTorch, for any decays and on any device.

A chunk's pairs of tokens are sorted into the levels that `../gla/__init__.py` explains, so nothing divides by a decay.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..gla.levels import levels_of
from ..gpu import next_power_of_2
from ..lightning.chunked import LOG_ZERO, Chunks
from .chunked import ChunkGradients, TorchPasses
from .passes import Call, Gradients


class ChannelPasses(TorchPasses):
    """Implements `Passes` in PyTorch for a call whose decays are `[N, H, K]`."""

    def backward(self, initial: Tensor | None, do: Tensor, d_final: Tensor | None, want_initial: bool) -> Gradients:
        gradients, call = super().backward(initial, do, d_final, want_initial), self._call
        if call.gate is None:
            return gradients._replace(log_decay=gradients.log_decay.to(call.log_decay.dtype))
        d_logits, d_log_rate, d_bias = call.gate.gradients(call.log_decay, gradients.log_decay)
        return gradients._replace(log_decay=d_logits, log_rate=d_log_rate, bias=d_bias)

    def _cut(self, call: Call) -> Chunks:
        chunks = Chunks(call.cu_seqlens, call.beta.new_zeros(1), scale=1.0, dtype=call.beta.dtype)
        C = chunks.tokens.shape[1]
        self._marks = [x[..., :C, :C] for x in levels_of(next_power_of_2(C), chunks.dtype, call.q.device)]
        *_, from_start, to_end = self._marks
        log_decay = call.log_decay if call.gate is None else call.gate.log_decay(call.log_decay)
        self._G = chunks.split(log_decay).clamp(min=LOG_ZERO)
        chunks.from_start, chunks.to_end = (from_start @ self._G).exp_(), (to_end @ self._G).exp_()
        chunks.log_total = self._G.sum(2)[..., None]  # Each row of the state has its own.
        chunks.decay_minus_1 = chunks.log_total.expm1()
        return chunks

    def _scores(self) -> tuple[Tensor, Tensor]:
        P = (self._Q * self._K).sum(-1).diag_embed()
        overlaps = torch.zeros_like(P)
        for _, pairs, decay in self._levels():
            keys = self._K * decay
            P.addcmul_((self._Q * decay) @ keys.mT, pairs)
            overlaps.addcmul_(keys @ keys.mT, pairs)
        return P, overlaps

    def _key_gradients(self, d: ChunkGradients) -> tuple[Tensor, Tensor, Tensor]:
        Q, K, beta = self._Q, self._K, self._beta
        *_, from_start, to_end = self._marks
        dG = from_start.T @ (Q * d.read + beta * K * d.erased) + to_end.T @ (K * d.written)
        dG += (d.decay.sum(-1) * self._chunks.log_total[..., 0].exp())[:, :, None]
        d_own = d.P.diagonal(dim1=-2, dim2=-1)[..., None]
        dQ = d.read + d_own * K
        dK = d.written + beta * d.erased + d_own * Q
        for spans, pairs, decay in self._levels():
            queries, keys = Q * decay, K * decay
            d_scores, d_overlaps = d.P * pairs, d.A * beta * pairs
            d_queries = d_scores @ keys
            d_keys = d_scores.mT @ queries + (d_overlaps + d_overlaps.mT) @ keys
            dG += spans.T @ (d_queries * queries + d_keys * keys)
            dQ.addcmul_(d_queries, decay)
            dK.addcmul_(d_keys, decay)
        return dQ, dK, dG

    def _levels(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each level's spans, its pairs below the diagonal, and each token's decay to or from the middle."""
        for spans, pairs in zip(*self._marks[:2]):
            yield spans, pairs.tril(), (spans @ self._G).exp_()
