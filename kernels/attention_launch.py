"""Launches the Triton kernels of Lightning Attention-2. Tensors are `[N, H, D]`, with all tokens on one axis."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .attention_settings import card, fold_setting, span_count, sweep_setting
from .attention_triton import carry_kernel, check_kernel, fold_kernel, sweep_kernel
from .backend import addressable, dot_precision, on_device_of

SPAN_MULTIPLE = 64  # of every chunk size, so that spans add no partial chunk to a long document


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    want_final: bool,
    silu: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The outputs, the final states if wanted, and the carried states, which the backward pass reuses."""
    q, k, v = map(addressable, (q, k, v))
    o = v.new_empty(v.shape)
    with on_device_of(q):
        check_kernel[(1,)](log_decay, cu_seqlens, len(q), len(cu_seqlens) - 1, q.shape[1])
        time = _Direction(log_decay, cu_seqlens, scale, initial, _new_carry(k, v), reverse=False)
        time.fill_carry(k, v, (silu, silu))
        time.sweep(q, k, v, o, (silu, silu, silu))
        return o, time.final_states(k, v, (silu, silu)) if want_final else None, time.carry


def backward(
    inputs: tuple[Tensor, Tensor, Tensor],
    gradients: tuple[Tensor, Tensor, Tensor],
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    carry: Tensor,
    do: Tensor,
    d_final: Tensor | None,
    silu: bool,
) -> Tensor | None:
    """Fills the gradients of q, k and v, and returns that of the initial states, if there are any.

    Each gradient is the forward sweep with its arguments exchanged. With `silu` it has the layout of its input.
    """
    (q, k, v), (dq, dk, dv), do = map(addressable, inputs), gradients, addressable(do)
    with on_device_of(q):
        time = _Direction(log_decay, cu_seqlens, scale, initial, carry, reverse=False)
        time.sweep(do, v, k, dq, (False, silu, silu), transposed=True, pre=q if silu else None)
        back = _Direction(log_decay, cu_seqlens, scale, d_final, _new_carry(k, v), reverse=True)
        back.fill_carry(q, do, (silu, False))
        back.sweep(k, q, do, dv, (silu, silu, False), pre=v if silu else None)
        back.sweep(v, do, q, dk, (silu, False, silu), transposed=True, pre=k if silu else None)
        return None if initial is None else back.final_states(q, do, (silu, False))


def _new_carry(k: Tensor, v: Tensor) -> Tensor:
    H, K, V = *k.shape[1:], v.shape[2]
    return k.new_empty((span_count(H, K, V, k.device), H, K, V), dtype=torch.float32)


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


@dataclass
class _Direction:
    """One direction of time: the states that its documents start from, and those that enter its spans."""

    log_decay: Tensor
    cu_seqlens: Tensor
    scale: float
    initial: Tensor | None
    carry: Tensor
    reverse: bool

    def span(self, total: int) -> int:
        return max(1, _tiles(total, len(self.carry) * SPAN_MULTIPLE)) * SPAN_MULTIPLE

    def fill_carry(self, k: Tensor, v: Tensor, silu: tuple[bool, bool]) -> None:
        spans, H, K, V = self.carry.shape
        keep = self.carry.new_empty(spans, H)
        self._fold(k, v, silu, spans, keep, None)
        carry_kernel[(H, _tiles(K * V, 512))](self.carry, keep, spans, H, K * V, 512, self.reverse)

    def final_states(self, k: Tensor, v: Tensor, silu: tuple[bool, bool]) -> Tensor:
        final = self.carry.new_empty(len(self.cu_seqlens) - 1, *self.carry.shape[1:])
        self._fold(k, v, silu, len(final), None, final)
        return final

    def _fold(
        self, k: Tensor, v: Tensor, silu: tuple[bool, bool], count: int, keep: Tensor | None, final: Tensor | None
    ) -> None:
        total, H, K, V = *k.shape, v.shape[2]
        BK, BV, C, warps, stages = fold_setting(K, V, k.dtype)
        horizon = 32 if k.dtype == torch.bfloat16 else 126  # 24 bits past bf16's precision; fp32's whole range
        fold_kernel[(count * H * _tiles(K, BK) * _tiles(V, BV),)](
            k, v, self.log_decay, self.cu_seqlens, self.initial, self.carry, keep, final,
            *k.stride()[:2], *v.stride()[:2], self.scale, total, self.span(total), len(self.cu_seqlens) - 1,
            H, K, V, BK, BV, C, self.reverse, *silu, horizon, dot_precision(k.dtype), stages, num_warps=warps,
        )  # fmt: skip

    def sweep(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        silu: tuple[bool, bool, bool],
        transposed: bool = False,
        pre: Tensor | None = None,
    ) -> None:
        total, H, K, V = *k.shape, v.shape[2]
        span = self.span(total)
        BK, BV, C, warps, stages = sweep_setting(K, V, q.dtype, card(q.device).shared_bytes, any(silu))
        sweep_kernel[(_tiles(total, span) * H * _tiles(V, BV),)](
            q, k, v, o, pre, self.log_decay, self.cu_seqlens, self.initial, self.carry,
            *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], *o.stride()[:2],
            self.scale, total, span, len(self.cu_seqlens) - 1,
            H, K, V, BK, BV, C, self.reverse, transposed, *silu, dot_precision(q.dtype), stages, num_warps=warps,
        )  # fmt: skip
