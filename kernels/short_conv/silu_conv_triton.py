# mypy: allow-untyped-defs
"""The Triton kernels of the short convolution with SiLU. `silu_conv.py` defines what they compute.

A program walks through `span` tokens, one document after another, and keeps the last three tokens in registers. Each
value therefore comes from memory once. A launch takes one part: the WIDTH channels from FIRST on, of D in all. A
program's tile is `[BH, BS]`, and holds BH heads of SIZE channels for one token.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..delta.reference import NORM_EPS
from ..gpu import gpu_of, next_power_of_2, tile_count
from ..handover import Slot
from ..relaunch import relaunched
from ..tiles_triton import SIZES, sigmoid
from .reference import Conv
from .silu_conv_parts import REACH, Part


class Setting(NamedTuple):
    channels: int  # in a program, unless one head is wider
    warps: int
    stages: int
    programs: int  # The spans are cut so that each multiprocessor gets this many programs.
    shortest_span: int


FORWARD = Setting(channels=1024, warps=4, stages=4, programs=16, shortest_span=1)
BACKWARD = Setting(channels=1024, warps=4, stages=4, programs=3, shortest_span=16)
EPS = tl.constexpr(NORM_EPS)
BACK = tl.constexpr(REACH)


@triton.jit
def _tile(span, total, WIDTH: tl.constexpr, SIZE: tl.constexpr, BH: tl.constexpr, BS: tl.constexpr):
    """Returns this program's span and its bounds, its heads, its channels within the part, and which of those exist."""
    TILES: tl.constexpr = (WIDTH + BH * SIZE - 1) // (BH * SIZE)
    s = tl.program_id(0) // TILES
    h = tl.program_id(0) % TILES * BH + tl.arange(0, BH)[:, None]
    j = tl.arange(0, BS)[None, :]
    c = h * SIZE + j
    return s, s * span, tl.minimum((s + 1) * span, total), h, c, (j < SIZE) & (c < WIDTH)


@triton.jit
def _bounds(CU, document, total):
    """Returns where a document starts and ends. Bad bounds must read nothing before a later op reports them."""
    return tl.maximum(tl.load(CU + document), 0), tl.minimum(tl.load(CU + document + 1), total)


@triton.jit
def _load(X, row, stride: tl.constexpr, c, wanted):
    return tl.load(X + tl.cast(row, tl.int64) * stride + c, wanted, other=0.0).to(tl.float32)


@triton.jit
def _store(X, row, stride: tl.constexpr, c, wanted, x):
    tl.store(X + tl.cast(row, tl.int64) * stride + c, x.to(X.dtype.element_ty), wanted)


@triton.jit
def _token_before(X, EARLIER, document, start, t, c, real, D: tl.constexpr):
    """Returns `x_t`, from among the document's earlier tokens if t lies before its start."""
    x = _load(X, t, D, c, real & (t >= start))
    if EARLIER is not None:
        x += _load(EARLIER, t - start + (document + 1) * BACK, D, c, real & (t < start))
    return x


@triton.jit
def _sigmoid(z, dtype: tl.constexpr):
    """Computes `sigmoid(z)`, as exactly as a result of that dtype needs it."""
    return sigmoid(z) if dtype == tl.bfloat16 else tl.sigmoid(z)


