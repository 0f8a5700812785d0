# mypy: allow-untyped-defs
"""The Triton kernels that round a matrix tile by tile, and write its layouts. `reference.py` defines them.

ROWS is [total, width], with the stride `rows_stride`. COLUMNS is [width, padded], and its padding gets zeros. Outside
FP8, COLUMNS and every SCALE are None. A program takes the BM rows from m and the BK columns from k.
"""

import triton
import triton.language as tl

from ..lightning.sweep_triton import stored_slope
from ..relaunch import relaunched
from ..tiles_triton import IS_INTERPRETED
from .matrix import E4M3_MAX, E5M2_MAX

ACTIVATION_MAX = tl.constexpr(E4M3_MAX)
GRADIENT_MAX = tl.constexpr(E5M2_MAX)
GRADIENT_MAX_BITS = tl.constexpr(0x7B)  # that value in E5M2, without its sign
NORMAL = tl.constexpr("")  # the default policy of eviction from the cache
GROUP = tl.constexpr(16)  # This many tiles of a column run together, so that both layouts are written in long runs.

# This rounds four values into one word. With Triton's own conversion, ptxas 12.8 can store a stale register in the
# second layout.
ROUND = """{{
    .reg .b16 low, high; .reg .b32 a, b;
    cvt.rn.satfinite.{0}x2.f32 low, $2, $1; cvt.rn.satfinite.{0}x2.f32 high, $4, $3;
    cvt.u32.u16 a, low; cvt.u32.u16 b, high; prmt.b32 $0, a, b, 0x5410;
}}"""
ROUND_E4M3 = tl.constexpr(ROUND.format("e4m3"))
ROUND_E5M2 = tl.constexpr(ROUND.format("e5m2"))


@triton.jit
def corner(total, width, BM: tl.constexpr, BK: tl.constexpr):
    """Returns this program's first row and first column."""
    in_group = GROUP * tl.cdiv(width, BK)
    first = tl.program_id(0) // in_group * GROUP
    height = tl.minimum(tl.cdiv(total, BM) - first, GROUP)
    place = tl.program_id(0) % in_group
    return (first + place % height) * BM, place // height * BK


@triton.jit
def load_part(X, stride, m, k, total, width, BM: tl.constexpr, BK: tl.constexpr, EVICTION: tl.constexpr = NORMAL):
    """Loads the tile of a matrix `[total, width]` that starts at row m and column k, with zeros outside the matrix."""
    r, c = tl.arange(0, BM)[:, None], tl.arange(0, BK)[None, :]
    at = X + (m.to(tl.int64) * stride + k) + (r * stride + c)
    return tl.load(at, (r < total - m) & (c < width - k), other=0, eviction_policy=EVICTION)


@triton.jit
def store_part(X, stride, m, k, total, width, x, EVICTION: tl.constexpr = NORMAL):
    """Writes the tile x into a matrix `[total, width]` from row m and column k, as far as it lies inside."""
    r, c = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    at = X + (m.to(tl.int64) * stride + k) + (r.to(tl.int64) * stride + c)
    tl.store(at, x, (r < total - m) & (c < width - k), eviction_policy=EVICTION)


@triton.jit
def load_vector(X, first, size, B: tl.constexpr, other):
    return tl.load(X + first + tl.arange(0, B), tl.arange(0, B) < size - first, other=other)


@triton.jit
def _widen(x):
    """Converts x to fp32. With its own conversion, Triton 3.6 would do all later work once in each layout."""
    if x.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise("cvt.f32.bf16 $0, $1;", "=r,h", [x], tl.float32, is_pure=True, pack=1)
    else:
        return x.to(tl.float32)


@triton.jit
def load_scale(SCALE):
    if SCALE is None:
        return 1.0
    else:
        return tl.load(SCALE)


@triton.jit
def add_count(COUNT, counted):
    """Adds the sum of a tile of counts or booleans to a counter that all programs share."""
    count = tl.sum(counted.to(tl.int32))
    tl.atomic_add(COUNT, count.to(tl.int64), count > 0, sem="relaxed")


@triton.jit
def _round(x, FORMAT: tl.constexpr):
    if IS_INTERPRETED or FORMAT.primitive_bitwidth > 8:
        return x.to(FORMAT)
    else:
        CODE: tl.constexpr = ROUND_E5M2 if tl.float8e5 == FORMAT else ROUND_E4M3
        return tl.inline_asm_elementwise(CODE, "=r,r,r,r,r", [x], tl.uint8, False, 4).to(FORMAT, bitcast=True)


@triton.jit
def round_and_store(ROWS, COLUMNS, x, m, k, total, padded, width, rows_stride, columns_stride):
    """Writes the tile x, which starts at row m and column k, in those layouts that are not None."""
    rounded = _round(x, COLUMNS.dtype.element_ty if ROWS is None else ROWS.dtype.element_ty)
    if ROWS is not None:
        store_part(ROWS, rows_stride, m, k, total, width, rounded)
    if COLUMNS is not None:
        store_part(COLUMNS, columns_stride, k, m, width, padded, rounded.T)


