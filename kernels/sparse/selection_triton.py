# mypy: allow-untyped-defs
"""The selector in Triton. `selection.py` has the formulas, whose results these kernels give bit for bit.

The *index* holds the far keys in int8. Its rows interleave each `LANES` neighbouring blocks, two keys at a time. That
is how a matmul deals its columns to threads, so one thread finds a block's best score and keeps a lane's best blocks in
its registers. No score is ever stored. Decoding has no index: it rounds the cached keys as it reads them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..backend import on_device_of
from ..gpu import HOPPER_SHARED_BYTES, gpu_of, padded, tile_count
from .budget import LANES as LANE_COUNT
from .budget import NO_RANK, SMALLEST_SCALE, Budget, FarBlocks

LANES = tl.constexpr(LANE_COUNT)
NONE = tl.constexpr(NO_RANK)
SMALLEST = tl.constexpr(SMALLEST_SCALE)
NARROWEST_INT8_TILE = 32
PROGRAMS_PER_MULTIPROCESSOR = 4  # in decoding
RANK_TILE = 128


class Tiles(NamedTuple):
    QUERIES: int
    KEYS: int
    num_warps: int
    num_stages: int


HOPPER_TILES = Tiles(128, 128, 8, 3)  # for heads of up to 128
SMALL_TILES = Tiles(64, 64, 4, 2)
WIDE_HEAD_TILES = Tiles(64, 64, 4, 1)


@triton.jit
def _in_8_bits(x, scale):
    """Rounds with integers, since a GPU would fuse a float's product and sum into a result that PyTorch lacks."""
    return ((tl.floor(x * (tl.div_rn(1.0, scale) * 254)).to(tl.int32) + 1) >> 1).to(tl.int8)


@triton.jit
def _load_queries(Q, rows, exists, D: tl.constexpr, BD: tl.constexpr):
    c = tl.arange(0, BD)[None, :]
    q = tl.load(Q + rows.to(tl.int64)[:, None] * D + c, exists[:, None] & (c < D), other=0.0).to(tl.float32)
    return _in_8_bits(q, tl.maximum(tl.max(tl.abs(q), 1, keep_dims=True), SMALLEST))