@relaunched
@triton.jit(do_not_specialize=SIZES)
def silu_conv_kernel(
    X, TAPS, BIAS, EARLIER, CU, DOCUMENTS, FACTORS, Y, Y2, total, span,
    D: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, NORMALIZE: tl.constexpr,
    BH: tl.constexpr, BS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes `Y = silu(z)`, which is [total, WIDTH]. Y is times the first of any FACTORS, and Y2 times a second."""
    H: tl.constexpr = WIDTH // SIZE
    F: tl.constexpr = H if Y2 is None else 2 * H  # factors of a token
    _, span_lo, span_hi, h, own, real = _tile(span, total, WIDTH, SIZE, BH, BS)
    c = FIRST + own
    w0, w1 = _load(TAPS, 0, D, c, real), _load(TAPS, 1, D, c, real)
    w2, w3 = _load(TAPS, 2, D, c, real), _load(TAPS, 3, D, c, real)
    bias = 0.0 if BIAS is None else _load(BIAS, 0, D, c, real)
    for document in range(tl.load(DOCUMENTS + span_lo), tl.load(DOCUMENTS + span_hi - 1) + 1):
        start, end = _bounds(CU, document, total)
        lo, hi = tl.maximum(start, span_lo), tl.minimum(end, span_hi)
        x1 = _token_before(X, EARLIER, document, start, lo - 1, c, real, D)
        x2 = _token_before(X, EARLIER, document, start, lo - 2, c, real, D)
        x3 = _token_before(X, EARLIER, document, start, lo - 3, c, real, D)
        # These are the terms of the next three z that are already known.
        z1, z2, z3 = bias + w3 * x3 + w2 * x2 + w1 * x1, bias + w3 * x2 + w2 * x1, bias + w3 * x1
        for t in tl.range(lo, hi, num_stages=STAGES):
            x = _load(X, t, D, c, real)
            z, z1, z2, z3 = z1 + w0 * x, z2 + w1 * x, z3 + w2 * x, bias + w3 * x
            y = z * _sigmoid(z, X.dtype.element_ty)
            if NORMALIZE:
                y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + EPS)
            if Y2 is not None:
                _store(Y2, t, WIDTH, own, real, y * _load(FACTORS, t, F, H + h, h < H))
            if FACTORS is not None:
                y *= _load(FACTORS, t, F, h, h < H)
            _store(Y, t, WIDTH, own, real, y)


@relaunched
@triton.jit(do_not_specialize=SIZES)
def silu_conv_backward_kernel(
    X, TAPS, BIAS, EARLIER, CU, DOCUMENTS, FACTORS, DY, DY2, DX, SCALE, DZ, D_FACTORS, SUMS, total, span,
    dx_token: tl.constexpr,
    D: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, NORMALIZE: tl.constexpr,
    BH: tl.constexpr, BS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes z again, then dz, and three tokens behind those `dx_t = sum_i taps_i dz_{t+i}`.

    SUMS gets this span's `sum_t dz_t x_{t-i}` for each tap, and then its `sum_t dz_t` if there is a bias. If there are
    earlier tokens, DZ gets dz for the first three tokens of each document, whose taps reach them. DX is divided by
    SCALE, unless that is None.
    """
    H: tl.constexpr = WIDTH // SIZE
    F: tl.constexpr = H if DY2 is None else 2 * H  # factors of a token
    s, span_lo, span_hi, h, own, real = _tile(span, total, WIDTH, SIZE, BH, BS)
    c = FIRST + own
    w0, w1 = _load(TAPS, 0, D, c, real), _load(TAPS, 1, D, c, real)
    w2, w3 = _load(TAPS, 2, D, c, real), _load(TAPS, 3, D, c, real)
    bias = 0.0 if BIAS is None else _load(BIAS, 0, D, c, real)
    unit = 1.0 if SCALE is None else 1 / tl.load(SCALE)
    zeros = tl.zeros([BH, BS], tl.float32)
    dw0, dw1, dw2, dw3, d_bias = zeros, zeros, zeros, zeros, zeros
    for document in range(tl.load(DOCUMENTS + span_lo), tl.load(DOCUMENTS + span_hi - 1) + 1):
        start, end = _bounds(CU, document, total)
        lo, hi = tl.maximum(start, span_lo), tl.minimum(end, span_hi)
        x1 = _token_before(X, EARLIER, document, start, lo - 1, c, real, D)
        x2 = _token_before(X, EARLIER, document, start, lo - 2, c, real, D)
        x3 = _token_before(X, EARLIER, document, start, lo - 3, c, real, D)
        dx1, dx2, dx3 = zeros, zeros, zeros  # These are the terms of the last three dx that are known so far.
        for t in tl.range(lo, tl.where(lo < hi, hi + BACK, lo), num_stages=STAGES):
            x0 = _load(X, t, D, c, real & (t < end))
            dy = _load(DY, t, WIDTH, own, real & (t < end))
            z = bias + w3 * x3 + w2 * x2 + w1 * x1 + w0 * x0
            gate = _sigmoid(z, X.dtype.element_ty)
            y = z * gate
            if FACTORS is not None:
                _store(D_FACTORS, t, F, h, (h < H) & (t < hi), tl.sum(dy * y, 1, keep_dims=True))
                dy *= _load(FACTORS, t, F, h, (h < H) & (t < end))
            if DY2 is not None:
                dy2 = _load(DY2, t, WIDTH, own, real & (t < end))
                _store(D_FACTORS, t, F, H + h, (h < H) & (t < hi), tl.sum(dy2 * y, 1, keep_dims=True))
                dy += dy2 * _load(FACTORS, t, F, H + h, (h < H) & (t < end))
            if NORMALIZE:
                factor = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + EPS)
                dy = (dy - y * (tl.sum(y * dy, 1, keep_dims=True) * factor * factor)) * factor
            dz = dy * (gate + y - y * gate)
            _store(DX, t - BACK, dx_token, c, real & (t >= lo + BACK), (dx3 + w3 * dz) * unit)
            dx1, dx2, dx3 = w0 * dz, dx1 + w1 * dz, dx2 + w2 * dz
            if EARLIER is not None:
                _store(DZ, t, D, c, real & (t < hi) & (t < start + BACK), dz)

            dz = tl.where(t < hi, dz, 0.0)  # The next span counts its own tokens.
            dw0, dw1, dw2, dw3 = dw0 + dz * x0, dw1 + dz * x1, dw2 + dz * x2, dw3 + dz * x3
            d_bias += dz
            x1, x2, x3 = x0, x1 + 0.0, x2 + 0.0  # Triton does not pipeline a loop that hands a value on unchanged.
    row = s * (4 if BIAS is None else 5)
    _store(SUMS, row, D, c, real, dw0)
    _store(SUMS, row + 1, D, c, real, dw1)
    _store(SUMS, row + 2, D, c, real, dw2)
    _store(SUMS, row + 3, D, c, real, dw3)
    if BIAS is not None:
        _store(SUMS, row + 4, D, c, real, d_bias)


