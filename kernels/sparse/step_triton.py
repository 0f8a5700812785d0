# mypy: allow-untyped-defs
"""One decoding step of sparse attention: a program for each block that a head sees, and one that merges their parts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2
from .budget import Budget
from .selection_triton import far_blocks

HIDDEN = tl.constexpr(-1e30)  # a score that has no weight beside any other, and gives no NaN beside itself
PART_TILE = 32


@triton.jit(do_not_specialize=["size"])
def step_parts_kernel(
    Q, CACHE, PICKS, POSITIONS, PARTS, PART_LSE, size, scale,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, WINDOW: tl.constexpr, P: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Attends within one block. The first P programs of a head take its picks, and the others its window."""
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1)
    b, g = row // H, row % H // (H // G)
    length = (tl.load(POSITIONS + b) % size).to(tl.int32) + 1
    count = far_blocks(length, WINDOW, P, BLOCK)
    is_far = (place < P) & (count > 0)
    block = tl.where(is_far, tl.load(PICKS + row * P + place, is_far), tl.maximum(count - P, 0) + place)
    j, c = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BD)
    visible = (j < length) & (block >= 0) & ((block < count) | ~is_far)
    KEYS = CACHE + ((b * size + j) * 2 * G + g)[:, None] * D + c[None, :]
    inside = visible[:, None] & (c < D)[None, :]
    k, v = tl.load(KEYS, inside, other=0.0).to(tl.float32), tl.load(KEYS + G * D, inside, other=0.0).to(tl.float32)
    q = scale * tl.load(Q + row * D + c, c < D, other=0.0).to(tl.float32)
    s = tl.where(visible, tl.sum(k * q[None, :], 1), HIDDEN)
    top = tl.max(s)
    p = tl.exp(s - top)
    mass, part = tl.sum(p), row * tl.num_programs(1) + place
    tl.store(PARTS + part * BD + c, tl.sum(p[:, None] * v, 0) / mass)
    tl.store(PART_LSE + part, top + tl.log(mass))


@triton.jit
def step_merge_kernel(PARTS, PART_LSE, O, COUNT: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, TILE: tl.constexpr):
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BD)
    top, mass, o = tl.full((), HIDDEN, tl.float32), tl.zeros((), tl.float32), tl.zeros([BD], tl.float32)
    for first in range(0, COUNT, TILE):
        real, part = first + tl.arange(0, TILE) < COUNT, row * COUNT + first + tl.arange(0, TILE)
        lse = tl.load(PART_LSE + part, real, other=HIDDEN)
        parts = tl.load(PARTS + part[:, None] * BD + c[None, :], real[:, None], other=0.0)
        new_top = tl.maximum(top, tl.max(lse))
        weights, rescale = tl.exp(lse - new_top), tl.exp(top - new_top)
        top, mass, o = new_top, mass * rescale + tl.sum(weights), o * rescale + tl.sum(weights[:, None] * parts, 0)
    tl.store(O + row * D + c, (o / mass).to(O.dtype.element_ty), c < D)


def launch(q: Tensor, cache: Tensor, picks: Tensor, positions: Tensor, budget: Budget) -> Tensor:
    (B, H, D), count = q.shape, budget.keys // budget.block
    BD = next_power_of_2(D)
    o, part_lse = q.new_empty(q.shape), q.new_empty(B * H, count, dtype=torch.float32)
    shared = {"PARTS": part_lse.new_empty(B * H, count, BD), "PART_LSE": part_lse, "D": D, "BD": BD}
    with on_device_of(q):
        step_parts_kernel[(B * H, count)](
            Q=q.contiguous(), CACHE=cache, PICKS=picks.contiguous(), POSITIONS=positions.contiguous(),
            size=cache.shape[1], scale=D**-0.5, H=H, G=cache.shape[2] // 2, WINDOW=budget.window, P=budget.picks,
            BLOCK=budget.block, **shared,
        )  # fmt: skip
        step_merge_kernel[(B * H,)](O=o, COUNT=count, TILE=PART_TILE, **shared)
    return o
