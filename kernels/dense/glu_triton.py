# mypy: allow-untyped-defs
"""The Triton kernel of the gated linear unit's backward pass."""

import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import tile_count
from ..tiles_triton import SIZES, load_tile, silu, silu_backward, store_tile

ROWS = 8
COLUMNS = 256


@triton.jit(do_not_specialize=SIZES)
def glu_backward_kernel(
    HALVES, HIDDEN, D_HALVES, total, F: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Computes `da = dh b f'(a)`, `db = dh f(a)`, and `h = f(a) b` in place of dh."""
    TILES: tl.constexpr = (F + COLUMNS - 1) // COLUMNS
    t = (tl.program_id(0) // TILES).to(tl.int64) * ROWS
    r = tl.arange(0, ROWS)
    c = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)
    HALVES += t * 2 * F
    HIDDEN += t * F
    D_HALVES += t * 2 * F
    real = t + r < total
    a = load_tile(HALVES, r, 2 * F, real, c, F)
    b = load_tile(HALVES + F, r, 2 * F, real, c, F)
    dh = load_tile(HIDDEN, r, F, real, c, F).to(tl.float32)
    activated = (silu(a) if SILU else a).to(tl.float32)
    store_tile(D_HALVES, r, 2 * F, real, c, F, silu_backward(a, dh * b) if SILU else dh * b)
    store_tile(D_HALVES + F, r, 2 * F, real, c, F, dh * activated)
    store_tile(HIDDEN, r, F, real, c, F, activated * b)


def launch(halves: Tensor, hidden: Tensor, with_silu: bool) -> Tensor:
    """Returns the gradient of the halves. `hidden` comes in as the gradient of `f(a) * b`, and leaves as its value."""
    assert hidden.is_contiguous()
    total, F = hidden.shape
    d_halves = halves.new_empty(halves.shape)
    with on_device_of(halves):
        glu_backward_kernel[(tile_count(total, ROWS) * tile_count(F, COLUMNS),)](
            HALVES=halves, HIDDEN=hidden, D_HALVES=d_halves, SILU=with_silu,
            total=total, F=F, ROWS=ROWS, COLUMNS=COLUMNS, num_warps=8,
        )  # fmt: skip
    return d_halves
