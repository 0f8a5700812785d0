# mypy: allow-untyped-defs
"""Latent attention's decoding step in two launches, which read only the cached latents that are in use.

Programs split a sequence's latents, so that one long sequence fills the GPU. The heads are the rows of a matmul, so
each latent is read once for BH of them. The second launch merges the parts with the new token, and then caches that.

A latent has RANK channels that serve as key and value, and then SHARED that serve only as key.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import dot_precision, on_device_of
from ..gpu import SMALLEST_TILE, gpu_of, next_power_of_2, padded, tile_count
from ..overlap_triton import overlapped, start_next, wait_for_earlier
from ..tiles_triton import load_tile, store_tile
from ..window.ring_triton import HIDDEN, MOST_PARTS

TILE_BYTES = 2**15  # A tile of latents holds this many, so that two of them and the queries fit on every GPU.
MERGED_CHANNELS = 128  # A program of the second launch takes this many channels at a time.


@triton.jit
def latent_parts_kernel(
    Q, CACHE, POSITIONS, SUMS, MAXIMA, TOTALS, q_row, q_head, size, scale,
    H: tl.constexpr, RANK: tl.constexpr, SHARED: tl.constexpr, BR: tl.constexpr, BS: tl.constexpr, PARTS: tl.constexpr,
    BH: tl.constexpr, BT: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes `m = max s`, `sum exp(s - m)` and `sum exp(s - m) c` for BH heads and one part of the cache."""
    start_next(OVERLAP)
    wait_for_earlier(OVERLAP)
    b, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    heads = tl.program_id(2) * BH + tl.arange(0, BH)
    cr, cs = tl.arange(0, BR), tl.arange(0, BS)
    q = load_tile(Q + b * q_row, heads, q_head, heads < H, cr, RANK)
    q_shared = load_tile(Q + b * q_row + RANK, heads, q_head, heads < H, cs, SHARED)
    position = tl.load(POSITIONS + b)
    expired = (position % size).to(tl.int32)  # the place that the new token takes
    used = tl.minimum(position, size).to(tl.int32)
    share = tl.cdiv(used, PARTS * BT) * BT
    end = tl.minimum((part + 1) * share, used)

    maximum = tl.full([BH], HIDDEN, tl.float32)
    total = tl.zeros([BH], tl.float32)
    weighted = tl.zeros([BH, BR], tl.float32)
    r = tl.arange(0, BT)
    for start in range(part * share, end, BT):
        visible = (start + r < end) & (start + r != expired)
        first = CACHE + (b * size + start) * (RANK + SHARED)
        c = load_tile(first, r, RANK + SHARED, visible, cr, RANK).to(q.dtype)
        shared = load_tile(first + RANK, r, RANK + SHARED, visible, cs, SHARED).to(q.dtype)
        scores = tl.dot(q, tl.trans(c), input_precision=PRECISION)
        scores = tl.dot(q_shared, tl.trans(shared), scores, input_precision=PRECISION)
        scores = tl.where(visible[None, :], scale * scores, HIDDEN)
        raised = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.where(visible[None, :], tl.exp(scores - raised[:, None]), 0.0)
        shrink = tl.exp(maximum - raised)
        total = shrink * total + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(q.dtype), c, shrink[:, None] * weighted, input_precision=PRECISION)
        maximum = raised
    own = b * (H * PARTS) + part
    tl.store(MAXIMA + own + heads * PARTS, maximum, heads < H)
    tl.store(TOTALS + own + heads * PARTS, total, heads < H)
    store_tile(SUMS + own * RANK, heads, PARTS * RANK, heads < H, cr, RANK, weighted)


@triton.jit
def latent_merge_kernel(
    Q, LATENT, CACHE, POSITIONS, SUMS, MAXIMA, TOTALS, O, q_row, q_head, size, scale,
    H: tl.constexpr, RANK: tl.constexpr, SHARED: tl.constexpr, BW: tl.constexpr, BC: tl.constexpr, PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Merges the parts into BC channels of one head's output. A sequence's first program stores the new latent."""
    start_next(OVERLAP)
    wait_for_earlier(OVERLAP)
    WIDTH: tl.constexpr = RANK + SHARED
    head = tl.program_id(0).to(tl.int64)
    b, h = head // H, head % H
    whole = tl.arange(0, BW)
    q = tl.load(Q + b * q_row + h * q_head + whole, whole < WIDTH, 0.0).to(tl.float32)
    latent = tl.load(LATENT + b * WIDTH + whole, whole < WIDTH, 0.0)
    score = scale * tl.sum(q * latent.to(tl.float32))

    parts = head * PARTS + tl.arange(0, PARTS)
    maxima = tl.load(MAXIMA + parts)
    maximum = tl.maximum(score, tl.max(maxima))
    shrinks, own = tl.exp(maxima - maximum), tl.exp(score - maximum)
    total = own + tl.sum(shrinks * tl.load(TOTALS + parts))
    channels = tl.program_id(1) * BC + tl.arange(0, BC)
    sums = tl.load(SUMS + parts[:, None] * RANK + channels, (channels < RANK)[None, :], 0.0)
    value = tl.load(LATENT + b * WIDTH + channels, channels < RANK, 0.0).to(tl.float32)
    o = (own * value + tl.sum(shrinks[:, None] * sums, 0)) / total
    tl.store(O + head * RANK + channels, o.to(O.dtype.element_ty), channels < RANK)

    if h + tl.program_id(1) == 0:
        place = b * size + tl.load(POSITIONS + b) % size
        tl.store(CACHE + place * WIDTH + whole, latent.to(CACHE.dtype.element_ty), whole < WIDTH)


def launch(q: Tensor, latent: Tensor, cache: Tensor, positions: Tensor, rank: int, scale: float) -> Tensor:
    """Returns the outputs `[B, H, rank]`."""
    B, H, width = q.shape
    q = q if q.stride(2) == 1 else q.contiguous()
    size, head_tiles = cache.shape[1], tile_count(H, SMALLEST_TILE)
    operand_bytes = 2 if q.dtype == torch.bfloat16 else 4
    fitting = TILE_BYTES // (padded(rank) * operand_bytes)
    tokens = min(max(fitting, SMALLEST_TILE), 64)
    to_fill_the_gpu = tile_count(2 * gpu_of(q.device).multiprocessors, B * head_tiles)
    parts = next_power_of_2(min(to_fill_the_gpu, tile_count(size, tokens), MOST_PARTS))
    maxima, totals = (q.new_empty(B * H, parts, dtype=torch.float32) for _ in range(2))
    shared = {
        "Q": q, "q_row": q.stride(0), "q_head": q.stride(1), "scale": scale,
        "CACHE": cache, "POSITIONS": positions.contiguous(), "size": size,
        "SUMS": maxima.new_empty(B * H, parts, rank), "MAXIMA": maxima, "TOTALS": totals,
        "H": H, "RANK": rank, "SHARED": width - rank, "PARTS": parts,
    }  # fmt: skip
    o = q.new_empty(B, H, rank)
    with on_device_of(q):
        shared |= overlapped()
        latent_parts_kernel[(B, parts, head_tiles)](
            **shared, BR=padded(rank), BS=padded(width - rank), BH=SMALLEST_TILE, BT=tokens,
            PRECISION=dot_precision(q.dtype), num_stages=2 if fitting > SMALLEST_TILE else 1,
        )  # fmt: skip
        latent_merge_kernel[(B * H, tile_count(rank, MERGED_CHANNELS))](
            **shared, LATENT=latent.contiguous(), O=o, BW=next_power_of_2(width), BC=MERGED_CHANNELS
        )
    return o
