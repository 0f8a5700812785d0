# mypy: allow-untyped-defs
"""The Triton kernels that round a matrix tile by tile, and write both its layouts. `reference.py` defines them.

ROWS is [total, width], with the stride `rows_stride`. COLUMNS is [width, padded], and its padding gets zeros.
A program takes the BM rows from m and the BK columns from k.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched
from ..tiles_triton import IS_INTERPRETED
from .matrix import E5M2_MAX, SLOPE_STEPS, SLOPE_ZERO

GRADIENT_MAX = tl.constexpr(E5M2_MAX)
STEPS = tl.constexpr(SLOPE_STEPS)
ZERO = tl.constexpr(SLOPE_ZERO)
GROUP = tl.constexpr(16)  # tiles in a column that run at the same time, so that both layouts are written in long runs

# Four values to one word. Given Triton's own conversion, ptxas 12.8 can store a stale register in the second layout.
ROUND = """{{
    .reg .b16 low, high; .reg .b32 a, b;
    cvt.rn.satfinite.{0}x2.f32 low, $2, $1; cvt.rn.satfinite.{0}x2.f32 high, $4, $3;
    cvt.u32.u16 a, low; cvt.u32.u16 b, high; prmt.b32 $0, a, b, 0x5410;
}}"""
ROUND_E4M3 = tl.constexpr(ROUND.format("e4m3"))
ROUND_E5M2 = tl.constexpr(ROUND.format("e5m2"))


@triton.jit
def _corner(total, width, BM: tl.constexpr, BK: tl.constexpr):
    """Returns this program's first row and first column."""
    in_group = GROUP * tl.cdiv(width, BK)
    first = tl.program_id(0) // in_group * GROUP
    height = tl.minimum(tl.cdiv(total, BM) - first, GROUP)
    place = tl.program_id(0) % in_group
    return (first + place % height) * BM, place // height * BK


@triton.jit
def _load(X, stride, m, k, total, width, BM: tl.constexpr, BK: tl.constexpr):
    r, c = tl.arange(0, BM)[:, None], tl.arange(0, BK)[None, :]
    return tl.load(X + (m.to(tl.int64) * stride + k) + (r * stride + c), (r < total - m) & (c < width - k), other=0)


@triton.jit
def _store(X, stride, m, k, total, width, x):
    r, c = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    tl.store(X + (m.to(tl.int64) * stride + k) + (r * stride + c), x, (r < total - m) & (c < width - k))


@triton.jit
def _load_vector(X, first, size, B: tl.constexpr, other):
    return tl.load(X + first + tl.arange(0, B), tl.arange(0, B) < size - first, other=other)


@triton.jit
def _widen(x):
    """Converts x to fp32. With its own conversion, Triton 3.6 would do all later work once in each layout."""
    if x.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise("cvt.f32.bf16 $0, $1;", "=r,h", [x], tl.float32, is_pure=True, pack=1)
    else:
        return x.to(tl.float32)


@triton.jit
def _round_and_store(ROWS, COLUMNS, x, m, k, total, padded, width, rows_stride):
    FORMAT: tl.constexpr = ROWS.dtype.element_ty
    if IS_INTERPRETED:
        rounded = x.to(FORMAT)
    else:
        CODE: tl.constexpr = ROUND_E5M2 if tl.float8e5 == FORMAT else ROUND_E4M3
        rounded = tl.inline_asm_elementwise(CODE, "=r,r,r,r,r", [x], tl.uint8, False, 4).to(FORMAT, bitcast=True)
    _store(ROWS, rows_stride, m, k, total, width, rounded)
    _store(COLUMNS, padded, k, m, width, padded, rounded.T)


@relaunched
@triton.jit(do_not_specialize=["total"])
def cast_kernel(
    X, SLOPE, ROW_FACTORS, COLUMN_FACTORS, SCALE, ROWS, COLUMNS, SATURATED,
    total, padded, width, x_stride, rows_stride, BM: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Rounds `X * slope * factors / scale`. SLOPE, the factors and the count of SATURATED values may each be None."""
    m, k = _corner(total, width, BM, BK)
    x = _load(X, x_stride, m, k, total, width, BM, BK).to(tl.float32) * (1 / tl.load(SCALE))
    if SLOPE is not None:
        x *= (_load(SLOPE, width, m, k, total, width, BM, BK).to(tl.float32) - ZERO) * (1 / STEPS)
    if ROW_FACTORS is not None:
        x *= _load_vector(ROW_FACTORS, m, total, BM, 0.0)[:, None]
    if COLUMN_FACTORS is not None:
        x *= _load_vector(COLUMN_FACTORS, k, width, BK, 0.0)[None, :]
    _round_and_store(ROWS, COLUMNS, x, m, k, total, padded, width, rows_stride)
    if SATURATED is not None:
        count = tl.sum((tl.abs(x) > GRADIENT_MAX).to(tl.int32))
        tl.atomic_add(SATURATED, count.to(tl.int64), count > 0, sem="relaxed")


@relaunched
@triton.jit(do_not_specialize=["total"])
def transpose_kernel(ROWS, COLUMNS, total, padded, width, BM: tl.constexpr, BK: tl.constexpr):
    """Copies bytes from one layout to the other."""
    m, k = _corner(total, width, BM, BK)
    _store(COLUMNS, padded, k, m, width, padded, _load(ROWS, width, m, k, total, width, BM, BK).T)


@relaunched
@triton.jit(do_not_specialize=["total"])
def rescale_kernel(X, ROW_FACTORS, COLUMN_FACTORS, total, width, BM: tl.constexpr, BK: tl.constexpr):
    """Computes `X *= factors` for a matrix that is not in FP8. Either kind of factor may be None."""
    m, k = _corner(total, width, BM, BK)
    x = _load(X, width, m, k, total, width, BM, BK).to(tl.float32)
    if ROW_FACTORS is not None:
        x *= _load_vector(ROW_FACTORS, m, total, BM, 0.0)[:, None]
    if COLUMN_FACTORS is not None:
        x *= _load_vector(COLUMN_FACTORS, k, width, BK, 0.0)[None, :]
    _store(X, width, m, k, total, width, x.to(X.dtype.element_ty))


@relaunched
@triton.jit(do_not_specialize=["total"])
def softmax_gradient_kernel(
    LOGITS, TARGETS, LOG_TOTALS, SCALE, ROWS, COLUMNS, total, padded, width, vocabulary,
    IGNORE: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, Z_LOSS: tl.constexpr,
):  # fmt: skip
    """Rounds `((1 + 2 Z_LOSS log_total) exp(logits - log_total) - one_hot(target)) / scale`."""
    m, k = _corner(total, width, BM, BK)
    target = _load_vector(TARGETS, m, total, BM, IGNORE).to(tl.int32)[:, None]
    log_total = _load_vector(LOG_TOTALS, m, total, BM, 0.0)[:, None]
    token = k + tl.arange(0, BK)[None, :]
    p = tl.exp(_widen(_load(LOGITS, width, m, k, total, width, BM, BK)) - log_total)
    if Z_LOSS != 0:
        p *= 1 + 2 * Z_LOSS * log_total
    gradient = tl.where(token == target, p - 1, p) * (1 / tl.load(SCALE))
    counted = (target != IGNORE) & (token < vocabulary)
    _round_and_store(ROWS, COLUMNS, tl.where(counted, gradient, 0.0), m, k, total, padded, width, width)
