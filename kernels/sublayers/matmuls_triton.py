# mypy: allow-untyped-defs
"""The matmuls `A B^T` with fused epilogues, as persistent kernels. `reference.py` defines them.

A is [total, K]. Every other matrix comes as a descriptor of equal *parts*: B as [2, WIDTH, K], and a result as
[parts, total, WIDTH]. A tile is the same BN columns of both halves of the result, as the GLU needs them.
Descriptors read zeros outside a part, and write nothing there. Outside FP8, every scale is None.
"""

import triton
import triton.language as tl

from ..lightning.sweep_triton import slope_to_store
from ..relaunch import relaunched
from ..tiles_triton import IS_INTERPRETED, sigmoid
from .tiles_triton import GRADIENT_MAX, add_count, load_scale


@triton.jit
def _tile_count(total, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    return tl.cdiv(total, BM) * tl.cdiv(WIDTH, BN)


@triton.jit
def _both_halves(
    A, B, tile, K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """Returns a tile's first row and column, and its sums in the two halves."""
    m = tile // tl.cdiv(WIDTH, BN) * BM
    n = tile % tl.cdiv(WIDTH, BN) * BN
    both = tl.zeros([BM, 2 * BN], tl.float32)  # One wide matmul is a fifth faster than two.
    for k in range(0, K, BK):
        both = tl.dot(A.load([m, k]), B.load([0, n, k]).reshape(2 * BN, BK).T, both)
    first, second = tl.split(both.reshape(BM, 2, BN).permute(0, 2, 1))
    return m, n, first, second


@triton.jit
def _load(X, part, m, n):
    return X.load([part, m, n]).reshape(X.block_shape[1], X.block_shape[2]).to(tl.float32)


@triton.jit
def _store(X, part, m, n, x):
    X.store([part, m, n], x.to(X.dtype).reshape(1, x.shape[0], x.shape[1]))


@triton.jit
def _prefetch(X, tile, total, PARTS: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """Starts fetching into the L2 cache what a later tile's epilogue will load from the matrix at the pointer X."""
    if X is not None and not IS_INTERPRETED:
        LINE: tl.constexpr = min(BN, 128 * 8 // X.dtype.element_ty.primitive_bitwidth)
        lines = tl.arange(0, PARTS * BN // LINE)[None, :]
        n = tl.minimum(tile % tl.cdiv(WIDTH, BN) * BN + lines % (BN // LINE) * LINE, WIDTH - 1)
        m = tl.minimum(tile // tl.cdiv(WIDTH, BN) * BM + tl.arange(0, BM)[:, None], total - 1)
        at = X + m.to(tl.int64) * (PARTS * WIDTH) + (lines // (BN // LINE) * WIDTH + n)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], tl.int32, is_pure=False, pack=1)


@triton.jit
def _stagger(DELAY: tl.constexpr):
    if DELAY > 0:
        tl.inline_asm_elementwise(
            """{ .reg .pred p; .reg .u32 t0, t; mov.u32 t0, %clock;
        WAIT: mov.u32 t, %clock; sub.u32 t, t, t0; setp.lt.u32 p, t, $1; @p bra WAIT; }""",
            "=r,r",
            [tl.program_id(0) * DELAY // tl.num_programs(0)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def _before_silu(a, LENGTHS, first, factor_scale, LAST: tl.constexpr):
    """Returns SiLU's argument for the factors a, whose columns have the lengths from `first` on."""
    if LENGTHS is None:
        return a
    else:
        return a * (tl.load(LENGTHS + tl.minimum(first + tl.arange(0, a.shape[1]), LAST)) * factor_scale)[None, :]


@relaunched
@triton.jit(do_not_specialize=["total"])
def add_matmul_kernel(
    A, B, A_SCALE, B_SCALE, RESIDUAL, RESIDUAL_AT, OUT, total,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr, DELAY: tl.constexpr,
):  # fmt: skip
    """Computes `OUT = RESIDUAL + A B^T`."""
    scale = load_scale(A_SCALE) * load_scale(B_SCALE)
    _stagger(DELAY)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, K, WIDTH, BM, BN, BK)
        _store(OUT, 0, m, n, _load(RESIDUAL, 0, m, n) + first * scale)
        _store(OUT, 1, m, n, _load(RESIDUAL, 1, m, n) + second * scale)
        _prefetch(RESIDUAL_AT, tile + PROGRAMS, total, 2, WIDTH, BM, BN)


@triton.jit
def _store_silu(OUT, SLOPE, half, m, n, z):
    opening = sigmoid(z)
    y = z * opening
    _store(OUT, half, m, n, y)
    if SLOPE is not None:
        _store(SLOPE, half, m, n, slope_to_store(opening + y * (1 - opening)))


@relaunched
@triton.jit(do_not_specialize=["total"])
def silu_matmul_kernel(
    A, B, A_SCALE, B_SCALE, OUT, SLOPE, total,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr, DELAY: tl.constexpr,
):  # fmt: skip
    """Computes `OUT = silu(A B^T)`. Unless SLOPE is None, it gets SiLU's derivative, in one byte for each value."""
    scale = load_scale(A_SCALE) * load_scale(B_SCALE)
    _stagger(DELAY)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, K, WIDTH, BM, BN, BK)
        _store_silu(OUT, SLOPE, 0, m, n, first * scale)
        _store_silu(OUT, SLOPE, 1, m, n, second * scale)


@relaunched
@triton.jit(do_not_specialize=["total"])
def glu_matmul_kernel(
    A, B, A_SCALE, B_SCALE, LENGTHS, FACTORS, HIDDEN, HIDDEN_SCALE, total, SILU: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr, DELAY: tl.constexpr,
):  # fmt: skip
    """Computes `FACTORS = [a, b] = A B^T` at the scale of A, and `HIDDEN = a b`, with SILU times `sigmoid(lengths a)`.

    Either result may be None.
    """
    factor_scale = load_scale(A_SCALE)
    to_factor = load_scale(B_SCALE)
    to_hidden = factor_scale * factor_scale / load_scale(HIDDEN_SCALE)
    _stagger(DELAY)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, a, b = _both_halves(A, B, tile, K, WIDTH, BM, BN, BK)
        a *= to_factor
        b *= to_factor
        if FACTORS is not None:
            _store(FACTORS, 0, m, n, a)
            _store(FACTORS, 1, m, n, b)
        if HIDDEN is not None:
            if SILU:
                a *= sigmoid(_before_silu(a, LENGTHS, n, factor_scale, WIDTH - 1))
            _store(HIDDEN, 0, m, n, a * b * to_hidden)


@triton.jit
def _store_gradient(ROWS, COLUMNS, part, m, n, x):
    """Writes x by rows, and in FP8 also by columns. Returns how many values of each row did not fit E5M2."""
    rounded = x.to(ROWS.dtype)
    _store(ROWS, part, m, n, rounded)
    if COLUMNS is not None:
        _store(COLUMNS, part, n, m, rounded.T)
    return tl.sum((tl.abs(x) > GRADIENT_MAX).to(tl.int32), 1)


@triton.jit
def _glu_backward_half(
    FACTORS, LENGTHS, HIDDEN, ROWS, COLUMNS, half, m, n, dh, factor_scale, to_hidden,
    SILU: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Stores the results for one half of the hidden channels. The factors' parts are a's two halves, and then b's."""
    a = _load(FACTORS, half, m, n)
    if SILU:
        z = _before_silu(a, LENGTHS, half * WIDTH + n, factor_scale, 2 * WIDTH - 1)
        opening = sigmoid(z)
        a *= opening
    saturated = _store_gradient(ROWS, COLUMNS, 2 + half, m, n, dh * a)
    if SILU:
        dh *= opening * (1 + z * (1 - opening))
    b = _load(FACTORS, 2 + half, m, n)
    if COLUMNS is None:
        _store(HIDDEN, half, m, n, a * b)
    else:  # The descriptor has the gradients' dtype, so that all results share one buffer in shared memory.
        _store(HIDDEN, half, n, m, (a * b * to_hidden).to(tl.float8e4nv).to(HIDDEN.dtype, bitcast=True).T)
    return saturated + _store_gradient(ROWS, COLUMNS, half, m, n, dh * b)


@relaunched
@triton.jit(do_not_specialize=["total"])
def glu_backward_matmul_kernel(
    A, B, A_SCALE, B_SCALE, LENGTHS, FACTORS, FACTORS_AT, FACTOR_SCALE, HIDDEN, HIDDEN_SCALE, ROWS, COLUMNS, OUT_SCALE, SATURATED,
    total, SILU: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr, DELAY: tl.constexpr,
):  # fmt: skip
    """Computes the gradient of the FACTORS, by ROWS and by COLUMNS, from that of the hidden values, `dh = A B^T`.

    It also computes the HIDDEN values again, in FP8 by columns, for the gradient of the down-projection.
    """
    factor_scale = load_scale(FACTOR_SCALE)
    scale = load_scale(A_SCALE) / load_scale(OUT_SCALE) * load_scale(B_SCALE) * factor_scale
    to_hidden = factor_scale * factor_scale / load_scale(HIDDEN_SCALE)
    saturated = tl.zeros([BM], tl.int32)
    _stagger(DELAY)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, K, WIDTH, BM, BN, BK)
        saturated += _glu_backward_half(
            FACTORS, LENGTHS, HIDDEN, ROWS, COLUMNS, 0, m, n, first * scale, factor_scale, to_hidden, SILU, WIDTH
        )
        saturated += _glu_backward_half(
            FACTORS, LENGTHS, HIDDEN, ROWS, COLUMNS, 1, m, n, second * scale, factor_scale, to_hidden, SILU, WIDTH
        )
        _prefetch(FACTORS_AT, tile + PROGRAMS, total, 4, WIDTH, BM, BN)
    if SATURATED is not None:
        add_count(SATURATED, saturated)
