"""Computes the gated delta rule in plain PyTorch, chunk by chunk, in linear time and on any device.

`passes.py` has the formulas, and says what each method does.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lightning.chunked import Chunks
from .passes import Call, Gradients
from .reference import inverse_length


class _Sweep(NamedTuple):
    entering: Tensor  # the state that enters each chunk: S, or in reverse dS'
    updates: Tensor  # each chunk's U, or in reverse its dU
    leaving: Tensor  # the state that leaves each document


class ChunkGradients(NamedTuple):
    """The gradients from which those of the queries, the keys and the decays follow."""

    P: Tensor
    A: Tensor
    read: Tensor  # This and the next two are the inter-chunk parts of dQ and dK.
    erased: Tensor  # This leaves out beta.
    written: Tensor
    decay: Tensor  # `S * dS'`, whose sum is the gradient of c_last


class TorchPasses:
    """Implements `Passes` in PyTorch, and saves nothing: the backward pass computes the states again.

    Tensors with names in capitals are cut into chunks, `[n, H, C, D]`.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._chunks = chunks = self._cut(call)
        self._Q = call.scale * self._for_each_head(call.q)
        self._K = self._for_each_head(call.k)
        self._beta = chunks.split(call.beta[..., None])
        self._P, self._overlaps = self._scores()
        identity = torch.eye(self._P.shape[-1], dtype=chunks.dtype, device=call.q.device)
        self._W = torch.linalg.solve_triangular(self._beta * self._overlaps, identity, upper=False, unitriangular=True)
        self._erasing = self._W @ (self._K * (self._beta * chunks.from_start))  # U = W beta V - erasing S
        self._writing = self._K * chunks.to_end  # S' = c_last S + writing^T U

    def forward(self, initial: Tensor | None, want_final: bool) -> tuple[Tensor, Tensor | None]:
        chunks = self._chunks
        S, U, final = self._sweep_forward(chunks.split(self._call.v), initial)
        O = (self._Q * chunks.from_start) @ S + self._P @ U
        return chunks.join(O, self._call.v.dtype), final if want_final else None

    def kept(self) -> list[Tensor]:
        return []

    def backward(self, initial: Tensor | None, do: Tensor, d_final: Tensor | None, want_initial: bool) -> Gradients:
        call, chunks = self._call, self._chunks
        V = chunks.split(call.v)
        dO = chunks.split(do)
        S, U, _ = self._sweep_forward(V, initial)
        dS, dU, d_initial = self._sweep_backward(dO, d_final)
        dR = self._W.mT @ dU
        d = ChunkGradients(
            P=dO @ U.mT,
            A=-(dR @ U.mT).tril_(-1),
            read=(dO @ S.mT).mul_(chunks.from_start),
            erased=(dR @ S.mT).mul_(-chunks.from_start),
            written=(U @ dS.mT).mul_(chunks.to_end),
            decay=S * dS,
        )
        erased = (self._K * d.erased).sum(-1)
        d_beta = (0 if call.weighted else (dR * V).sum(-1)) + (d.A * self._overlaps).sum(-1) + erased
        dQ, dK, d_log_decay = self._key_gradients(d)
        return Gradients(
            q=self._gradient_of(call.q, call.scale * dQ),
            k=self._gradient_of(call.k, dK),
            v=chunks.join(dR if call.weighted else self._beta * dR, call.v.dtype),
            log_decay=chunks.join(d_log_decay, chunks.dtype),
            beta=chunks.join(d_beta, chunks.dtype),
            initial=d_initial if want_initial else None,
        )

    def final_states(self, v: Tensor, initial: Tensor | None) -> Tensor:
        return self._sweep_forward(self._chunks.split(v), initial).leaving

    def initial_gradients(self, do: Tensor) -> Tensor:
        return self._sweep_backward(self._chunks.split(do), None).leaving

    def _cut(self, call: Call) -> Chunks:
        """Returns the chunks, with the decays within each."""
        return Chunks(call.cu_seqlens, call.log_decay, scale=1.0, dtype=call.log_decay.dtype)

    def _scores(self) -> tuple[Tensor, Tensor]:
        """Returns P, and A without its beta."""
        Q, K, M = self._Q, self._K, self._chunks.M
        return (Q @ K.mT).mul_(M), (K @ K.mT).mul_(M).tril_(-1)

    def _key_gradients(self, d: ChunkGradients) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of Q, K and the log decays. `gradient_kernel` explains the terms of the last."""
        Q, K, beta, chunks = self._Q, self._K, self._beta, self._chunks
        pairs = (d.P * self._P).tril_(-1) + d.A * beta * self._overlaps
        from_t_on = pairs.sum(-1) - pairs.sum(-2) + (Q * d.read).sum(-1) + beta[..., 0] * (K * d.erased).sum(-1)
        before_t = F.pad((K * d.written).sum(-1), (1, -1))
        outside = d.decay.sum((-1, -2))[..., None] * chunks.log_total[..., 0].exp()
        d_log_decay = from_t_on.flip(-1).cumsum(-1).flip(-1) + before_t.cumsum(-1) + outside

        d_scores = d.P * chunks.M
        d_overlaps = d.A * beta * chunks.M
        dQ = d.read + d_scores @ K
        dK = d.written + beta * d.erased + d_scores.mT @ Q + (d_overlaps + d_overlaps.mT) @ K
        return dQ, dK, d_log_decay

    def _sweep_forward(self, V: Tensor, initial: Tensor | None) -> _Sweep:
        U = self._W @ (V if self._call.weighted else self._beta * V)
        return self._sweep(U, reading=-self._erasing, writing=self._writing, added=None, start=initial, reverse=False)

    def _sweep_backward(self, dO: Tensor, d_final: Tensor | None) -> _Sweep:
        dU = self._P.mT @ dO
        added = (self._Q * self._chunks.from_start).mT @ dO
        return self._sweep(dU, reading=self._writing, writing=-self._erasing, added=added, start=d_final, reverse=True)

    def _sweep(
        self, X: Tensor, *, reading: Tensor, writing: Tensor, added: Tensor | None, start: Tensor | None, reverse: bool
    ) -> _Sweep:
        """Computes `X += reading S` in place and `S' = c_last S + writing^T X + added`, chunk by chunk."""
        chunks = self._chunks
        shape = (X.shape[1], reading.shape[3], X.shape[3])
        entering = X.new_empty(len(X), *shape)
        S = X.new_zeros(len(chunks.counts), *shape) if start is None else start.to(X.dtype, copy=True).contiguous()
        # c_last is `coarse + fine`. A rounded decay near 1 would drift, and `c_last - 1` would lose a decay near 0.
        is_slow = chunks.decay_minus_1 > -0.5
        coarse = torch.where(is_slow, 1, chunks.log_total.exp())
        fine = torch.where(is_slow, chunks.decay_minus_1, 0)
        for documents, at in chunks.in_turn(reverse):
            entering[at] = before = S[documents]
            X[at] = updates = X[at] + reading[at] @ before
            change = torch.addcmul(writing[at].mT @ updates, before, fine[at])
            S[documents] = torch.addcmul(change if added is None else change + added[at], before, coarse[at])
        return _Sweep(entering, X, S)

    def _for_each_head(self, x: Tensor) -> Tensor:
        """Returns q or k in chunks, normalised if that is asked for, and repeated for each value head."""
        X = self._chunks.split(x)
        if self._call.normalize:
            X = X * inverse_length(X)
        return X.repeat_interleave(self._call.v.shape[1] // x.shape[1], 1)

    def _gradient_of(self, x: Tensor, dX: Tensor) -> Tensor:
        """Returns the gradient of q or k, from the gradient of the result of `_for_each_head`."""
        dx = self._chunks.join(dX.unflatten(1, (x.shape[1], -1)).sum(2), dX.dtype)
        if self._call.normalize:
            factor = inverse_length(x.to(dx.dtype))
            unit = x * factor
            dx = factor * (dx - unit * (unit * dx).sum(-1, keepdim=True))
        return dx.to(x.dtype).contiguous()
