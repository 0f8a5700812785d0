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
from ..tiles_triton import IS_INTERPRETED, LOG2E, sigmoid
from .softmax_triton import HEADROOM
from .tiles_triton import GRADIENT_MAX, add_count, load_scale


@triton.jit
def _tile_count(total, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    return tl.cdiv(total, BM) * tl.cdiv(WIDTH, BN)


@triton.jit
def _both_halves(
    A, B, tile, total, K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    """Returns a tile's first row and column, and its sums in the two halves.

    The tiles go column by column through GROUP rows of tiles, and then through the next GROUP.
    """
    first_row, place = tile // (GROUP * tl.cdiv(WIDTH, BN)) * GROUP, tile % (GROUP * tl.cdiv(WIDTH, BN))
    height = 1 if GROUP == 1 else tl.maximum(tl.minimum(tl.cdiv(total, BM) - first_row, GROUP), 1)
    m, n = (first_row + place % height) * BM, place // height * BN
    both = tl.zeros([BM, 2 * BN], tl.float32)  # One wide matmul is a fifth faster than two.
    for k in range(0, K, BK):
        both = tl.dot(A.load([m, k]), B.load([0, n, k]).reshape(2 * BN, BK).T, both)
    first, second = tl.split(both.reshape(BM, 2, BN).permute(0, 2, 1))
    return m, n, first, second


@triton.jit
def load_block(X, part, m, n):
    """Loads in fp32 the block of a descriptor's part that starts at row m and column n."""
    return X.load([part, m, n]).reshape(X.block_shape[1], X.block_shape[2]).to(tl.float32)


@triton.jit
def store_block(X, part, m, n, x):
    """Rounds x into the block of a descriptor's part that starts at row m and column n."""
    X.store([part, m, n], x.to(X.dtype).reshape(1, x.shape[0], x.shape[1]))


@triton.jit
def in_layout_of(x, other):
    """Returns x, spread over the threads as `other` is. Triton would otherwise repeat later work in a second layout."""
    if IS_INTERPRETED:
        return x
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [x, other], tl.float32, is_pure=False, pack=1)


@triton.jit
def _before_silu(a, LENGTHS, first, factor_scale, END: tl.constexpr):
    """Returns SiLU's argument for the factors a, whose columns have the lengths from `first` on."""
    if LENGTHS is None:
        return a
    else:
        at = tl.multiple_of(first, 16) + tl.arange(0, a.shape[1])
        return a * (tl.load(LENGTHS + at, at < END, other=0.0) * factor_scale)[None, :]


@relaunched
@triton.jit(do_not_specialize=["total"])
def add_matmul_kernel(
    A, B, A_SCALE, B_SCALE, RESIDUAL, OUT, total,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    """Computes `OUT = RESIDUAL + A B^T`."""
    scale = load_scale(A_SCALE) * load_scale(B_SCALE)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, total, K, WIDTH, BM, BN, BK, GROUP)
        store_block(OUT, 0, m, n, load_block(RESIDUAL, 0, m, n) + first * scale)
        store_block(OUT, 1, m, n, load_block(RESIDUAL, 1, m, n) + second * scale)


@triton.jit
def _rounded(z, FORMAT: tl.constexpr):
    if tl.bfloat16 == FORMAT and not IS_INTERPRETED:  # Triton's own rounding would compete with the exponentials.
        z = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [z], tl.bfloat16, is_pure=True, pack=2)
    return z.to(FORMAT)


@triton.jit
def _store_logits(OUT, half, m, n, z, VOCAB: tl.constexpr, WIDTH: tl.constexpr, BN: tl.constexpr):
    """Returns the logits as they were stored, and -inf outside the vocabulary."""
    z = _rounded(z, OUT.dtype)
    store_block(OUT, half, m, n, z)
    z = z.to(tl.float32)
    if VOCAB < 2 * WIDTH or WIDTH % BN != 0:
        z = tl.where(n + tl.arange(0, BN)[None, :] < min(WIDTH, VOCAB - half * WIDTH), z, -float("inf"))
    return z


