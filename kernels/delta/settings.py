"""Chooses the launch settings of the delta rule's kernels, and allocates the buffers whose shapes follow from them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..gpu import HOPPER_SHARED_BYTES, gpu_of, padded, tile_count

MAX_HEAD_SIZE = 256
GATE_ROWS = 8  # `gates_triton.py` names the rows.
SHORT_SPAN = 256  # A span of fewer tokens would spend most of its time loading and storing its state.
SPLIT_COST = 1.4  # Judged by their matmuls, sweeps take this many times as long if documents cross between spans.


class Setting(NamedTuple):
    key_tile: int
    value_tile: int
    warps: int
    stages: int


class Settings(NamedTuple):
    chunk: int
    sweep: Setting  # A program holds all rows of the state, and `value_tile` of its columns.
    gradient: Setting  # A program holds `value_tile` columns, and takes the key channels `key_tile` at a time.
    channel_gradient: Setting  # With a decay per channel, it is the other way round.
    # These cap a thread's registers, so that more programs fit on a multiprocessor: three at 168, and four at 128.
    prepare_registers: int | None = None  # for `prepare_kernel` and `scores_kernel`
    operand_registers: int | None = None  # for `operands_kernel`


def choose_settings(K: int, V: int, dtype: torch.dtype, shared_bytes: int, has_tensor_memory: bool = False) -> Settings:
    """Chooses the tiles for heads of these sizes.

    Triton miscompiles some bf16 tiles on Hopper, such as both gradient kernels with 32 key channels at a time. So bf16
    uses only a few tested tiles, and a small head runs in a larger tile.
    """
    if dtype != torch.bfloat16:  # The operands are in fp32.
        BK = padded(K)
        BV = min(padded(V), 32)
        sweep = Setting(key_tile=BK, value_tile=BV, warps=4, stages=1)
        gradient = Setting(key_tile=min(BK, 32), value_tile=BV, warps=4, stages=1)
        return Settings(chunk=16 if BK > 64 else 32, sweep=sweep, gradient=gradient, channel_gradient=gradient)
    # The accumulators of the larger tiles do not fit in tensor memory, and Triton keeps these small ones out of it.
    if shared_bytes < HOPPER_SHARED_BYTES or has_tensor_memory or K > 128:
        sweep = Setting(key_tile=128 if K <= 128 else 256, value_tile=32, warps=4, stages=2 if K <= 128 else 1)
        gradient = Setting(key_tile=64, value_tile=128, warps=4, stages=1)
        return Settings(chunk=32, sweep=sweep, gradient=gradient, channel_gradient=gradient)
    sweep = Setting(key_tile=128, value_tile=128 if V > 64 else 64, warps=8 if V > 64 else 4, stages=2)
    gradient = Setting(key_tile=64, value_tile=128, warps=4, stages=2)
    channel_gradient = Setting(key_tile=64, value_tile=64, warps=4, stages=2)
    return Settings(64, sweep, gradient, channel_gradient, prepare_registers=168, operand_registers=128)


def settings_for(k: Tensor, v: Tensor) -> Settings:
    gpu = gpu_of(k.device)
    return choose_settings(int(k.shape[2]), int(v.shape[2]), k.dtype, gpu.shared_bytes, gpu.has_tensor_memory)


def span_count(k: Tensor, v: Tensor) -> int:
    """Returns the most spans into which the tokens are cut."""
    return _filling_spans(_programs_per_span(k, v), gpu_of(k.device).multiprocessors)


def span_length(k: Tensor, v: Tensor, documents: int) -> int:
    """Returns how many tokens a span has. Any length gives correct results, and this only chooses a fast one.

    The CPU does not know where documents start. If they could all have one length, as the rows of a batch do, and
    whole ones fill the GPU well enough, a span is a multiple of that length, so that none crosses into the next.
    """
    total = len(k)
    even = max(SHORT_SPAN, tile_count(total, span_count(k, v)))
    if total == 0 or total % documents:
        return even
    row = total // documents
    whole = tile_count(even, row) * row

    def duration(span: int) -> int:
        return span * tile_count(tile_count(total, span) * _programs_per_span(k, v), gpu_of(k.device).multiprocessors)

    return whole if duration(whole) <= SPLIT_COST * duration(even) else even


def _programs_per_span(k: Tensor, v: Tensor) -> int:
    return int(v.shape[1]) * tile_count(int(v.shape[2]), settings_for(k, v).sweep.value_tile)


@functools.cache
def _filling_spans(programs_per_span: int, multiprocessors: int) -> int:
    """Returns the number of spans that makes one wave of programs, or more if a tenth of the GPU would be idle."""
    for waves in range(1, 6):
        spans = waves * multiprocessors // programs_per_span
        if spans * programs_per_span >= 0.9 * waves * multiprocessors:
            break
    return max(spans, 1)


class Kept(NamedTuple):
    """The buffers that the forward pass fills for the backward pass. A *slot* holds one chunk, or none."""

    chunks: Tensor  # int32 [slots, 2]: each chunk's first token and its end
    gates: Tensor  # fp32 [slots, H, GATE_ROWS, C]
    W: Tensor  # [slots, H, C, C], without its diagonal
    P: Tensor  # [slots, H, C, C]
    transitions: Tensor  # fp32 [spans, H, K, K]: each span's M, if `crossed`
    crossed: Tensor  # int32 [spans, H]: whether anything of a state that enters the span leaves it again
    U: Tensor  # [N, H, V], or empty if no gradients are wanted
    states: Tensor  # [slots, H, V, K]: the transposed state that enters each chunk, or empty like U


def empty_kept(k: Tensor, v: Tensor, cu_seqlens: Tensor, want_gradients: bool) -> Kept:
    total, H, V = v.shape
    K = k.shape[2]
    C = settings_for(k, v).chunk
    slots = total // C + cu_seqlens.shape[0] - 1  # Each document can end in a partial chunk.
    spans = span_count(k, v)
    operand = torch.bfloat16 if v.dtype == torch.bfloat16 else torch.float32
    return Kept(
        chunks=v.new_empty((slots, 2), dtype=torch.int32),
        gates=v.new_empty((slots, H, GATE_ROWS, C), dtype=torch.float32),
        W=v.new_empty((slots, H, C, C), dtype=operand),
        P=v.new_empty((slots, H, C, C), dtype=operand),
        transitions=v.new_empty((spans, H, K, K), dtype=torch.float32),
        crossed=v.new_empty((spans, H), dtype=torch.int32),
        U=v.new_empty((total, H, V) if want_gradients else (0,), dtype=operand),
        states=v.new_empty((slots, H, V, K) if want_gradients else (0,), dtype=operand),
    )
