"""Launches the Triton kernels of gated linear attention. It takes and gives what `chunked.py` does."""

from typing import Any

import torch
from torch import Tensor

from ..backend import dot_precision, on_device_of
from ..gpu import tile_count
from ..recurrence.chunks import Chunks
from ..recurrence.chunks_triton import carry
from .chunks_triton import C, keys_kernel, own_state_kernel, scores_kernel, values_kernel
from .levels import levels_of, operand_dtype

# Every head size runs in these tiles, so that no other shape has to be trusted. By the bytes of an operand's value:
KEY_TILE = {2: 64, 4: 32}  # on Hopper, Triton 3.6 miscompiles `keys_kernel` for 32 keys in bf16
VALUE_TILE = {2: 64, 4: 32}
OUTPUT_TILE = {2: 128, 4: 64}


def forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, initial: Tensor | None, cu_seqlens: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs, each document's final state, and each token's scores with those of its chunk."""
    with on_device_of(q):
        p = _Passes(q, k, v, log_decay, cu_seqlens, scale)
        S, final = p.states(p.k, p.v, initial, reverse=False)
        scores = p.scores()
        return p.values(p.q, p.v, scores, S, reverse=False), final, scores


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
    with on_device_of(q):
        p, do = _Passes(q, k, v, log_decay, cu_seqlens, scale), do.contiguous()
        dS, d_initial = p.states(p.q, do, d_final, reverse=True)
        dv = p.values(p.k, do, scores.contiguous(), dS, reverse=True)
        S, _ = p.states(p.k, p.v, initial, reverse=False)
        dq, dk, dg = p.key_gradients(do, S, dS)
    return [dq, dk, dv, dg, d_initial]


class _Passes:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, cu_seqlens: Tensor, scale: float) -> None:
        self.q, self.k, self.v, self.g = (x.contiguous() for x in (q, k, v, log_decay))
        self.scale = scale
        self.chunks = Chunks.of(cu_seqlens, len(q), C.value)
        _, self.H, self.K = q.shape
        self.V = v.shape[2]
        self.slots = len(self.chunks.starts) * self.H
        self.dtype = operand_dtype(q.dtype)
        self.key_tile, self.value_tile = KEY_TILE[self.dtype.itemsize], VALUE_TILE[self.dtype.itemsize]
        self.levels = levels_of(C.value, self.dtype, q.device)
        self.shared: dict[str, Any] = {
            "G": self.g, "STARTS": self.chunks.starts, "LENGTHS": self.chunks.lengths,
            "H": self.H, "DK": self.K, "PRECISION": dot_precision(q.dtype), "num_stages": 2,
        }  # fmt: skip

    def states(self, keys: Tensor, values: Tensor, start: Tensor | None, reverse: bool) -> tuple[Tensor, Tensor]:
        """Returns the state that enters each chunk, and the one that leaves each document."""
        states = keys.new_empty(len(self.chunks.starts), self.H * self.K, self.V, dtype=self.dtype)
        totals = keys.new_empty(states.shape[:2], dtype=torch.float32)
        spans = self.levels.from_start if reverse else self.levels.to_end
        own_state_kernel[(self.slots * tile_count(self.K, self.key_tile),)](
            X=keys, Y=values, STATES=states, TOTALS=totals, SPANS=spans, scale=self.scale if reverse else 1.0,
            DV=self.V, BK=self.key_tile, BV=self.value_tile, **self.shared,
        )  # fmt: skip
        leaving = carry(states, totals, None, start, self.chunks, reverse)
        return states, leaving.view(-1, self.H, self.K, self.V)

    def scores(self) -> Tensor:
        scores = self.q.new_empty(len(self.q), self.H, C.value, dtype=self.dtype)
        scores_kernel[(self.slots,)](
            Q=self.q, K=self.k, SCORES=scores, SPANS=self.levels.spans, PAIRS=self.levels.pairs, scale=self.scale,
            BK=self.key_tile, **self.shared,
        )  # fmt: skip
        return scores

    def values(self, keys: Tensor, values: Tensor, scores: Tensor, states: Tensor, reverse: bool) -> Tensor:
        out = values.new_empty(values.shape)
        tile = OUTPUT_TILE[self.dtype.itemsize]
        spans = self.levels.to_end if reverse else self.levels.from_start
        values_kernel[(self.slots * tile_count(self.V, tile),)](
            X=keys, Y=values, SCORES=scores, STATES=states, OUT=out, SPANS=spans,
            scale=1.0 if reverse else self.scale, DV=self.V, BK=self.key_tile, BV=tile, REVERSE=reverse, **self.shared,
        )  # fmt: skip
        return out

    def key_gradients(self, do: Tensor, S: Tensor, dS: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dg = (x.new_empty(x.shape) for x in (self.q, self.k, self.g))
        keys_kernel[(self.slots * tile_count(self.K, self.key_tile),)](
            Q=self.q, K=self.k, V=self.v, DO=do, STATES=S, D_STATES=dS, DQ=dq, D_K=dk, DG=dg,
            SPANS=self.levels.spans, PAIRS=self.levels.pairs, FROM_START=self.levels.from_start,
            TO_END=self.levels.to_end, scale=self.scale, DV=self.V, BK=self.key_tile, BV=self.value_tile, **self.shared,
        )  # fmt: skip
        return dq, dk, dg
