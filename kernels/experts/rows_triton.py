# mypy: allow-untyped-defs
"""The kernels that make a plan, move rows by it, and round the experts' weights. `reference.py` defines them.

E is the number of experts and BE the power of two that holds them. TOP is the number of a token's choices.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched
from ..sublayers.tiles_triton import corner, load_part, load_scale, load_vector, round_and_store, store_part


@triton.jit
def _block_of_choices(CHOSEN, total, BC: tl.constexpr, BE: tl.constexpr):
    """Returns this program's choices, their experts, and those as one-hot rows `[BC, BE]`."""
    choice = tl.program_id(0) * BC + tl.arange(0, BC)
    expert = tl.load(CHOSEN + choice, choice < total, other=-1)
    return choice, expert, (expert[:, None] == tl.arange(0, BE)[None, :]).to(tl.int32)


@relaunched
@triton.jit(do_not_specialize=["total"])
def count_kernel(CHOSEN, COUNTS, total, E: tl.constexpr, BC: tl.constexpr, BE: tl.constexpr):
    """Counts each expert's choices in each block of BC, into COUNTS `[E, blocks]`."""
    _, _, one_hot = _block_of_choices(CHOSEN, total, BC, BE)
    e = tl.arange(0, BE)
    tl.store(COUNTS + e * tl.num_programs(0) + tl.program_id(0), tl.sum(one_hot, 0), e < E)


@relaunched
@triton.jit(do_not_specialize=["total"])
def place_kernel(
    CHOSEN, SUMS, SLOTS, CHOICES, TILE_EXPERTS, BOUNDS, total,
    TILE: tl.constexpr, E: tl.constexpr, BC: tl.constexpr, BE: tl.constexpr,
):  # fmt: skip
    """Gives each choice its row. SUMS holds the running sums of `count_kernel`'s counts over the blocks."""
    block, blocks = tl.program_id(0), tl.num_programs(0)
    choice, expert, one_hot = _block_of_choices(CHOSEN, total, BC, BE)
    e = tl.arange(0, BE)
    padded = tl.cdiv(tl.load(SUMS + e * blocks + blocks - 1, e < E, other=0), TILE) * TILE
    ends = tl.cumsum(padded, 0)
    first_free = ends - padded + tl.load(SUMS + e * blocks + block - 1, (e < E) & (block > 0), other=0)
    row = tl.sum(one_hot * (first_free[None, :] + tl.cumsum(one_hot, 0)), 1) - 1  # No choice gives -1.
    tl.store(SLOTS + choice, row, choice < total)
    tl.store(CHOICES + row, choice, row >= 0)
    tl.store(TILE_EXPERTS + row // TILE, expert, (row >= 0) & (row % TILE == 0))
    if block == 0:
        tl.store(BOUNDS, 0)
        tl.store(BOUNDS + 1 + e, ends, e < E)


@relaunched
@triton.jit
def gather_kernel(
    X, CHOICES, ROWS, COLUMNS, padded, D: tl.constexpr, TOP: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr
):
    """Copies each row's token of X into those layouts that are not None. There are `padded` rows, in whole tiles."""
    m, k = corner(padded, D, BM, BK)
    choice = tl.load(CHOICES + m + tl.arange(0, BM))[:, None]
    c = k + tl.arange(0, BK)[None, :]
    x = tl.load(X + (choice // TOP).to(tl.int64) * D + c, (choice >= 0) & (c < D), other=0)
    if ROWS is not None:
        store_part(ROWS, D, m, k, padded, D, x)
    if COLUMNS is not None:
        store_part(COLUMNS, padded, k, m, D, padded, x.T)


@relaunched
@triton.jit
def combine_kernel(Y, SLOTS, WEIGHTS, BASE, OUT, D: tl.constexpr, TOP: tl.constexpr, BD: tl.constexpr):
    """Computes `OUT = BASE + sum_k WEIGHTS[k] Y[SLOTS[k]]` for one token. WEIGHTS and BASE may be None."""
    token = tl.program_id(0).to(tl.int64)
    c = tl.program_id(1) * BD + tl.arange(0, BD)
    total = tl.zeros([BD], tl.float32)
    for k in tl.static_range(TOP):
        row = tl.load(SLOTS + token * TOP + k)
        y = tl.load(Y + row.to(tl.int64) * D + c, (row >= 0) & (c < D), other=0.0).to(tl.float32)
        total += y if WEIGHTS is None else y * tl.load(WEIGHTS + token * TOP + k)
    if BASE is not None:
        total += tl.load(BASE + token * D + c, c < D, other=0.0).to(tl.float32)
    tl.store(OUT + token * D + c, total.to(OUT.dtype.element_ty), c < D)


@relaunched
@triton.jit
def cast_weights_kernel(
    W, ROW_FACTORS, COLUMN_FACTORS, SCALE, ROWS, COLUMNS,
    M: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Rounds `W * factors / scale` for one tile of an expert's matrix `[M, N]`. Each kind of factor may be None."""
    expert = tl.program_id(1)
    first = expert.to(tl.int64) * (M * N)
    m, k = corner(M, N, BM, BK)
    x = load_part(W + first, N, m, k, M, N, BM, BK).to(tl.float32) * (1 / load_scale(SCALE))
    if ROW_FACTORS is not None:
        x *= load_vector(ROW_FACTORS + expert * M, m, M, BM, 0.0)[:, None]
    if COLUMN_FACTORS is not None:
        x *= load_vector(COLUMN_FACTORS + expert * N, k, N, BK, 0.0)[None, :]
    round_and_store(None if ROWS is None else ROWS + first, COLUMNS + first, x, m, k, M, M, N, N, M)
