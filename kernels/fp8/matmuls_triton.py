# mypy: allow-untyped-defs
"""The FP8 matmuls `A B^T` with fused epilogues, as persistent kernels. `reference.py` defines them.

A is [total, K]. Every other matrix comes as a descriptor of equal *parts*: B as [2, WIDTH, K], and a result as
[parts, total, WIDTH]. A tile is the same BN columns of both halves of the result, as the GLU needs them.
Descriptors read zeros outside a part, and write nothing there.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched
from ..tiles_triton import sigmoid
from .tiles_triton import GRADIENT_MAX, STEPS, ZERO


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
    both = tl.zeros([BM, 2 * BN], tl.float32)  # one wide matmul is a fifth faster than two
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
def _load_lengths(LENGTHS, first, n, WIDTH: tl.constexpr, BN: tl.constexpr):
    columns = n + tl.arange(0, BN)
    return tl.load(LENGTHS + first + columns, columns < WIDTH, other=0.0)[None, :]


@relaunched
@triton.jit(do_not_specialize=["total"])
def add_matmul_kernel(
    A, B, A_SCALE, B_SCALE, RESIDUAL, OUT, total,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """Computes `OUT = RESIDUAL + A B^T`."""
    scale = tl.load(A_SCALE) * tl.load(B_SCALE)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, K, WIDTH, BM, BN, BK)
        _store(OUT, 0, m, n, _load(RESIDUAL, 0, m, n) + first * scale)
        _store(OUT, 1, m, n, _load(RESIDUAL, 1, m, n) + second * scale)


@triton.jit
def _store_silu(OUT, SLOPE, half, m, n, z):
    opening = sigmoid(z)
    y = z * opening
    _store(OUT, half, m, n, y)
    _store(SLOPE, half, m, n, (opening + y * (1 - opening)) * STEPS + (ZERO + 0.5))


@relaunched
@triton.jit(do_not_specialize=["total"])
def silu_matmul_kernel(
    A, B, A_SCALE, B_SCALE, OUT, SLOPE, total,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """Computes `OUT = silu(A B^T)`, and its SLOPE in one byte."""
    scale = tl.load(A_SCALE) * tl.load(B_SCALE)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, K, WIDTH, BM, BN, BK)
        _store_silu(OUT, SLOPE, 0, m, n, first * scale)
        _store_silu(OUT, SLOPE, 1, m, n, second * scale)


@relaunched
@triton.jit(do_not_specialize=["total"])
def glu_matmul_kernel(
    A, B, A_SCALE, B_SCALE, LENGTHS, FACTORS, FACTOR_SCALE, HIDDEN, HIDDEN_SCALE, total,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """Computes `FACTORS = [a, b] = A B^T`, and `HIDDEN = a b`, times `sigmoid(lengths a)` unless LENGTHS is None."""
    factor_scale = tl.load(FACTOR_SCALE)
    to_factor = tl.load(A_SCALE) * tl.load(B_SCALE) / factor_scale
    to_hidden = factor_scale * factor_scale / tl.load(HIDDEN_SCALE)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, a, b = _both_halves(A, B, tile, K, WIDTH, BM, BN, BK)
        a *= to_factor
        b *= to_factor
        _store(FACTORS, 0, m, n, a)
        _store(FACTORS, 1, m, n, b)
        if LENGTHS is not None:
            a *= sigmoid(a * (_load_lengths(LENGTHS, 0, n, WIDTH, BN) * factor_scale))
        _store(HIDDEN, 0, m, n, a * b * to_hidden)


@triton.jit
def _store_gradient(ROWS, COLUMNS, part, m, n, x):
    """Writes x in both layouts, and returns how many values of each row did not fit."""
    rounded = x.to(ROWS.dtype)
    _store(ROWS, part, m, n, rounded)
    _store(COLUMNS, part, n, m, rounded.T)
    return tl.sum((tl.abs(x) > GRADIENT_MAX).to(tl.int32), 1)


@triton.jit
def _glu_backward_half(
    FACTORS, LENGTHS, ROWS, COLUMNS, half, m, n, dh, factor_scale, WIDTH: tl.constexpr, BN: tl.constexpr
):
    """Stores the gradients for one half of the hidden channels. The parts are a's two halves, and then b's."""
    a = _load(FACTORS, half, m, n)
    if LENGTHS is None:
        saturated = _store_gradient(ROWS, COLUMNS, 2 + half, m, n, dh * a)
    else:
        z = a * (_load_lengths(LENGTHS, half * WIDTH, n, WIDTH, BN) * factor_scale)
        opening = sigmoid(z)
        dh *= opening
        saturated = _store_gradient(ROWS, COLUMNS, 2 + half, m, n, dh * a)
        dh *= 1 + z * (1 - opening)
    return saturated + _store_gradient(ROWS, COLUMNS, half, m, n, dh * _load(FACTORS, 2 + half, m, n))


@relaunched
@triton.jit(do_not_specialize=["total"])
def glu_backward_matmul_kernel(
    A, B, A_SCALE, B_SCALE, LENGTHS, FACTORS, FACTOR_SCALE, ROWS, COLUMNS, OUT_SCALE, SATURATED, total,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """Computes the gradient of the FACTORS, by ROWS and by COLUMNS, from that of the hidden values, `dh = A B^T`."""
    factor_scale = tl.load(FACTOR_SCALE)
    scale = tl.load(A_SCALE) / tl.load(OUT_SCALE) * tl.load(B_SCALE) * factor_scale
    saturated = tl.zeros([BM], tl.int32)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, K, WIDTH, BM, BN, BK)
        saturated += _glu_backward_half(
            FACTORS, LENGTHS, ROWS, COLUMNS, 0, m, n, first * scale, factor_scale, WIDTH, BN
        )
        saturated += _glu_backward_half(
            FACTORS, LENGTHS, ROWS, COLUMNS, 1, m, n, second * scale, factor_scale, WIDTH, BN
        )
    count = tl.sum(saturated)
    tl.atomic_add(SATURATED, count.to(tl.int64), count > 0, sem="relaxed")
