# mypy: allow-untyped-defs
"""The Triton kernels of the short convolution with SiLU. `silu_conv.py` defines them.

A program holds a tile of BT tokens and BD channels, and reads it once for each of the K taps, all but the first time
from the cache. A launch takes the WIDTH channels from FIRST on, of D in all.
"""

from itertools import accumulate
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..relaunch import relaunched
from ..tiles_triton import sigmoid
from .reference import Conv

TOKENS = 16
CHANNELS = 128
SPAN = 64  # tokens in a program of `taps_backward_kernel`, which writes its own sums for the taps
SPAN_CHANNELS = 1024


@triton.jit
def _opening(z, dtype: tl.constexpr):
    """Computes `sigmoid(z)`, as exactly as a result of that dtype needs it."""
    return sigmoid(z) if dtype == tl.bfloat16 else tl.sigmoid(z)


@triton.jit
def _tokens_back(X, EARLIER, DOCUMENTS, PLACES, t, c, total, inside, i, D: tl.constexpr, K: tl.constexpr):
    """Returns `x_{t-i}` in fp32, from among the earlier tokens if that lies before the document's start."""
    place = tl.load(PLACES + t, t < total, other=0)
    x = tl.load(X + (t - i) * D + c, inside & (i <= t), other=0.0).to(tl.float32)
    before = 0.0
    if EARLIER is not None:
        row = tl.load(DOCUMENTS + t, t < total, other=0).to(tl.int64) * (K - 1) + (K - 1) + place - i
        before = tl.load(EARLIER + row * D + c, inside & (i > place), other=0.0).to(tl.float32)
    return tl.where(i <= place, x, before)  # and not in the load's mask, which would have to wait for the places


@triton.jit
def _before_silu(X, TAPS, BIAS, EARLIER, DOCUMENTS, PLACES, t, c, total, inside, D: tl.constexpr, K: tl.constexpr):
    z = tl.zeros(inside.shape, tl.float32)
    if BIAS is not None:
        z += tl.load(BIAS + c, c < D, other=0.0)
    for i in tl.static_range(K):
        tap = tl.load(TAPS + i * D + c, c < D, other=0.0)
        z += tap * _tokens_back(X, EARLIER, DOCUMENTS, PLACES, t, c, total, inside, i, D, K)
    return z


