# mypy: allow-untyped-defs
"""The grouped matmuls. `reference.py` defines them, and `sublayers/matmuls_triton.py` explains parts and halves.

A tile of BM rows belongs to one expert, whose weights are two parts of B, `[2 E, WIDTH, K]`. The kernels read from END
how many rows are in use, so their grids do not depend on the routing.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched
from ..sublayers.matmuls_triton import in_layout_of, load_block, overflows, store_block, store_gradient
from ..sublayers.tiles_triton import add_count, load_scale, load_vector, store_part
from ..tiles_triton import sigmoid


@triton.jit
def _tile_count(END, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    return tl.load(END) // BM * tl.cdiv(WIDTH, BN)


@triton.jit
def _both_halves(
    A, B, EXPERTS, tile,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Returns a tile's expert, its first row and column, and its sums in the two halves."""
    m = tile // tl.cdiv(WIDTH, BN) * BM
    n = tile % tl.cdiv(WIDTH, BN) * BN
    expert = tl.load(EXPERTS + tile // tl.cdiv(WIDTH, BN))
    both = tl.zeros([BM, 2 * BN], tl.float32)
    for k in range(0, K, BK):
        both = tl.dot(A.load([m, k]), B.load([2 * expert, n, k]).reshape(2 * BN, BK).T, both, input_precision=DOT)
    first, second = tl.split(both.reshape(BM, 2, BN).permute(0, 2, 1))
    return expert, m, n, first, second


@triton.jit
def _opening(a, LENGTHS, first, stop, factor_scale, A):
    """Returns SiLU's argument and its sigmoid, for factors a whose columns have the lengths from `first` to `stop`."""
    if LENGTHS is not None:
        at = tl.multiple_of(first, 16) + tl.arange(0, a.shape[1])
        a *= (tl.load(LENGTHS + at, at < tl.multiple_of(stop, 16), other=0.0) * factor_scale)[None, :]
    return a, tl.sigmoid(a) if A.dtype == tl.float32 else sigmoid(a)


@relaunched
@triton.jit
def grouped_matmul_kernel(
    A, B, A_SCALE, B_SCALE, EXPERTS, END, OUT, PROGRAMS: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Computes `OUT = A B[expert]^T`."""
    scale = load_scale(A_SCALE) * load_scale(B_SCALE)
    for tile in tl.range(tl.program_id(0), _tile_count(END, WIDTH, BM, BN), PROGRAMS, flatten=True):
        _, m, n, first, second = _both_halves(A, B, EXPERTS, tile, K, WIDTH, BM, BN, BK, DOT)
        store_block(OUT, 0, m, n, first * scale)
        store_block(OUT, 1, m, n, second * scale)


@relaunched
@triton.jit
def grouped_glu_kernel(
    A, B, A_SCALE, B_SCALE, EXPERTS, END, LENGTHS, FACTORS, HIDDEN, HIDDEN_SCALE, SILU: tl.constexpr,
    PROGRAMS: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Computes `FACTORS = [a, b] = A B[expert]^T` at the scale of A, and `HIDDEN = a b`.

    With SILU, the hidden values are also multiplied by `sigmoid(lengths a)`.
    """
    factor_scale = load_scale(A_SCALE)
    to_factor = load_scale(B_SCALE)
    to_hidden = factor_scale * factor_scale / load_scale(HIDDEN_SCALE)
    for tile in tl.range(tl.program_id(0), _tile_count(END, WIDTH, BM, BN), PROGRAMS, flatten=True):
        expert, m, n, a, b = _both_halves(A, B, EXPERTS, tile, K, WIDTH, BM, BN, BK, DOT)
        a *= to_factor
        b *= to_factor
        store_block(FACTORS, 0, m, n, a)
        store_block(FACTORS, 1, m, n, b)
        if SILU:
            a *= _opening(a, LENGTHS, 2 * expert * WIDTH + n, (2 * expert + 1) * WIDTH, factor_scale, A)[1]
        store_block(HIDDEN, 0, m, n, a * b * to_hidden)


@triton.jit
def _glu_backward_half(
    FACTORS, LENGTHS, HIDDEN, ROWS, COLUMNS, expert, half, m, n, dh, weight, factor_scale, to_hidden,
    SILU: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Stores the results for one half of the hidden channels. The factors' parts are a's two halves, and then b's.

    Returns each row's sum of `dh * hidden`, and its count of saturated gradients.
    """
    part = 4 * expert + half
    a, b = load_block(FACTORS, half, m, n), in_layout_of(load_block(FACTORS, 2 + half, m, n), dh)
    da = dh * b
    if SILU:
        z, opening = _opening(a, LENGTHS, part * WIDTH + n, (part + 1) * WIDTH, factor_scale, FACTORS)
        a *= opening
    d_weight = tl.sum(da * a, 1)
    if SILU:
        da *= opening * (1 + z * (1 - opening))
    da *= weight
    a *= weight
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
    return d_weight, saturated


@relaunched
@triton.jit
def grouped_glu_backward_kernel(
    A, B, A_SCALE, B_SCALE, EXPERTS, END, LENGTHS, WEIGHTS, FACTORS, FACTOR_SCALE, HIDDEN, HIDDEN_SCALE,
    ROWS, COLUMNS, OUT_SCALE, D_WEIGHTS, SATURATED, SILU: tl.constexpr, PROGRAMS: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Computes the gradient of the FACTORS, by ROWS and by COLUMNS, from `WEIGHTS * dh` for `dh = A B[expert]^T`.

    It also computes `WEIGHTS * hidden`, in FP8 by columns, and each tile's part of `D_WEIGHTS = dh . hidden`.
    """
    factor_scale = load_scale(FACTOR_SCALE)
    scale = load_scale(A_SCALE) / load_scale(OUT_SCALE) * load_scale(B_SCALE) * factor_scale
    to_hidden = factor_scale * factor_scale / load_scale(HIDDEN_SCALE)
    to_d_weight = load_scale(OUT_SCALE) * factor_scale
    saturated = tl.zeros([BM], tl.int32)
    for tile in tl.range(tl.program_id(0), _tile_count(END, WIDTH, BM, BN), PROGRAMS, flatten=True):
        expert, m, n, first, second = _both_halves(A, B, EXPERTS, tile, K, WIDTH, BM, BN, BK, DOT)
        weight = tl.load(WEIGHTS + m + tl.arange(0, BM))[:, None]
        of_first, in_first = _glu_backward_half(
            FACTORS, LENGTHS, HIDDEN, ROWS, COLUMNS, expert, 0, m, n, first * scale, weight, factor_scale, to_hidden,
            SILU, WIDTH,
        )  # fmt: skip
        of_second, in_second = _glu_backward_half(
            FACTORS, LENGTHS, HIDDEN, ROWS, COLUMNS, expert, 1, m, n, second * scale, weight, factor_scale, to_hidden,
            SILU, WIDTH,
        )  # fmt: skip
        tl.store(D_WEIGHTS + tile * BM + tl.arange(0, BM), (of_first + of_second) * to_d_weight)
        saturated += in_first + in_second
    if SATURATED is not None:
        add_count(SATURATED, saturated)


@relaunched
@triton.jit
def weight_gradient_kernel(
    A, B, A_SCALE, B_SCALE, BOUNDS, ROW_FACTORS, COLUMN_FACTORS, OUT, M: tl.constexpr, N: tl.constexpr,
    SPLITS: tl.constexpr, RUN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Computes `OUT[expert, split] = factors * a^T b`, over one of SPLITS equal parts of an expert's rows.

    In FP8, A and B are stored by columns, and the tensor cores' short accumulator sums only RUN rows at a time.
    """
    TILES: tl.constexpr = (M + BM - 1) // BM * ((N + BN - 1) // BN)
    matrix, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    expert, split = matrix // SPLITS, matrix % SPLITS
    m, n = tile // tl.cdiv(N, BN) * BM, tile % tl.cdiv(N, BN) * BN
    start, end = tl.load(BOUNDS + expert), tl.load(BOUNDS + expert + 1)
    share = tl.cdiv(end - start, SPLITS * BK) * BK
    start += split * share
    end = tl.minimum(start + share, end)
    total = tl.zeros([BM, BN], tl.float32)
    if A_SCALE is None:
        for k in range(start, end, BK):
            total = tl.dot(A.load([k, m]).T, B.load([k, n]), total, input_precision=DOT)
    else:
        for first in range(start, end, RUN):
            part = tl.zeros([BM, BN], tl.float32)
            for k in range(first, tl.minimum(first + RUN, end), BK):
                part = tl.dot(A.load([m, k]), B.load([n, k]).T, part)
            total += part
        total *= tl.load(A_SCALE) * tl.load(B_SCALE)
    if ROW_FACTORS is not None:
        total *= load_vector(ROW_FACTORS + expert * M, m, M, BM, 0.0)[:, None]
    if COLUMN_FACTORS is not None:
        total *= load_vector(COLUMN_FACTORS + expert * N, n, N, BN, 0.0)[None, :]
    store_part(OUT + matrix.to(tl.int64) * (M * N), N, m, n, M, N, total.to(OUT.dtype.element_ty))
