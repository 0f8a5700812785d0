# mypy: allow-untyped-defs
"""The Triton kernel of a decoding step. It reads the state once and writes it once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import gpu_of, next_power_of_2, tile_count
from ..overlap_triton import overlapped, prefetch, start_next, wait_for_earlier

TILE = 4096  # state values in a program
FEW_PROGRAMS = 64  # Below this many, the tiles are halved.
WARPS = 4
OVERLAPPED_PROGRAMS = 4  # for each multiprocessor


@triton.jit
def load_vector(X, at, size, SILU: tl.constexpr):
    x = tl.load(X + at, at < size, 0.0).to(tl.float32)
    if SILU:
        x = x * tl.sigmoid(x)
    return x


@triton.jit
def prefetch_state(STATE, rows, first, DK: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr, OVERLAP: tl.constexpr):
    """Prefetches BV columns of one head's state, by one value in each 32 bytes."""
    columns = tl.minimum(first + tl.arange(0, (BV + 7) // 8) * 8, DV - 1)
    prefetch(STATE + tl.minimum(rows, DK - 1)[:, None] * DV + columns[None, :], OVERLAP)


@triton.jit
def step_kernel(
    Q, K, V, LOG_DECAY, STATE, O, NEXT,
    q_row, q_head, k_row, k_head, v_row, v_head, g_row, g_head, g_channel,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, SILU: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes `S' = S + ((a - 1) S + k^T v)` and `o = q S'`, for BV columns of one head's state `[DK, DV]`."""
    start_next(OVERLAP)
    head = tl.program_id(0).to(tl.int64)
    b, h = head // H, head % H
    rows = tl.arange(0, BK)
    columns = tl.program_id(1) * BV + tl.arange(0, BV)
    LOG_DECAY += b * g_row + h * g_head
    prefetch(LOG_DECAY + tl.minimum(rows, DK - 1) * g_channel, OVERLAP)
    prefetch_state(STATE + head * (DK * DV), rows, tl.program_id(1) * BV, DK, DV, BV, OVERLAP)
    wait_for_earlier(OVERLAP)

    at = head * (DK * DV) + rows[:, None] * DV + columns[None, :]
    inside = (rows[:, None] < DK) & (columns[None, :] < DV)
    S = tl.load(STATE + at, inside, 0.0)
    g = tl.load(LOG_DECAY + rows * g_channel, rows < DK, 0.0).to(tl.float32)
    v = load_vector(V + b * v_row + h * v_head, columns, DV, SILU)
    both = tl.where(tl.arange(0, 2)[None, :] == 0, Q + b * q_row + h * q_head, K + b * k_row + h * k_head)
    q, k = tl.split(load_vector(both, rows[:, None], DK, SILU))  # Triton would finish one load before it starts another

    # Near a = 1, exp(g) - 1 would lose the precision of a slow decay, so its Taylor series is used.
    x = tl.maximum(g, -0.125)
    series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    decay_minus_1 = tl.where(g > -0.125, series, tl.exp(g) - 1)

    S += decay_minus_1[:, None] * S + k[:, None] * v[None, :]
    tl.store(NEXT + at, S, inside)
    tl.store(O + head * DV + columns, tl.sum(q[:, None] * S, 0).to(O.dtype.element_ty), columns < DV)


def overlapped_if_small(state: Tensor) -> dict[str, bool]:
    """Returns the launch arguments that let a decoding step start while the kernel before it still runs.

    They turn that off for a state that fills the GPU several times over, because such a step is faster without it.
    """
    return overlapped(state.numel() <= OVERLAPPED_PROGRAMS * gpu_of(state.device).multiprocessors * TILE)


def launch(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, state: Tensor, silu: bool, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the next states. `log_decay` is `[B, 1, H, K]`, and `state` is contiguous."""
    B, H, K, V = state.shape
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    o = v.new_empty(v.shape)
    next_state = state if overwrite else torch.empty_like(state)
    key_tile = next_power_of_2(K)
    tile = TILE // 2 if B * H * K * V < FEW_PROGRAMS * TILE else TILE
    value_tile = min(next_power_of_2(V), max(8, tile // key_tile))
    with on_device_of(q):
        step_kernel[(B * H, tile_count(V, value_tile))](
            Q=q, q_row=q.stride(0), q_head=q.stride(2),
            K=k, k_row=k.stride(0), k_head=k.stride(2),
            V=v, v_row=v.stride(0), v_head=v.stride(2),
            LOG_DECAY=log_decay, g_row=log_decay.stride(0), g_head=log_decay.stride(2), g_channel=log_decay.stride(3),
            STATE=state, O=o, NEXT=next_state,
            H=H, DK=K, DV=V, BK=key_tile, BV=value_tile, SILU=silu, num_warps=WARPS, **overlapped_if_small(state),
        )  # fmt: skip
    return o, next_state