def forward(x: Tensor, conv: Conv, bias: Tensor | None, parts: list[Part]) -> list[Tensor]:
    """Returns the results of `silu_conv`."""
    shared = _shared_arguments(x, conv, bias, parts, FORWARD)
    ys = []
    with on_device_of(x):
        for part in parts:
            y = x.new_empty(len(x), part.width)
            y2 = x.new_empty(y.shape) if part.factors is not None and part.factors.shape[1] == 2 else None
            _launch(silu_conv_kernel, part, FORWARD, **shared, Y=y, Y2=y2)
            ys += [y] if y2 is None else [y, y2]
    return ys


def backward(
    dys: list[Tensor], x: Tensor, conv: Conv, bias: Tensor | None, parts: list[Part], dx: Slot
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """Fills dx. Returns the gradients of z where it read `conv.earlier`, of the taps and the bias, and of the factors.

    The bias's gradient is a row after those of the taps.
    """
    shared = _shared_arguments(x, conv, bias, parts, BACKWARD)
    dz = None if conv.earlier is None else x.new_empty(x.shape)
    # Each span writes its own sums, so that their total does not depend on the order in which programs run.
    sums = conv.taps.new_empty(tile_count(len(x), shared["span"]), len(conv.taps) + (bias is not None), x.shape[1])
    d_factors = None
    with on_device_of(x):
        for part, dy in zip(parts, dys):
            dy2 = dys[-1].contiguous() if part is parts[-1] and len(dys) > len(parts) else None
            d_factors = None if part.factors is None else part.factors.new_empty(part.factors.shape)
            _launch(
                silu_conv_backward_kernel, part, BACKWARD, **shared,
                DY=dy.contiguous(), DY2=dy2, DX=dx.rows, dx_token=dx.rows.stride(0), SCALE=dx.scale,
                DZ=dz, D_FACTORS=d_factors, SUMS=sums,
            )  # fmt: skip
    return dz, sums.sum(0), d_factors


def _launch(kernel: Any, part: Part, setting: Setting, **arguments: Any) -> None:
    size = part.head_size or setting.channels
    heads = max(1, setting.channels // next_power_of_2(size))
    programs = tile_count(arguments["total"], arguments["span"]) * tile_count(part.width, heads * size)
    kernel[(programs,)](
        **arguments, FACTORS=None if part.factors is None else part.factors.contiguous(),
        FIRST=part.first, WIDTH=part.width, SIZE=size, NORMALIZE=part.normalize, BH=heads, BS=next_power_of_2(size),
        STAGES=setting.stages, num_warps=setting.warps,
    )  # fmt: skip


def _shared_arguments(
    x: Tensor, conv: Conv, bias: Tensor | None, parts: list[Part], setting: Setting
) -> dict[str, Any]:
    earlier, bias = (None if given is None else given.contiguous() for given in (conv.earlier, bias))
    tiles = tile_count(max(part.width for part in parts), setting.channels)
    spans = max(1, setting.programs * gpu_of(x.device).multiprocessors // tiles)
    return {
        "X": x.contiguous(), "TAPS": conv.taps.contiguous(), "BIAS": bias, "EARLIER": earlier,
        "CU": conv.cu_seqlens.contiguous(), "DOCUMENTS": conv.documents,
        "total": len(x), "span": max(setting.shortest_span, tile_count(len(x), spans)), "D": x.shape[1],
    }  # fmt: skip