@relaunched
@triton.jit(do_not_specialize=["total"])
def silu_conv_kernel(
    X, TAPS, BIAS, EARLIER, DOCUMENTS, PLACES, Y, total,
    D: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """Computes `Y = silu(z)`, which is [total, WIDTH]."""
    t = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    own = tl.program_id(1) * BD + tl.arange(0, BD)[None, :]
    inside = (t < total) & (own < WIDTH)
    z = _before_silu(X, TAPS, BIAS, EARLIER, DOCUMENTS, PLACES, t, FIRST + own, total, inside, D, K)
    tl.store(Y + t * WIDTH + own, (z * _opening(z, Y.dtype.element_ty)).to(Y.dtype.element_ty), inside)


@relaunched
@triton.jit(do_not_specialize=["total"])
def silu_backward_kernel(
    X, TAPS, BIAS, EARLIER, DOCUMENTS, PLACES, DY, DZ, total,
    D: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """Computes `DZ = dy silu'(z)`. DY is [total, WIDTH], and DZ is [total, D]."""
    t = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    own = tl.program_id(1) * BD + tl.arange(0, BD)[None, :]
    inside = (t < total) & (own < WIDTH)
    z = _before_silu(X, TAPS, BIAS, EARLIER, DOCUMENTS, PLACES, t, FIRST + own, total, inside, D, K)
    opening = _opening(z, DZ.dtype.element_ty)
    dz = tl.load(DY + t * WIDTH + own, inside, other=0.0) * opening * (1 + z * (1 - opening))
    tl.store(DZ + t * D + FIRST + own, dz.to(DZ.dtype.element_ty), inside)


@relaunched
@triton.jit(do_not_specialize=["total"])
def taps_backward_kernel(
    DZ, X, TAPS, PLACES, DX, SUMS, total,
    D: tl.constexpr, K: tl.constexpr, BK: tl.constexpr, SPAN: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """Computes `dx_t = sum_i taps_i dz_{t+i}` for SPAN tokens in turn, each with a tile that has one row for each tap.

    SUMS gets this program's `sum_t dz_{t+i} x_t` for each tap, and then its `sum_t dz_t`.
    """
    i = tl.arange(0, BK)[:, None]
    c = tl.program_id(1) * BD + tl.arange(0, BD)[None, :]
    is_tap = (i < K) & (c < D)
    taps = tl.load(TAPS + i * D + c, is_tap, other=0.0)
    d_taps = tl.zeros([BK, BD], tl.float32)
    d_bias = tl.zeros([BK, BD], tl.float32)  # its first row counts
    for step in range(SPAN):
        t = tl.program_id(0).to(tl.int64) * SPAN + step
        inside = (t < total) & (c < D)
        readers = 1  # the tokens from t on, in its document, whose taps reach it
        for later in tl.static_range(1, K):
            readers += (tl.load(PLACES + t + later, t + later < total, other=0) >= later).to(tl.int32)
        dz = tl.load(DZ + t * D + (c + i * D), is_tap & (t + i < total), other=0.0).to(tl.float32)
        dz = tl.where(i < readers, dz, 0.0)
        d_taps += dz * tl.load(X + t * D + c, inside, other=0.0).to(tl.float32)
        d_bias += dz
        tl.store(DX + t * D + c, tl.sum(dz * taps, 0, keep_dims=True).to(DX.dtype.element_ty), inside)
    SUMS += tl.program_id(0).to(tl.int64) * ((K + 1) * D)
    tl.store(SUMS + i * D + c, d_taps, is_tap)
    tl.store(SUMS + (K + i) * D + c, d_bias, (i == 0) & (c < D))


def forward(x: Tensor, conv: Conv, bias: Tensor | None, widths: list[int]) -> list[Tensor]:
    ys = [x.new_empty(len(x), width) for width in widths]
    shared = _shared_arguments(x, conv, bias)
    with on_device_of(x):
        for y, first in zip(ys, accumulate(widths, initial=0)):
            silu_conv_kernel[_grid(y)](**shared, Y=y, FIRST=first, WIDTH=y.shape[1])
    return ys


def backward(dys: list[Tensor], x: Tensor, conv: Conv, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of z, x and the bias, and that of the taps but for what `conv.earlier` adds."""
    total, D = x.shape
    K = len(conv.taps)
    shared = _shared_arguments(x, conv, bias)
    dz = x.new_empty(total, D)
    dx = x.new_empty(total, D)
    programs = tile_count(total, SPAN)
    sums = conv.taps.new_empty(programs, K + 1, D)  # These are summed afterwards, for determinism.
    with on_device_of(x):
        for dy, first in zip(dys, accumulate((dy.shape[1] for dy in dys), initial=0)):
            silu_backward_kernel[_grid(dy)](**shared, DY=dy.contiguous(), DZ=dz, FIRST=first, WIDTH=dy.shape[1])
        taps_backward_kernel[(programs, tile_count(D, SPAN_CHANNELS))](
            DZ=dz, X=shared["X"], TAPS=shared["TAPS"], PLACES=conv.places, DX=dx, SUMS=sums, total=total,
            D=D, K=K, BK=next_power_of_2(K), SPAN=SPAN, BD=SPAN_CHANNELS,
        )  # fmt: skip
    return dz, dx, sums[:, K].sum(0), sums[:, :K].sum(0)


def _grid(y: Tensor) -> tuple[int, int]:
    return tile_count(len(y), TOKENS), tile_count(y.shape[1], CHANNELS)


def _shared_arguments(x: Tensor, conv: Conv, bias: Tensor | None) -> dict[str, Any]:
    earlier, bias = (None if given is None else given.contiguous() for given in (conv.earlier, bias))
    return {
        "X": x.contiguous(), "TAPS": conv.taps.contiguous(), "BIAS": bias, "EARLIER": earlier,
        "DOCUMENTS": conv.documents, "PLACES": conv.places,
        "total": len(x), "D": x.shape[1], "K": len(conv.taps), "BT": TOKENS, "BD": CHANNELS,
    }  # fmt: skip