@triton.jit
def _load_block(K, STRIDE: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the block of keys at K in int8, and its scale."""
    c = tl.arange(0, BD)[None, :]
    k = tl.load(K + tl.arange(0, BLOCK)[:, None] * STRIDE + c, c < D, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(k)), SMALLEST)
    return _in_8_bits(k, scale), scale


@triton.jit
def _low_bits(count):
    """Returns a mask of as many bits as `count` has."""
    return (1 << ((tl.maximum(count, 1).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126)) - 1


@triton.jit
def _rank(best, scale, block, low_bits):
    bits = (best.to(tl.float32) * scale).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) & ~low_bits | block


@triton.jit
def far_blocks(length, WINDOW: tl.constexpr, P: tl.constexpr, BLOCK: tl.constexpr):
    return tl.where(length > WINDOW + P * BLOCK, (length - WINDOW + BLOCK - 1) // BLOCK, 0)


@triton.jit
def index_kernel(K, STARTS, INDEX, SCALES, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BLOCK: tl.constexpr):
    """Writes one block of one head into the index `[G, blocks * BLOCK, BD]`, and its scale into `[G, blocks]`."""
    block, g = tl.program_id(0), tl.program_id(1)
    start = tl.load(STARTS + block)
    if start >= 0:
        k, scale = _load_block(K + (start.to(tl.int64) * G + g) * D, G * D, D, BD, BLOCK)
        number = g.to(tl.int64) * tl.num_programs(0) + block
        j, lane = tl.arange(0, BLOCK), block % LANES
        rows = (number - lane) * BLOCK + (j // 2 * LANES + lane) * 2 + j % 2
        tl.store(INDEX + rows[:, None] * BD + tl.arange(0, BD)[None, :], k)
        tl.store(SCALES + number, scale)


@triton.jit(do_not_specialize=["total", "blocks"])
def pick_kernel(
    Q, INDEX, SCALES, FIRSTS, COUNTS, PICKS, total, blocks,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, P: tl.constexpr, BLOCK: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Scores a tile of one head's queries, which may span documents, against all their far blocks."""
    h = tl.program_id(1)
    i = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES + tl.arange(0, QUERIES)  # Late ones take longest.
    rows, lanes = i.to(tl.int64) * H + h, tl.arange(0, LANES)[None, :]
    first, count = tl.load(FIRSTS + i, i < total, other=0), tl.load(COUNTS + i, i < total, other=0)
    low, high = tl.min(tl.where(count > 0, first, blocks)), tl.max(tl.where(count > 0, first + count, 0))
    low_bits = _low_bits(count)[:, None]
    q = _load_queries(Q, rows, count > 0, D, BD)
    of_head = h // (H // G) * blocks

    kept = ()  # the ranks of each lane's best blocks so far, from the best down
    for _ in tl.static_range(P // LANES):
        kept += (tl.full([QUERIES, LANES], NONE, tl.int32),)  # type: ignore[assignment]
    for number in range(low, high, LANES):
        scale = tl.load(SCALES + of_head + number + lanes)
        best = tl.full([QUERIES, LANES], NONE, tl.int32)
        for offset in tl.static_range(0, LANES * BLOCK, KEYS):
            s = tl.dot(q, INDEX.load([(of_head + number) * BLOCK + offset, 0]).T, out_dtype=tl.int32)
            best = tl.maximum(best, tl.max(tl.max(s.reshape(QUERIES, KEYS // (2 * LANES), LANES, 2), 1), 2))
        block = number + lanes - first[:, None]
        rank = tl.where((block >= 0) & (block < count[:, None]), _rank(best, scale, block, low_bits), NONE)
        inserted = ()
        for place in tl.static_range(P // LANES):
            inserted += (tl.maximum(kept[place], rank),)  # type: ignore[assignment]
            rank = tl.minimum(kept[place], rank)
        kept = inserted
    for place in tl.static_range(P // LANES):
        picks = tl.where(count[:, None] > 0, kept[place] & low_bits, -1)
        tl.store(PICKS + rows[:, None] * P + place * LANES + lanes, picks, (i < total)[:, None])


@triton.jit(do_not_specialize=["size"])
def cached_ranks_kernel(
    Q, CACHE, POSITIONS, RANKS, size,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, WINDOW: tl.constexpr, P: tl.constexpr,
    BLOCK: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    """Ranks some of a sequence's far blocks for the queries that share a key head. RANKS is `[B, H, size / BLOCK]`."""
    b, g = tl.program_id(0).to(tl.int64) // G, tl.program_id(0) % G
    count = far_blocks((tl.load(POSITIONS + b) % size).to(tl.int32) + 1, WINDOW, P, BLOCK)
    member = tl.arange(0, BH)
    rows = b * H + g * (H // G) + member
    q = _load_queries(Q, rows, member < H // G, D, BD)
    for block in range(tl.program_id(1), count, tl.num_programs(1)):
        k, scale = _load_block(CACHE + ((b * size + block * BLOCK) * 2 * G + g) * D, 2 * G * D, D, BD, BLOCK)
        rank = _rank(tl.max(tl.dot(q, k.T, out_dtype=tl.int32), 1), scale, block, _low_bits(count))
        tl.store(RANKS + rows * (size // BLOCK) + block, rank, member < H // G)


@triton.jit(do_not_specialize=["size"])
def cached_picks_kernel(
    RANKS, POSITIONS, PICKS, size,
    H: tl.constexpr, WINDOW: tl.constexpr, P: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Finds the best rank of each lane for one head, then the best below that, and so on."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    count = far_blocks((tl.load(POSITIONS + row // H) % size).to(tl.int32) + 1, WINDOW, P, BLOCK)
    limit = tl.full([LANES], 0x7FFFFFFF, tl.int32)
    for place in range(P // LANES):
        best = tl.full([LANES], NONE, tl.int32)
        for first in range(0, count, TILE * LANES):
            block = first + tl.arange(0, TILE)[:, None] * LANES + lanes[None, :]
            rank = tl.load(RANKS + row * (size // BLOCK) + block, block < count, other=NONE)
            best = tl.maximum(best, tl.max(tl.where(rank < limit[None, :], rank, NONE), 0))
        tl.store(PICKS + row * P + place * LANES + lanes, tl.where(count > 0, best & _low_bits(count), -1))
        limit = best


def pick(q: Tensor, k: Tensor, start: Tensor, stop: Tensor, budget: Budget) -> Tensor:
    (total, H, D), G = q.shape, k.shape[1]
    far = FarBlocks.of(start, stop, len(k), budget)
    blocks, BD = len(far.starts), max(NARROWEST_INT8_TILE, padded(D))
    tiles = _tiles(q.device, BD)
    tiles = tiles._replace(KEYS=min(tiles.KEYS, LANE_COUNT * budget.block))
    index = k.new_empty(G * blocks * budget.block, BD, dtype=torch.int8)
    picks = q.new_empty(total, H, budget.picks, dtype=torch.int32)
    shared = {"SCALES": k.new_empty(G, blocks, dtype=torch.float32), "G": G, "D": D, "BD": BD, "BLOCK": budget.block}
    with on_device_of(q):
        index_kernel[(blocks, G)](K=k.contiguous(), STARTS=far.starts, INDEX=index, **shared)
        pick_kernel[(tile_count(total, tiles.QUERIES), H)](
            Q=q.contiguous(), INDEX=TensorDescriptor.from_tensor(index, [tiles.KEYS, BD]), FIRSTS=far.firsts,
            COUNTS=far.counts, PICKS=picks, total=total, blocks=blocks, H=H, P=budget.picks, **shared,
            **tiles._asdict(),
        )  # fmt: skip
    return picks


def pick_in_cache(q: Tensor, cache: Tensor, positions: Tensor, budget: Budget) -> Tensor:
    (B, H, D), size, G = q.shape, cache.shape[1], cache.shape[2] // 2
    blocks = max(1, size // budget.block)
    picks = q.new_empty(B, H, budget.picks, dtype=torch.int32)
    shared = {
        "RANKS": q.new_empty(B, H, blocks, dtype=torch.int32), "POSITIONS": positions.contiguous(), "size": size,
        "H": H, "WINDOW": budget.window, "P": budget.picks, "BLOCK": budget.block,
    }  # fmt: skip
    to_fill_the_gpu = tile_count(PROGRAMS_PER_MULTIPROCESSOR * gpu_of(q.device).multiprocessors, B * G)
    with on_device_of(q):
        cached_ranks_kernel[(B * G, min(blocks, to_fill_the_gpu))](
            Q=q.contiguous(), CACHE=cache, G=G, D=D, BD=max(NARROWEST_INT8_TILE, padded(D)), BH=padded(H // G),
            num_stages=2, **shared,
        )  # fmt: skip
        cached_picks_kernel[(B * H,)](PICKS=picks, TILE=RANK_TILE, **shared)
    return picks


def _tiles(device: torch.device, head_size: int) -> Tiles:
    gpu = gpu_of(device)
    if head_size > 128:
        return WIDE_HEAD_TILES
    return HOPPER_TILES if gpu.shared_bytes >= HOPPER_SHARED_BYTES and not gpu.has_tensor_memory else SMALL_TILES
