# mypy: allow-untyped-defs
"""Sparse attention in Triton. `attention.py` has the shapes, and `window/attention_triton.py` the formulas.

The window's kernels handle the recent keys. For the far blocks, each (query, block) pair writes a *part*: its output
and log-sum-exp, or its share of dq. A second kernel adds each query's parts to the window's result. The tasks of a
block write their sums for dk and dv, which a third kernel adds up. Every sum has a fixed order, so the gradients are
the same bits in every run.

A launch covers the key heads from `g0` on. Its *rows* are their queries, in the order `[N, GROUP]`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import dot_precision, on_device_of
from ..gpu import HOPPER_SHARED_BYTES, gpu_of, next_power_of_2, padded, tile_count
from ..tiles_triton import LOG2E
from ..window.attention_triton import backward as window_backward
from ..window.attention_triton import forward as window_forward
from .budget import Budget, FarBlocks
from .pairs import TASK_PAIRS, Tasks, sorted_pairs

PARTS_BYTES = 2**30  # The key heads are taken a few at a time, so that their parts take about this much at most.
MERGED_ROWS = 16
SIZES = ["total", "blocks", "g0"]


class Tiles(NamedTuple):
    PAIRS: int
    num_warps: int
    num_stages: int
    RELOAD: bool = False  # Each matmul reads its inputs again, so that shared memory need not hold them all.


HOPPER_TILES = (Tiles(64, 4, 3), Tiles(64, 4, 3))  # forward and backward, for 16-bit heads of up to 128
# For other GPUs and heads, by the bytes of a head that is padded to at least 128 channels.
SMALL_TILES = {256: Tiles(32, 4, 2), 512: Tiles(16, 8, 1, True), 1024: Tiles(16, 8, 1, True)}


@triton.jit
def _tile(rows, D: tl.constexpr, BD: tl.constexpr):
    """Returns the offsets of these rows of a matrix `[*, D]`, and which of their channels exist."""
    c = tl.arange(0, BD)[None, :]
    return rows.to(tl.int64)[:, None] * D + c, c < D


@triton.jit
def _block_tile(STARTS, block, g, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BLOCK: tl.constexpr):
    return _tile((tl.load(STARTS + block).to(tl.int64) + tl.arange(0, BLOCK)) * G + g, D, BD)


@triton.jit
def _held(x, X, channels, RELOAD: tl.constexpr):
    return tl.load(X, channels, other=0.0, volatile=True) if RELOAD else x


@triton.jit
def _query(row, g, total, G: tl.constexpr, GROUP: tl.constexpr):
    """Returns where a row lies in `[N, H]`, as q is laid out, and in `[H, N]`, as the log-sum-exp is."""
    i, h = (row // GROUP).to(tl.int64), g * GROUP + row % GROUP
    return i * (G * GROUP) + h, h.to(tl.int64) * total + i


@triton.jit
def _task(TABLE, TASK_BOUNDS, block, g, pairs, blocks, TASK_PAIRS: tl.constexpr):
    """Returns the sorted pairs of key head g, and the range of those that this program's task has."""
    ORDER = TABLE + g.to(tl.int64) * (pairs + blocks + 1)
    earlier_tasks = tl.program_id(0) - tl.load(TASK_BOUNDS + g * (blocks + 1) + block)
    low = tl.load(ORDER + pairs + block) + earlier_tasks * TASK_PAIRS
    return ORDER, low, tl.minimum(low + TASK_PAIRS, tl.load(ORDER + pairs + block + 1))


