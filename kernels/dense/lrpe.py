"""Linearised relative positions for a fused projection, in one kernel. A run on fused sublayers is not compiled."""

import math
from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import refuse_differentiated_backward, refuse_gradient


def lrpe_qkv(
    qkv: Tensor, positions: Tensor, frequencies: Tensor, backend: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits `[B, T, 3 H, D]`, and doubles q and k: `x -> [x cos(theta t), x sin(theta t)]`.

    `positions` is `[B T]`. `frequencies` is `[H D]`, in fp64 turns per token, and gets no gradient.
    """
    refuse_gradient("frequencies", frequencies)
    if resolve_backend(backend, qkv.device, qkv.dtype) == "triton":
        return _Lrpe.apply(qkv.contiguous(), positions.contiguous(), frequencies)
    q, k, v = qkv.chunk(3, 2)
    angles = (positions[:, None] * frequencies % 1).view(q.shape).float() * math.tau
    q, k = (torch.cat([x * angles.cos(), x * angles.sin()], -1).to(x.dtype) for x in (q, k))
    return q, k, v


class _Lrpe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(positions, frequencies)
        B, T, heads, D = qkv.shape
        q, k = (qkv.new_empty(B, T, heads // 3, 2 * D) for _ in range(2))
        if not qkv.is_meta:
            from .lrpe_triton import forward

            forward(qkv, positions, frequencies, q, k)
        return q, k, qkv.chunk(3, 2)[2].clone()  # a view would keep all of qkv

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor, None, None]:
        from .lrpe_triton import backward

        refuse_differentiated_backward("lrpe_qkv")
        return backward(dq.contiguous(), dk.contiguous(), dv.contiguous(), *ctx.saved_tensors), None, None