@relaunched
@triton.jit(do_not_specialize=["total"])
def logits_matmul_kernel(
    A, B, A_SCALE, B_SCALE, OUT, LOG_SUMS, total, VOCAB: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    """Computes `OUT = A B^T`, and in LOG_SUMS `[total, tiles]` the logsumexp of each tile's ids below VOCAB."""
    scale = load_scale(A_SCALE) * load_scale(B_SCALE)
    TILES: tl.constexpr = (WIDTH + BN - 1) // BN
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, total, K, WIDTH, BM, BN, BK, GROUP)
        first = _store_logits(OUT, 0, m, n, first * scale, VOCAB, WIDTH, BN)
        second = _store_logits(OUT, 1, m, n, second * scale, VOCAB, WIDTH, BN)
        peak = tl.max(tl.maximum(first, second), 1)
        shift = peak[:, None] * LOG2E
        mass = tl.sum(tl.exp2(first * LOG2E - shift) + tl.exp2(second * LOG2E - shift), 1)
        rows = m + tl.arange(0, BM)
        tl.store(LOG_SUMS + rows * TILES + n // BN, peak + tl.log(mass), rows < total)


@triton.jit
def _store_exponentials(OUT, half, m, n, z, shift, VOCAB: tl.constexpr, WIDTH: tl.constexpr, BN: tl.constexpr):
    """Stores and returns `exp(z) / 2^shift`, and 0 outside the vocabulary."""
    e = tl.exp2(z * LOG2E - shift)
    if VOCAB < 2 * WIDTH or WIDTH % BN != 0:
        e = tl.where(n + tl.arange(0, BN)[None, :] < min(WIDTH, VOCAB - half * WIDTH), e, 0.0)
    store_block(OUT, half, m, n, _rounded(e, OUT.dtype))
    return e


@relaunched
@triton.jit(do_not_specialize=["total"])
def exp_matmul_kernel(
    A, B, A_SCALE, B_SCALE, TARGET_LOGITS, OUT, SUMS, total, VOCAB: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    """Computes `OUT = exp(A B^T - target_logit - HEADROOM)`, and each tile's sums in SUMS `[total, tiles]`."""
    TILES: tl.constexpr = (WIDTH + BN - 1) // BN
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, total, K, WIDTH, BM, BN, BK, GROUP)
        rows = m + tl.arange(0, BM)
        shift = (tl.load(TARGET_LOGITS + rows, rows < total, other=0.0)[:, None] + HEADROOM) * LOG2E
        first = _store_exponentials(OUT, 0, m, n, first, shift, VOCAB, WIDTH, BN)
        second = _store_exponentials(OUT, 1, m, n, second, shift, VOCAB, WIDTH, BN)
        tl.store(SUMS + rows * TILES + n // BN, tl.sum(first + second, 1), rows < total)


@triton.jit
def _store_silu(OUT, SLOPE, half, m, n, z):
    opening = sigmoid(z)
    y = z * opening
    store_block(OUT, half, m, n, y)
    if SLOPE is not None:
        store_block(SLOPE, half, m, n, slope_to_store(opening + y * (1 - opening)))


@relaunched
@triton.jit(do_not_specialize=["total"])
def silu_matmul_kernel(
    A, B, A_SCALE, B_SCALE, OUT, SLOPE, total,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    """Computes `OUT = silu(A B^T)`. Unless SLOPE is None, it gets SiLU's derivative, in one byte for each value."""
    scale = load_scale(A_SCALE) * load_scale(B_SCALE)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, total, K, WIDTH, BM, BN, BK, GROUP)
        _store_silu(OUT, SLOPE, 0, m, n, first * scale)
        _store_silu(OUT, SLOPE, 1, m, n, second * scale)


@relaunched
@triton.jit(do_not_specialize=["total"])
def glu_matmul_kernel(
    A, B, A_SCALE, B_SCALE, LENGTHS, FACTORS, HIDDEN, HIDDEN_SCALE, total, SILU: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    """Computes `FACTORS = [a, b] = A B^T` at the scale of A, and `HIDDEN = a b`, with SILU times `sigmoid(lengths a)`.

    Either result may be None.
    """
    factor_scale = load_scale(A_SCALE)
    to_factor = load_scale(B_SCALE)
    to_hidden = factor_scale * factor_scale / load_scale(HIDDEN_SCALE)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, a, b = _both_halves(A, B, tile, total, K, WIDTH, BM, BN, BK, GROUP)
        a *= to_factor
        b *= to_factor
        if FACTORS is not None:
            store_block(FACTORS, 0, m, n, a)
            store_block(FACTORS, 1, m, n, b)
        if HIDDEN is not None:
            if SILU:
                a *= sigmoid(_before_silu(a, LENGTHS, n, factor_scale, WIDTH))
            store_block(HIDDEN, 0, m, n, a * b * to_hidden)


@triton.jit
def overflows(x):
    """Returns 1.0 where x does not fit E5M2, and 0.0 elsewhere. Comparing through a predicate takes twice as long."""
    if IS_INTERPRETED:
        return (tl.abs(x) > GRADIENT_MAX).to(tl.float32)
    else:
        limit = tl.full(x.shape, GRADIENT_MAX, tl.float32)
        return tl.inline_asm_elementwise(
            "set.gt.f32.f32 $0, $1, $2;", "=f,f,f", [tl.abs(x), limit], tl.float32, True, 1
        )


@triton.jit
def store_gradient(ROWS, COLUMNS, part, m, n, x):
    """Writes x by rows, and in FP8 also by columns."""
    store_block(ROWS, part, m, n, x)
    if COLUMNS is not None:
        store_block(COLUMNS, part, n, m, x.T)


@triton.jit
def _glu_backward_half(
    FACTORS, LENGTHS, HIDDEN, ROWS, COLUMNS, half, m, n, dh, factor_scale, to_hidden,
    SILU: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Stores the results for one half of the hidden channels. The factors' parts are a's two halves, and then b's."""
    a, b = load_block(FACTORS, half, m, n), in_layout_of(load_block(FACTORS, 2 + half, m, n), dh)
    da = dh * b
    if SILU:
        z = _before_silu(a, LENGTHS, half * WIDTH + n, factor_scale, 2 * WIDTH)
        opening = sigmoid(z)
        da *= opening * (1 + z * (1 - opening))
        a *= opening
    db = dh * a
    # All results are rounded before the first is stored, or they would not fit in the registers.
    saturated = tl.sum(overflows(da) + overflows(db), 1).to(tl.int32)
    da, db = da.to(ROWS.dtype), db.to(ROWS.dtype)
    if COLUMNS is None:
        store_block(HIDDEN, half, m, n, a * b)
    else:
        store_block(HIDDEN, half, n, m, (a * b * to_hidden).to(HIDDEN.dtype).T)
    store_gradient(ROWS, COLUMNS, half, m, n, da)
    store_gradient(ROWS, COLUMNS, 2 + half, m, n, db)
    return saturated


@relaunched
@triton.jit(do_not_specialize=["total"])
def glu_backward_matmul_kernel(
    A, B, A_SCALE, B_SCALE, LENGTHS, FACTORS, FACTOR_SCALE, HIDDEN, HIDDEN_SCALE, ROWS, COLUMNS, OUT_SCALE, SATURATED,
    total, SILU: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PROGRAMS: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    """Computes the gradient of the FACTORS, by ROWS and by COLUMNS, from that of the hidden values, `dh = A B^T`.

    It also computes the HIDDEN values again, in FP8 by columns, for the gradient of the down-projection.
    """
    factor_scale = load_scale(FACTOR_SCALE)
    scale = load_scale(A_SCALE) / load_scale(OUT_SCALE) * load_scale(B_SCALE) * factor_scale
    to_hidden = factor_scale * factor_scale / load_scale(HIDDEN_SCALE)
    saturated = tl.zeros([BM], tl.int32)
    for tile in tl.range(tl.program_id(0), _tile_count(total, WIDTH, BM, BN), PROGRAMS, flatten=True):
        m, n, first, second = _both_halves(A, B, tile, total, K, WIDTH, BM, BN, BK, GROUP)
        saturated += _glu_backward_half(
            FACTORS, LENGTHS, HIDDEN, ROWS, COLUMNS, 0, m, n, first * scale, factor_scale, to_hidden, SILU, WIDTH
        )
        saturated += _glu_backward_half(
            FACTORS, LENGTHS, HIDDEN, ROWS, COLUMNS, 1, m, n, second * scale, factor_scale, to_hidden, SILU, WIDTH
        )
    if SATURATED is not None:
        add_count(SATURATED, saturated)
