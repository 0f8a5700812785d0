"""Launch settings of the attention kernels: a small table instead of autotuning, so that a first call is quick."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from ..gpu import HOPPER_SHARED_BYTES, gpu_of, tile_count

MAX_HEAD_SIZE = 256
# Triton miscompiles some tile shapes on Hopper, so every (K, V) runs as one of these, which the GPU tests cover.
SHAPES = ((16, 16), (16, 32), (32, 32), (64, 64), (128, 64), (128, 128), (256, 128), (256, 256))
LARGEST_CHUNK = 64  # Every chunk size in the table divides this.
SHORT_SPAN = 1024  # A span of fewer tokens would spend most of its time loading and storing its state.
# SiLU's derivative lies between -0.1 and 1.1, and is stored in one byte as `slope * SLOPE_STEPS + SLOPE_ZERO`.
SLOPE_STEPS = 200
SLOPE_ZERO = 25


class Setting(NamedTuple):
    key_tile: int
    value_tile: int
    chunk: int
    warps: int
    stages: int


sweep_override: ContextVar[Setting | None] = ContextVar("sweep_override", default=None)


@contextmanager
def override_sweep(setting: Setting | None) -> Iterator[None]:
    """Gives this thread's calls within it, and their backward passes, `setting` in place of the table's."""
    token = sweep_override.set(setting)
    try:
        yield
    finally:
        sweep_override.reset(token)


def tile_shape(K: int, V: int) -> tuple[int, int]:
    """Returns the first of SHAPES that holds a state `[K, V]`."""
    return next(shape for shape in SHAPES if shape[0] >= K and shape[1] >= V)


def fuses_silu(K: int, dtype: torch.dtype) -> bool:
    """Returns whether the kernels apply SiLU themselves. In bf16 that is tuned and tested for the presets' shape."""
    return dtype != torch.bfloat16 or 64 < K <= 128


def sweep_setting(K: int, V: int, dtype: torch.dtype, shared_bytes: int, transposed: bool) -> Setting:
    """Chooses `sweep_kernel`'s tiles. A program holds all rows of the state and `value_tile` columns."""
    if (override := sweep_override.get()) is not None:
        return override
    if transposed:
        BV, BK = tile_shape(V, K)
    else:
        BK, BV = tile_shape(K, V)
    if dtype != torch.bfloat16:  # fp32 operands
        return Setting(key_tile=BK, value_tile=min(BV, 32), chunk=16 if BK > 64 else 32, warps=4, stages=1)
    if shared_bytes < HOPPER_SHARED_BYTES:
        warps = 8 if BK > 128 else 4
        return Setting(key_tile=BK, value_tile=min(BV, 64), chunk=32 if BK > 64 else 64, warps=warps, stages=2)
    warps = 8 if BV >= 128 or BK > 128 else 4
    return Setting(key_tile=BK, value_tile=min(BV, 128), chunk=32 if BK > 128 else 64, warps=warps, stages=3)


def fold_setting(K: int, V: int, dtype: torch.dtype, silu: bool) -> Setting:
    """Chooses `fold_kernel`'s tiles. A program holds one tile of the state."""
    BK, BV = tile_shape(K, V)
    if dtype != torch.bfloat16:
        return Setting(key_tile=min(BK, 64), value_tile=min(BV, 32), chunk=32, warps=4, stages=2)
    if silu and BK >= 128 and BV >= 128:
        return Setting(key_tile=128, value_tile=128, chunk=32, warps=8, stages=4)
    return Setting(key_tile=min(BK, 128), value_tile=min(BV, 128), chunk=64, warps=4, stages=3)


def fold_horizon(dtype: torch.dtype) -> int:
    """Returns n such that chunks decayed below 2^-n are skipped: 24 bits past bf16's precision, or fp32's range."""
    return 32 if dtype == torch.bfloat16 else 126


def chunk_settings(K: int, V: int, dtype: torch.dtype) -> tuple[Setting, Setting]:
    """Chooses the tiles for a per-token decay: for the sweeps that store states, and for `chunk_backward_kernel`."""
    BK, BV = tile_shape(K, V)
    if dtype != torch.bfloat16:
        storing = Setting(key_tile=BK, value_tile=min(BV, 32), chunk=32, warps=4, stages=1)
        gradient = Setting(key_tile=min(BK, 32), value_tile=min(BV, 32), chunk=32, warps=4, stages=1)
    else:
        storing = Setting(key_tile=BK, value_tile=min(BV, 64), chunk=64, warps=4, stages=2 if BK > 128 else 3)
        gradient = Setting(key_tile=64, value_tile=128 if BV > 64 else 64, chunk=64, warps=4, stages=2)
    return storing, gradient


@functools.cache
def span_count(H: int, device: torch.device) -> int:
    """Returns the number of spans that makes two waves of programs, or more if a tenth of the GPU would be idle."""
    slots = gpu_of(device).multiprocessors
    for waves in range(2, 6):
        spans = waves * slots // H
        if spans * H >= 0.9 * waves * slots:
            break
    return max(spans, 1)


def span_length(total: int, spans: int) -> int:
    """Returns the tokens in each span, in whole chunks. If the spans would be short, half as many are used."""
    if total < spans * SHORT_SPAN:
        spans = max(1, spans // 2)
    return max(1, tile_count(total, spans * LARGEST_CHUNK)) * LARGEST_CHUNK