@triton.jit
def measured_scale_kernel(X, SCALE_BITS, size, BLOCK: tl.constexpr):
    """Sets `scale = max(scale, max(|x|) / 448)` for BLOCK values of X, so that `x / scale` fits in E4M3.

    The maximum is taken over the floats' bits as integers, which keeps their order and lets a NaN win.
    """
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scales = tl.load(X + at, at < size, other=0.0).to(tl.float32) * (1 / ACTIVATION_MAX)
    tl.atomic_max(SCALE_BITS, tl.max(scales.to(tl.int32, bitcast=True) & 0x7FFFFFFF), sem="relaxed")


@relaunched
@triton.jit(do_not_specialize=["total"])
def cast_kernel(
    X, SLOPE, ROW_FACTORS, COLUMN_FACTORS, SCALE, ROWS, COLUMNS, SATURATED,
    total, padded, width, x_stride, rows_stride, BM: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Rounds `X * slope * factors / scale`. SLOPE, the factors and the count of SATURATED values may each be None."""
    m, k = corner(total, width, BM, BK)
    x = load_part(X, x_stride, m, k, total, width, BM, BK).to(tl.float32) * (1 / load_scale(SCALE))
    if SLOPE is not None:
        x *= stored_slope(load_part(SLOPE, width, m, k, total, width, BM, BK))
    if ROW_FACTORS is not None:
        x *= load_vector(ROW_FACTORS, m, total, BM, 0.0)[:, None]
    if COLUMN_FACTORS is not None:
        x *= load_vector(COLUMN_FACTORS, k, width, BK, 0.0)[None, :]
    round_and_store(ROWS, COLUMNS, x, m, k, total, padded, width, rows_stride, padded)
    if SATURATED is not None:
        add_count(SATURATED, tl.abs(x) > GRADIENT_MAX)


@relaunched
@triton.jit(do_not_specialize=["total"])
def transpose_kernel(ROWS, COLUMNS, SATURATED, total, padded, width, rows_stride, BM: tl.constexpr, BK: tl.constexpr):
    """Copies bytes from one layout to the other. Unless SATURATED is None, it counts those at E5M2's largest value."""
    m, k = corner(total, width, BM, BK)
    x = load_part(ROWS, rows_stride, m, k, total, width, BM, BK)
    store_part(COLUMNS, padded, k, m, width, padded, x.T)
    if SATURATED is not None:
        add_count(SATURATED, (x & 0x7F) == GRADIENT_MAX_BITS)


@relaunched
@triton.jit(do_not_specialize=["total"])
def rescale_kernel(X, ROW_FACTORS, COLUMN_FACTORS, total, width, BM: tl.constexpr, BK: tl.constexpr):
    """Computes `X *= factors` for a matrix that is not in FP8. Either kind of factor may be None."""
    m, k = corner(total, width, BM, BK)
    x = load_part(X, width, m, k, total, width, BM, BK).to(tl.float32)
    if ROW_FACTORS is not None:
        x *= load_vector(ROW_FACTORS, m, total, BM, 0.0)[:, None]
    if COLUMN_FACTORS is not None:
        x *= load_vector(COLUMN_FACTORS, k, width, BK, 0.0)[None, :]
    store_part(X, width, m, k, total, width, x.to(X.dtype.element_ty))


@relaunched
@triton.jit(do_not_specialize=["total"])
def softmax_gradient_kernel(
    LOGITS, TARGETS, LOG_TOTALS, SCALE, ROWS, COLUMNS, total, padded, width, columns_stride, vocabulary,
    IGNORE: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, Z_LOSS: tl.constexpr,
):  # fmt: skip
    """Rounds `((1 + 2 Z_LOSS log_total) exp(logits - log_total) - one_hot(target)) / scale`."""
    m, k = corner(total, width, BM, BK)
    target = load_vector(TARGETS, m, total, BM, IGNORE).to(tl.int32)[:, None]
    log_total = load_vector(LOG_TOTALS, m, total, BM, 0.0)[:, None]
    token = k + tl.arange(0, BK)[None, :]
    p = tl.exp(_widen(load_part(LOGITS, width, m, k, total, width, BM, BK)) - log_total)
    if Z_LOSS != 0:
        p *= 1 + 2 * Z_LOSS * log_total
    gradient = tl.where(token == target, p - 1, p) * (1 / tl.load(SCALE))
    counted = (target != IGNORE) & (token < vocabulary)
    round_and_store(ROWS, COLUMNS, tl.where(counted, gradient, 0.0), m, k, total, padded, width, width, columns_stride)
