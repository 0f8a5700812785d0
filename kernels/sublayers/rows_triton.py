# mypy: allow-untyped-defs
"""The Triton kernels that need whole rows: the norms, and the softmax's total. `reference.py` defines them.

A program of a norm holds BM rows of D values, in a tile that is BD wide. `tiles_triton.py` describes the layouts.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched
from ..tiles_triton import sigmoid
from .tiles_triton import load_scale


@triton.jit
def _rows(total, D: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr):
    """Returns this program's rows `[BM, 1]` and columns `[1, BD]`, and which of them exist."""
    m = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    c = tl.arange(0, BD)[None, :]
    return m, c, (m < total) & (c < D)


@triton.jit
def _through_norm(dn, n, inverse_rms, D: tl.constexpr):
    return (dn - n * (tl.sum(n * dn, 1, keep_dims=True) * (1 / D))) * inverse_rms


@relaunched
@triton.jit(do_not_specialize=["total"])
def normalise_kernel(
    X, GATE, SCALE, OUT, INVERSE_RMS, total, gate_stride, eps, D: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr
):
    """Rounds `x / rms(x) / scale`, times `sigmoid(gate)` unless GATE is None. Without INVERSE_RMS, rms(x) is 1."""
    m, c, inside = _rows(total, D, BM, BD)
    x = tl.load(X + m * D + c, inside, other=0.0).to(tl.float32)
    y = x
    if GATE is not None:
        y *= sigmoid(tl.load(GATE + m * gate_stride + c, inside, other=0.0).to(tl.float32))
    inverse_rms = 1.0
    if INVERSE_RMS is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1 / D) + eps)
        tl.store(INVERSE_RMS + m, inverse_rms, m < total)
    tl.store(OUT + m * D + c, (y * (inverse_rms / load_scale(SCALE))).to(OUT.dtype.element_ty), inside)


@relaunched
@triton.jit(do_not_specialize=["total"])
def norm_backward_kernel(
    DN, N, SCALE, INVERSE_RMS, D_RESIDUAL, DX, ROUNDED, DX_SCALE, total,
    D: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """Computes `dx = d_residual + (dn - n mean(n dn)) / rms(x)`, and `dx / dx_scale` unless ROUNDED is None."""
    m, c, inside = _rows(total, D, BM, BD)
    at = m * D + c
    dn = tl.load(DN + at, inside, other=0.0).to(tl.float32)
    n = tl.load(N + at, inside, other=0.0)
    d_residual = tl.load(D_RESIDUAL + at, inside, other=0.0).to(tl.float32)
    inverse_rms = tl.load(INVERSE_RMS + m, m < total, other=0.0)
    dx = d_residual + _through_norm(dn, n.to(tl.float32) * load_scale(SCALE), inverse_rms, D)
    tl.store(DX + at, dx.to(DX.dtype.element_ty), inside)
    if ROUNDED is not None:
        tl.store(ROUNDED + at, (dx * (1 / tl.load(DX_SCALE))).to(ROUNDED.dtype.element_ty), inside)


@relaunched
@triton.jit(do_not_specialize=["total"])
def gated_norm_backward_kernel(
    DY, X, GATE, INVERSE_RMS, DX, D_GATE, Y, SCALE, total, gate_stride,
    D: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """Computes the gradients of x and the gate for `y = x / rms(x) * sigmoid(gate)`, and rounds `y / scale` again."""
    m, c, inside = _rows(total, D, BM, BD)
    at = m * D + c
    inverse_rms = 1.0 if INVERSE_RMS is None else tl.load(INVERSE_RMS + m, m < total, other=0.0)
    n = tl.load(X + at, inside, other=0.0).to(tl.float32) * inverse_rms
    opening = sigmoid(tl.load(GATE + m * gate_stride + c, inside, other=0.0).to(tl.float32))
    dn = tl.load(DY + at, inside, other=0.0).to(tl.float32) * opening
    tl.store(Y + at, (n * opening * (1 / load_scale(SCALE))).to(Y.dtype.element_ty), inside)
    tl.store(D_GATE + at, (dn * n * (1 - opening)).to(D_GATE.dtype.element_ty), inside)
    dx = dn if INVERSE_RMS is None else _through_norm(dn, n, inverse_rms, D)
    tl.store(DX + at, dx.to(DX.dtype.element_ty), inside)


@relaunched
@triton.jit
def log_total_kernel(
    LOG_SUMS, LOGITS, TARGETS, LOG_TOTALS, LOSSES, stride,
    TILES: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr, IGNORE: tl.constexpr,
):  # fmt: skip
    """Computes `log_total = logsumexp(x)` from that of each tile, and `loss = log_total - x[target]`, for one row."""
    row = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    log_sums = tl.load(LOG_SUMS + row * TILES + at, at < TILES, -float("inf"))
    peak = tl.max(log_sums)
    log_total = peak + tl.log(tl.sum(tl.exp(log_sums - peak)))
    target = tl.load(TARGETS + row)
    chosen = tl.load(LOGITS + row * stride + target, (target >= 0) & (target < VOCAB), other=float("nan")).to(
        tl.float32
    )
    tl.store(LOG_TOTALS + row, log_total)
    tl.store(LOSSES + row, tl.where(target == IGNORE, 0.0, log_total - chosen))
