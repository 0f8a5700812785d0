# mypy: allow-untyped-defs
"""Attention over a ring in two launches, which read only the places that are in use.

Programs split a head's cached keys, so that one long sequence fills the GPU. The second launch merges their parts
with the new token, and only then writes that into the ring.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import gpu_of, next_power_of_2, tile_count
from ..overlap_triton import overlapped, start_next, wait_for_earlier

KEY_TILE = 32
MOST_PARTS = 64
PROGRAMS_PER_MULTIPROCESSOR = 4
HIDDEN = tl.constexpr(-1e30)  # a score that has no weight beside any other, and gives no NaN beside itself


@triton.jit
def ring_parts_kernel(
    Q, RING, POSITIONS, SUMS, MAXIMA, TOTALS, q_row, q_head, size, scale,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BT: tl.constexpr, PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes `m = max s`, `sum exp(s - m)` and `sum exp(s - m) v` for one part of a head's earlier keys."""
    start_next(OVERLAP)
    wait_for_earlier(OVERLAP)
    head, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    b, h = head // H, head % H
    channels = tl.arange(0, BD)
    q = scale * tl.load(Q + b * q_row + h * q_head + channels, channels < D, 0.0).to(tl.float32)
    position = tl.load(POSITIONS + b)
    expired = (position % size).to(tl.int32)  # the place that the new token takes
    used = tl.minimum(position, size).to(tl.int32)
    share = tl.cdiv(used, PARTS * BT) * BT
    end = tl.minimum((part + 1) * share, used)
    KEYS = RING + (b * size * 2 * G + h // (H // G)) * D

    maximum = tl.full((), HIDDEN, tl.float32)
    total = tl.zeros((), tl.float32)
    weighted = tl.zeros((BD,), tl.float32)
    for start in range(part * share, end, BT):
        places = start + tl.arange(0, BT)
        visible = (places < end) & (places != expired)
        at = places[:, None].to(tl.int64) * (2 * G * D) + channels[None, :]
        inside = visible[:, None] & (channels[None, :] < D)
        k = tl.load(KEYS + at, inside, 0.0)
        v = tl.load(KEYS + G * D + at, inside, 0.0)
        scores = tl.where(visible, tl.sum(k.to(tl.float32) * q[None, :], 1), HIDDEN)
        raised = tl.maximum(maximum, tl.max(scores))
        weights = tl.where(visible, tl.exp(scores - raised), 0.0)
        shrink = tl.exp(maximum - raised)
        total = shrink * total + tl.sum(weights)
        weighted = shrink * weighted + tl.sum(weights[:, None] * v.to(tl.float32), 0)
        maximum = raised
    tl.store(MAXIMA + head * PARTS + part, maximum)
    tl.store(TOTALS + head * PARTS + part, total)
    tl.store(SUMS + (head * PARTS + part) * BD + channels, weighted)


@triton.jit
def ring_merge_kernel(
    Q, K, V, RING, POSITIONS, SUMS, MAXIMA, TOTALS, O, q_row, q_head, k_row, k_head, v_row, v_head, size, scale,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Merges the parts into one head's output. The first head of each group stores the new key and value."""
    start_next(OVERLAP)
    wait_for_earlier(OVERLAP)
    head = tl.program_id(0).to(tl.int64)
    b, h = head // H, head % H
    g = h // (H // G)
    channels = tl.arange(0, BD)
    q = scale * tl.load(Q + b * q_row + h * q_head + channels, channels < D, 0.0).to(tl.float32)
    k = tl.load(K + b * k_row + g * k_head + channels, channels < D, 0.0)
    v = tl.load(V + b * v_row + g * v_head + channels, channels < D, 0.0)
    score = tl.sum(q * k.to(tl.float32))

    parts = head * PARTS + tl.arange(0, PARTS)
    maxima = tl.load(MAXIMA + parts)
    maximum = tl.maximum(score, tl.max(maxima))
    shrinks, own = tl.exp(maxima - maximum), tl.exp(score - maximum)
    total = own + tl.sum(shrinks * tl.load(TOTALS + parts))
    weighted = own * v.to(tl.float32) + tl.sum(shrinks[:, None] * tl.load(SUMS + parts[:, None] * BD + channels), 0)
    tl.store(O + head * D + channels, (weighted / total).to(O.dtype.element_ty), channels < D)

    if h % (H // G) == 0:
        KEY = RING + ((b * size + tl.load(POSITIONS + b) % size) * 2 * G + g) * D
        tl.store(KEY + channels, k.to(RING.dtype.element_ty), channels < D)
        tl.store(KEY + G * D + channels, v.to(RING.dtype.element_ty), channels < D)


def launch(q: Tensor, k: Tensor, v: Tensor, ring: Tensor, positions: Tensor) -> Tensor:
    """Returns the outputs `[B, H, D]`. The ring is contiguous."""
    B, H, D = q.shape
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    size, width = ring.shape[1], next_power_of_2(D)
    to_fill_the_gpu = tile_count(PROGRAMS_PER_MULTIPROCESSOR * gpu_of(q.device).multiprocessors, B * H)
    parts = next_power_of_2(min(to_fill_the_gpu, tile_count(size, KEY_TILE), MOST_PARTS))
    maxima, totals = (q.new_empty(B * H, parts, dtype=torch.float32) for _ in range(2))
    shared = {
        "Q": q, "q_row": q.stride(0), "q_head": q.stride(1), "scale": D**-0.5,
        "RING": ring, "POSITIONS": positions.contiguous(), "size": size,
        "SUMS": maxima.new_empty(B * H, parts, width), "MAXIMA": maxima, "TOTALS": totals,
        "H": H, "G": k.shape[1], "D": D, "BD": width, "PARTS": parts,
    }  # fmt: skip
    o = q.new_empty(q.shape)
    with on_device_of(q):
        shared |= overlapped()
        ring_parts_kernel[(B * H, parts)](**shared, BT=KEY_TILE)
        ring_merge_kernel[(B * H,)](
            **shared, K=k, k_row=k.stride(0), k_head=k.stride(1), V=v, v_row=v.stride(0), v_head=v.stride(1), O=o
        )
    return o