@triton.jit(do_not_specialize=SIZES)
def pairs_kernel(
    Q, K, V, PARTS, PART_LSE, STARTS, TABLE, TASK_BOUNDS, TASK_BLOCKS, total, blocks, g0, scale,
    G: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, P: tl.constexpr, BLOCK: tl.constexpr,
    TASK_PAIRS: tl.constexpr, PAIRS: tl.constexpr, RELOAD: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes each pair's attention within its block alone. PART_LSE is in base 2."""
    g, pairs = g0 + tl.program_id(1), total * (GROUP * P)
    block = tl.load(TASK_BLOCKS + g * tl.num_programs(0) + tl.program_id(0))
    if block < blocks:
        ORDER, low, high = _task(TABLE, TASK_BOUNDS, block, g, pairs, blocks, TASK_PAIRS)
        at, channels = _block_tile(STARTS, block, g, G, D, BD, BLOCK)
        k, v = tl.load(K + at, channels, other=0.0), tl.load(V + at, channels, other=0.0)
        for first in range(low, high, PAIRS):
            real = first + tl.arange(0, PAIRS) < high
            pair = tl.load(ORDER + first + tl.arange(0, PAIRS), real, other=0)
            q = tl.load(Q + _tile(_query(pair // P, g, total, G, GROUP)[0], D, BD)[0], channels, other=0.0)
            s = tl.dot(q, _held(k, K + at, channels, RELOAD).T, input_precision=PRECISION) * (scale * LOG2E)
            top = tl.max(s, 1)
            p = tl.exp2(s - top[:, None])
            mass = tl.sum(p, 1)
            o = tl.dot(p.to(v.dtype), _held(v, V + at, channels, RELOAD), input_precision=PRECISION)
            o *= (1 / mass)[:, None]
            part = tl.program_id(1).to(tl.int64) * pairs + pair
            tl.store(PARTS + _tile(part, D, BD)[0], o.to(v.dtype), real[:, None] & channels)
            tl.store(PART_LSE + part, top + tl.log2(mass), real)


@triton.jit(do_not_specialize=SIZES)
def pair_gradients_kernel(
    Q, K, V, DO, LSE, DELTA, PARTS, SUMS, STARTS, TABLE, TASK_BOUNDS, TASK_BLOCKS, total, blocks, g0, scale,
    G: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, P: tl.constexpr, BLOCK: tl.constexpr,
    TASK_PAIRS: tl.constexpr, PAIRS: tl.constexpr, RELOAD: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes each pair's share of dq, and the task's sums for dk and dv, `[2, BLOCK, D]` of SUMS."""
    g, pairs = g0 + tl.program_id(1), total * (GROUP * P)
    block = tl.load(TASK_BLOCKS + g * tl.num_programs(0) + tl.program_id(0))
    if block < blocks:
        ORDER, low, high = _task(TABLE, TASK_BOUNDS, block, g, pairs, blocks, TASK_PAIRS)
        at, channels = _block_tile(STARTS, block, g, G, D, BD, BLOCK)
        k, v = tl.load(K + at, channels, other=0.0), tl.load(V + at, channels, other=0.0)
        dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
        for first in range(low, high, PAIRS):
            real = first + tl.arange(0, PAIRS) < high
            pair = tl.load(ORDER + tl.minimum(first + tl.arange(0, PAIRS), high - 1))
            query, in_lse = _query(pair // P, g, total, G, GROUP)
            q = tl.load(Q + _tile(query, D, BD)[0], channels, other=0.0)
            lse = tl.where(real, tl.load(LSE + in_lse) * LOG2E, float("inf"))
            s = tl.dot(q, _held(k, K + at, channels, RELOAD).T, input_precision=PRECISION)
            p = tl.exp2(s * (scale * LOG2E) - lse[:, None])
            do = tl.load(DO + _tile(query, D, BD)[0], channels, other=0.0)
            dp = tl.dot(do, _held(v, V + at, channels, RELOAD).T, input_precision=PRECISION)
            ds = (p * (dp - tl.load(DELTA + in_lse)[:, None])).to(k.dtype)
            dv = tl.dot(p.to(k.dtype).T, do, dv, input_precision=PRECISION)
            dk = tl.dot(ds.T, _held(q, Q + _tile(query, D, BD)[0], channels, RELOAD), dk, input_precision=PRECISION)
            dq = tl.dot(ds, _held(k, K + at, channels, RELOAD), input_precision=PRECISION) * scale
            part = tl.program_id(1).to(tl.int64) * pairs + pair
            tl.store(PARTS + _tile(part, D, BD)[0], dq.to(k.dtype), real[:, None] & channels)
        task = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
        SUM = SUMS + _tile(task * 2 * BLOCK + tl.arange(0, BLOCK), D, BD)[0]
        tl.store(SUM, dk * scale, channels)
        tl.store(SUM + BLOCK * D, dv, channels)


@triton.jit(do_not_specialize=["total", "g0"])
def add_parts_kernel(
    X, LSE, PARTS, PART_LSE, PICKS, total, g0,
    G: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, P: tl.constexpr, BP: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Adds each query's parts to X. Unless LSE is None, it weights all terms by their softmax mass and updates LSE."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    query, in_lse = _query(row, g0 + tl.program_id(1), total, G, GROUP)
    real = row < total * GROUP
    first_part = (tl.program_id(1).to(tl.int64) * total * GROUP + row) * P
    at, channels = _tile(query, D, BD)
    x = tl.load(X + at, real[:, None] & channels, other=0.0).to(tl.float32)
    if LSE is not None:
        places = tl.arange(0, BP)[None, :]
        picks = tl.load(PICKS + query[:, None] * P + places, real[:, None] & (places < P), other=-1)
        far = tl.load(PART_LSE + first_part[:, None] + places, picks >= 0, other=-float("inf"))
        near = tl.load(LSE + in_lse, real, other=0.0) * LOG2E
        top = tl.maximum(near, tl.max(far, 1))
        mass = tl.exp2(near - top) + tl.sum(tl.exp2(far - top[:, None]), 1)
        x *= tl.exp2(near - top)[:, None]
    for place in tl.static_range(P):
        picked = tl.load(PICKS + query * P + place, real, other=-1) >= 0
        part = tl.load(PARTS + _tile(first_part + place, D, BD)[0], picked[:, None] & channels, other=0.0)
        if LSE is None:
            x += part.to(tl.float32)
        else:
            weight = tl.exp2(tl.load(PART_LSE + first_part + place, picked, other=-float("inf")) - top)
            x += part.to(tl.float32) * weight[:, None]
    if LSE is not None:
        x /= mass[:, None]
        tl.debug_barrier()  # Several warps may have read a row's old value.
        tl.store(LSE + in_lse, (top + tl.log2(mass)) / LOG2E, real)
    tl.store(X + at, x.to(X.dtype.element_ty), real[:, None] & channels)


@triton.jit(do_not_specialize=["tasks", "g0"])
def add_sums_kernel(
    DK, DV, SUMS, STARTS, TASK_BOUNDS, tasks, g0,
    G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds the sums of one block's tasks to its dk or, in the second half of the grid, to its dv."""
    block, g, half = tl.program_id(0), g0 + tl.program_id(1), tl.program_id(2)
    BOUND = TASK_BOUNDS + g * (tl.num_programs(0) + 1) + block
    low, high = tl.load(BOUND), tl.load(BOUND + 1)
    if low < high:
        at, channels = _block_tile(STARTS, block, g, G, D, BD, BLOCK)
        X = (DV if half else DK) + at
        x = tl.load(X, channels, other=0.0).to(tl.float32)
        for task in range(low, high):
            rows = ((tl.program_id(1).to(tl.int64) * tasks + task) * 2 + half) * BLOCK + tl.arange(0, BLOCK)
            x += tl.load(SUMS + _tile(rows, D, BD)[0], channels, other=0.0)
        tl.store(X, x.to(DK.dtype.element_ty), channels)


def forward(
    q: Tensor, k: Tensor, v: Tensor, picks: Tensor, start: Tensor, stop: Tensor, budget: Budget
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs, the log-sum-exp and the result of `sorted_pairs`."""
    q, k, v, picks = (x.contiguous() for x in (q, k, v, picks))
    far = FarBlocks.of(start, stop, len(k), budget)
    table = sorted_pairs(picks, far, key_heads=k.shape[1])
    o, lse = window_forward(q, k, v, start + far.counts * budget.block, stop)
    launch = _Launches(q, k, v, picks, far, table, budget)
    parts = launch.empty_parts()
    part_lse = lse.new_empty(parts.shape[:2])
    with on_device_of(q):
        for heads in launch.key_heads():
            launch.for_tasks(pairs_kernel, _tiles(q)[0], heads, PARTS=parts, PART_LSE=part_lse)
            launch.add_parts(heads, X=o, LSE=lse, PARTS=parts, PART_LSE=part_lse)
    return o, lse, table


def backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, table: Tensor, picks: Tensor, start: Tensor,
    stop: Tensor, budget: Budget,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the gradients of q, k and v. From the merged o and lse, the window's kernels compute their share."""
    do, q, k, v, picks = (x.contiguous() for x in (do, q, k, v, picks))
    far = FarBlocks.of(start, stop, len(k), budget)
    dq, dk, dv, delta = window_backward(do, None, q, k, v, o, lse, start + far.counts * budget.block, stop)
    launch = _Launches(q, k, v, picks, far, table, budget)
    parts, sums = launch.empty_parts(), launch.empty_sums()
    with on_device_of(q):
        for heads in launch.key_heads():
            tensors = {"DO": do, "LSE": lse, "DELTA": delta, "PARTS": parts, "SUMS": sums}
            launch.for_tasks(pair_gradients_kernel, _tiles(q)[1], heads, **tensors)
            launch.add_parts(heads, X=dq, LSE=None, PARTS=parts, PART_LSE=None)
            launch.add_sums(heads, DK=dk, DV=dv, SUMS=sums)
    return dq, dk, dv


class _Launches:
    """Holds the arguments that the launches of one pass share."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, picks: Tensor, far: FarBlocks, table: Tensor, budget: Budget
    ) -> None:
        self._q, self._k, self._v, self._picks, self._starts, self._table = q, k, v, picks, far.starts, table
        self._tasks = Tasks.of(table, blocks=len(far.starts))
        self._budget = budget
        (total, H, D), G = q.shape, k.shape[1]
        self._pairs = picks.numel() // G
        self._heads_at_once = min(G, max(1, PARTS_BYTES // (self._pairs * D * q.itemsize)))
        self._head = {"G": G, "D": D, "BD": padded(D)}
        self._rows = {"total": total, "GROUP": H // G, "P": budget.picks}

    def key_heads(self) -> Iterator[range]:
        heads = range(self._k.shape[1])
        return (heads[g0 : g0 + self._heads_at_once] for g0 in heads[:: self._heads_at_once])

    def empty_parts(self) -> Tensor:
        return self._q.new_empty(self._heads_at_once, self._pairs, self._q.shape[2])

    def empty_sums(self) -> Tensor:
        shape = (self._heads_at_once, self._tasks.blocks.shape[1], 2, self._budget.block, self._q.shape[2])
        return self._q.new_empty(shape, dtype=torch.float32)

    def for_tasks(self, kernel: Any, tiles: Tiles, heads: range, **tensors: Tensor) -> None:
        kernel[(self._tasks.blocks.shape[1], len(heads))](
            **tensors, Q=self._q, K=self._k, V=self._v, STARTS=self._starts, TABLE=self._table,
            TASK_BOUNDS=self._tasks.bounds, TASK_BLOCKS=self._tasks.blocks, blocks=len(self._starts), g0=heads.start,
            scale=self._q.shape[2] ** -0.5, BLOCK=self._budget.block, TASK_PAIRS=TASK_PAIRS,
            PRECISION=dot_precision(self._q.dtype), **self._head, **self._rows, **tiles._asdict(),
        )  # fmt: skip

    def add_parts(self, heads: range, **tensors: Tensor | None) -> None:
        add_parts_kernel[(tile_count(self._pairs // self._budget.picks, MERGED_ROWS), len(heads))](
            **tensors, PICKS=self._picks, g0=heads.start, BP=next_power_of_2(self._budget.picks), ROWS=MERGED_ROWS,
            **self._head, **self._rows,
        )  # fmt: skip

    def add_sums(self, heads: range, **tensors: Tensor) -> None:
        add_sums_kernel[(len(self._starts), len(heads), 2)](
            **tensors, STARTS=self._starts, TASK_BOUNDS=self._tasks.bounds, tasks=self._tasks.blocks.shape[1],
            g0=heads.start, BLOCK=self._budget.block, **self._head,
        )  # fmt: skip


def _tiles(q: Tensor) -> tuple[Tiles, Tiles]:
    gpu, head_bytes = gpu_of(q.device), max(128, padded(q.shape[2])) * q.itemsize
    is_hopper = gpu.shared_bytes >= HOPPER_SHARED_BYTES and not gpu.has_tensor_memory
    return HOPPER_TILES if is_hopper and head_bytes == 256 else (SMALL_TILES[head_bytes],) * 2
