# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The Triton kernels of the norm with its short convolution. `reference.py` defines them.

A program takes `span` tokens in turn. It reads each once, and keeps the last K - 1 in registers for the other taps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..relaunch import relaunched
from ..tiles_triton import SIZES
from .reference import Conv

LONGEST_SPAN = 32
PROGRAMS = 1024  # With fewer tokens, the spans are shortened so that there are about this many programs.
CHANNELS_PER_WARP = 256
MAX_WARPS = 16
STAGES = 4


@triton.jit
def _load_taps(TAPS, c, D: tl.constexpr, K: tl.constexpr):
    taps = ()
    for i in tl.static_range(K):
        taps += (tl.load(TAPS + i * D + c, c < D, other=0.0),)
    return taps


@triton.jit
def _shifted(newest, window, keep):
    """Returns the window of rows after `newest` has entered it and the oldest has left, or zeros unless `keep`."""
    shifted = ()
    for i in tl.static_range(len(window)):
        shifted += (tl.where(keep, newest if i == 0 else window[i - 1], 0.0),)
    return shifted


@triton.jit
def _inverse_rms(x, eps, D: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x) * (1 / D) + eps)


@relaunched
@triton.jit(do_not_specialize=SIZES)
def norm_conv_kernel(
    X, TAPS, EARLIER, DOCUMENTS, PLACES, SCALE, Y, N, INVERSE_RMS, total, span, eps,
    D: tl.constexpr, K: tl.constexpr, BD: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes `Y_t = sum_i taps_i n_{t-i}`. Unless SCALE is None, Y is divided by it, and `n / scale` goes to N."""
    c = tl.arange(0, BD)
    taps = _load_taps(TAPS, c, D, K)
    to_y = 1.0 if SCALE is None else 1 / tl.load(SCALE)
    window = ()  # n_{t-1}, n_{t-2} and so on, as far as the document goes, divided by the scale
    for _ in tl.static_range(K - 1):
        window += (tl.zeros([BD], tl.float32),)
    first = tl.program_id(0) * span
    before = tl.minimum(tl.load(PLACES + first), K - 1)  # These tokens only fill the window.
    for t in tl.range(first - before, tl.minimum(first + span, total), num_stages=STAGES):
        at = tl.cast(t, tl.int64) * D + c
        x = tl.load(X + at, c < D, other=0.0).to(tl.float32)
        inverse_rms = _inverse_rms(x, eps, D)
        n = x * (inverse_rms * to_y)
        y = taps[0] * n
        for i in tl.static_range(1, K):
            y += taps[i] * window[i - 1]
        if EARLIER is not None:
            place = tl.load(PLACES + t)
            if place < K - 1:
                after = (tl.load(DOCUMENTS + t).to(tl.int64) + 1) * (K - 1) + place
                for i in tl.static_range(1, K):
                    old = tl.load(EARLIER + (after - i) * D + c, (c < D) & (place < i), other=0.0).to(tl.float32)
                    y += taps[i] * old * (_inverse_rms(old, eps, D) * to_y)
        window = _shifted(n, window, tl.load(PLACES + t + 1, t + 1 < total, other=0) > 0)
        tl.store(INVERSE_RMS + t, inverse_rms, t >= first)
        tl.store(Y + at, y.to(Y.dtype.element_ty), (c < D) & (t >= first))
        if N is not None:
            tl.store(N + at, n.to(N.dtype.element_ty), (c < D) & (t >= first))


@relaunched
@triton.jit(do_not_specialize=SIZES)
def norm_conv_backward_kernel(
    DY, X, SCALE, INVERSE_RMS, TAPS, PLACES, D_RESIDUAL, DX, ROUNDED, DX_SCALE, D_TAPS, total, span,
    D: tl.constexpr, K: tl.constexpr, BD: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Backpropagates `dn_t = sum_i taps_i dy_{t+i}` through the norm. D_TAPS gets a part of `sum_t dy_{t+i} n_t`.

    X holds x or, unless SCALE is None, `n / scale`. D_RESIDUAL is added to the gradient of x, unless it is None.
    Unless ROUNDED is None, it gets that gradient too, divided by DX_SCALE.
    """
    c = tl.arange(0, BD)
    taps = _load_taps(TAPS, c, D, K)
    first = tl.program_id(0) * span
    end = tl.minimum(first + span, total)
    window = ()  # dy_{t+1}, dy_{t+2} and so on, as far as the document goes
    d_taps = (tl.zeros([BD], tl.float32),)
    for i in tl.static_range(K - 1):
        reaches = tl.load(PLACES + end + i, end + i < total, other=0) > i
        window += (tl.load(DY + (end + i).to(tl.int64) * D + c, (c < D) & reaches, other=0.0).to(tl.float32),)
        d_taps += (tl.zeros([BD], tl.float32),)
    to_n = 1.0 if SCALE is None else tl.load(SCALE)
    to_rounded = 1.0 if ROUNDED is None else 1 / tl.load(DX_SCALE)
    for step in tl.range(end - first, num_stages=STAGES):
        t = end - 1 - step
        at = t.to(tl.int64) * D + c
        dy = tl.load(DY + at, c < D, other=0.0).to(tl.float32)
        inverse_rms = tl.load(INVERSE_RMS + t)
        n = tl.load(X + at, c < D, other=0.0).to(tl.float32) * (inverse_rms if SCALE is None else to_n)
        dn = taps[0] * dy
        sums = (d_taps[0] + dy * n,)
        for i in tl.static_range(1, K):
            dn += taps[i] * window[i - 1]
            sums += (d_taps[i] + window[i - 1] * n,)
        d_taps = sums
        window = _shifted(dy, window, tl.load(PLACES + t) > 0)
        dx = (dn - n * (tl.sum(n * dn) * (1 / D))) * inverse_rms
        if D_RESIDUAL is not None:
            dx += tl.load(D_RESIDUAL + at, c < D, other=0.0).to(tl.float32)
        tl.store(DX + at, dx.to(DX.dtype.element_ty), c < D)
        if ROUNDED is not None:
            tl.store(ROUNDED + at, (dx * to_rounded).to(ROUNDED.dtype.element_ty), c < D)
    for i in tl.static_range(K):
        tl.store(D_TAPS + (tl.program_id(0).to(tl.int64) * K + i) * D + c, d_taps[i], c < D)


def forward(
    x: Tensor, conv: Conv, eps: float, y: Tensor, *, n: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    """Fills y, and returns each row's `1 / rms(x)`. Given a `scale`, it also fills n, and divides both by that."""
    inverse_rms = x.new_empty(len(x), dtype=torch.float32)
    earlier = None if conv.earlier is None else conv.earlier.contiguous()
    span = _span(len(x), shortest=1)
    with on_device_of(x):
        norm_conv_kernel[(tile_count(len(x), span),)](
            X=x.contiguous(), TAPS=conv.taps.contiguous(), EARLIER=earlier, DOCUMENTS=conv.documents,
            PLACES=conv.places, SCALE=scale, Y=y, N=n, INVERSE_RMS=inverse_rms, total=len(x), eps=eps,
            span=span, **_tile(conv),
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
    rounded: Tensor | None = None,
    dx_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Does the work of `reference.norm_conv_backward`, from x or, given a `scale`, from the n that `forward` wrote.

    It adds `d_residual` to the gradient of x, and fills `rounded` with that gradient divided by `dx_scale`.
    """
    span = _span(len(x), shortest=8)  # Each program writes its own sums for the taps.
    programs = tile_count(len(x), span)
    dx = dy.new_empty(dy.shape)
    d_taps = conv.taps.new_empty(programs, *conv.taps.shape)  # These are summed afterwards, for determinism.
    with on_device_of(x):
        norm_conv_backward_kernel[(programs,)](
            DY=dy.contiguous(), X=x.contiguous(), SCALE=scale, INVERSE_RMS=inverse_rms, TAPS=conv.taps.contiguous(),
            PLACES=conv.places, D_RESIDUAL=None if d_residual is None else d_residual.contiguous(), DX=dx,
            ROUNDED=rounded, DX_SCALE=dx_scale, D_TAPS=d_taps, total=len(x), span=span, **_tile(conv),
        )  # fmt: skip
    return dx, d_taps.sum(0)


def _span(total: int, shortest: int) -> int:
    return max(shortest, min(total // PROGRAMS, LONGEST_SPAN))


def _tile(conv: Conv) -> dict[str, int]:
    K, D = conv.taps.shape
    width = next_power_of_2(D)
    warps = min(max(1, width // CHANNELS_PER_WARP), MAX_WARPS)
    return {"D": D, "K": K, "BD": width, "STAGES": STAGES, "num_warps": warps}
