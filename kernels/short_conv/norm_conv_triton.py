# mypy: allow-untyped-defs
"""The Triton kernels of the norm with its short convolution. `reference.py` defines them.

A program takes SPAN tokens in turn. For each it holds a tile [BK, BD] with one row for each of the K taps, so a token
comes from memory once and from the cache K - 1 times.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..relaunch import relaunched
from .reference import Conv

FORWARD_SPAN = 8
BACKWARD_SPAN = 32  # longer, because each program writes its own sum for the taps
CHANNELS_PER_WARP = 256
MAX_WARPS = 16


@relaunched
@triton.jit(do_not_specialize=["total"])
def norm_conv_kernel(
    X, TAPS, EARLIER, DOCUMENTS, PLACES, SCALE, Y, N, INVERSE_RMS, total, eps,
    D: tl.constexpr, K: tl.constexpr, BD: tl.constexpr, BK: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Computes `Y_t = sum_i taps_i n_{t-i}`. Unless SCALE is None, Y is divided by it, and `n / scale` goes to N."""
    i = tl.arange(0, BK)[:, None]
    c = tl.arange(0, BD)[None, :]
    taps = tl.load(TAPS + i * D + c, (i < K) & (c < D), other=0.0)
    for step in range(SPAN):
        t = tl.program_id(0).to(tl.int64) * SPAN + step
        inside = (t < total) & (c < D)
        place = tl.load(PLACES + t, t < total, other=0)
        x = tl.load(X + t * D + (c - i * D), inside & (i < K) & (i <= place), other=0.0).to(tl.float32)
        if EARLIER is not None:
            first = tl.load(DOCUMENTS + t, t < total, other=0).to(tl.int64) * (K - 1) + (K - 1) + place
            x += tl.load(EARLIER + first * D + (c - i * D), inside & (i < K) & (i > place), other=0.0).to(tl.float32)
        factors = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1 / D) + eps)
        tl.store(INVERSE_RMS + t + i, factors, (t < total) & (i == 0))
        if SCALE is not None:
            factors /= tl.load(SCALE)
        n = x * factors
        tl.store(Y + t * D + c, tl.sum(n * taps, 0, keep_dims=True).to(Y.dtype.element_ty), inside)
        if SCALE is not None:
            tl.store(N + t * D + c, tl.sum(tl.where(i == 0, n, 0.0), 0, keep_dims=True).to(N.dtype.element_ty), inside)


@relaunched
@triton.jit(do_not_specialize=["total"])
def norm_conv_backward_kernel(
    DY, X, SCALE, INVERSE_RMS, TAPS, PLACES, D_RESIDUAL, DX, D_TAPS, total,
    D: tl.constexpr, K: tl.constexpr, BD: tl.constexpr, BK: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Backpropagates `dn_t = sum_i taps_i dy_{t+i}` through the norm. D_TAPS gets a part of `sum_t dy_{t+i} n_t`.

    X holds x or, unless SCALE is None, `n / scale`. D_RESIDUAL is added to the gradient of x, unless it is None.
    """
    i = tl.arange(0, BK)[:, None]
    c = tl.arange(0, BD)[None, :]
    taps = tl.load(TAPS + i * D + c, (i < K) & (c < D), other=0.0)
    d_taps = tl.zeros([BK, BD], tl.float32)
    for step in range(SPAN):
        t = tl.program_id(0).to(tl.int64) * SPAN + step
        inside = (t < total) & (c < D)
        readers = 1  # the tokens from t on, in its document, whose taps reach it
        for later in tl.static_range(1, K):
            readers += (tl.load(PLACES + t + later, t + later < total, other=0) >= later).to(tl.int32)
        dy = tl.load(DY + t * D + (c + i * D), (i < K) & (t + i < total) & (c < D), other=0.0).to(tl.float32)
        dy = tl.where(i < readers, dy, 0.0)  # and not in the load's mask, which would have to wait for the places
        inverse_rms = tl.load(INVERSE_RMS + t, t < total, other=0.0)
        n = tl.load(X + t * D + c, inside, other=0.0).to(tl.float32)
        n *= inverse_rms if SCALE is None else tl.load(SCALE)
        d_taps += dy * n
        dn = tl.sum(dy * taps, 0, keep_dims=True)
        dx = (dn - n * (tl.sum(n * dn, 1, keep_dims=True) * (1 / D))) * inverse_rms
        if D_RESIDUAL is not None:
            dx += tl.load(D_RESIDUAL + t * D + c, inside, other=0.0).to(tl.float32)
        tl.store(DX + t * D + c, dx.to(DX.dtype.element_ty), inside)
    tl.store(D_TAPS + tl.program_id(0).to(tl.int64) * (K * D) + (i * D + c), d_taps, (i < K) & (c < D))


def forward(
    x: Tensor, conv: Conv, eps: float, y: Tensor, *, n: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    """Fills y, and returns each row's `1 / rms(x)`. Given a `scale`, it also fills n, and divides both by that."""
    inverse_rms = x.new_empty(len(x), dtype=torch.float32)
    earlier = None if conv.earlier is None else conv.earlier.contiguous()
    with on_device_of(x):
        norm_conv_kernel[(tile_count(len(x), FORWARD_SPAN),)](
            X=x.contiguous(), TAPS=conv.taps.contiguous(), EARLIER=earlier, DOCUMENTS=conv.documents,
            PLACES=conv.places, SCALE=scale, Y=y, N=n, INVERSE_RMS=inverse_rms, total=len(x), eps=eps,
            SPAN=FORWARD_SPAN, **_tile(conv),
        )  # fmt: skip
    return inverse_rms


def backward(
    dy: Tensor,
    x: Tensor,
    inverse_rms: Tensor,
    conv: Conv,
    *,
    scale: Tensor | None = None,
    d_residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Does the work of `reference.norm_conv_backward`, from x or, given a `scale`, from the n that `forward` wrote."""
    programs = tile_count(len(x), BACKWARD_SPAN)
    dx = dy.new_empty(dy.shape)
    d_taps = conv.taps.new_empty(programs, *conv.taps.shape)  # These are summed afterwards, for determinism.
    with on_device_of(x):
        norm_conv_backward_kernel[(programs,)](
            DY=dy.contiguous(), X=x.contiguous(), SCALE=scale, INVERSE_RMS=inverse_rms, TAPS=conv.taps.contiguous(),
            PLACES=conv.places, D_RESIDUAL=None if d_residual is None else d_residual.contiguous(), DX=dx,
            D_TAPS=d_taps, total=len(x), SPAN=BACKWARD_SPAN, **_tile(conv),
        )  # fmt: skip
    return dx, d_taps.sum(0)


def _tile(conv: Conv) -> dict[str, int]:
    K, D = conv.taps.shape
    width = next_power_of_2(D)
    warps = min(max(1, width // CHANNELS_PER_WARP), MAX_WARPS)
    return {"D": D, "K": K, "BD": width, "BK": next_power_of_2(K), "num_warps": warps}
