# mypy: allow-untyped-defs
"""The Triton kernels of `likeliest`. One program would read a row too slowly, so each first takes a block of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..overlap_triton import overlapped, start_next, wait_for_earlier

BLOCK = 1024


@triton.jit
def block_peaks_kernel(LOGITS, BAN, PEAKS, TOKENS, VOCAB: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Finds a block's largest value and its first token. NaN counts as infinity."""
    start_next(OVERLAP)
    wait_for_earlier(OVERLAP)
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(LOGITS + row * VOCAB + ids, ids < VOCAB, -float("inf")) + tl.load(BAN + ids, ids < VOCAB, 0.0)
    peak, place = tl.max(tl.where(x == x, x, float("inf")), 0, return_indices=True)
    tl.store(PEAKS + row * tl.num_programs(1) + block, peak)
    tl.store(TOKENS + row * tl.num_programs(1) + block, block * BLOCK + place)


@triton.jit
def row_peak_kernel(
    PEAKS, TOKENS, OUT, BLOCKS: tl.constexpr, B: tl.constexpr, NOT_FINITE: tl.constexpr, OVERLAP: tl.constexpr
):
    """Chooses the token of a row's first block that has the largest value."""
    start_next(OVERLAP)
    wait_for_earlier(OVERLAP)
    row, at = tl.program_id(0), tl.arange(0, B)
    peaks = tl.load(PEAKS + row * BLOCKS + at, at < BLOCKS, -float("inf"))
    peak, token = tl.max(peaks), tl.load(TOKENS + row * BLOCKS + at, at < BLOCKS, 0)
    first = tl.min(tl.where((peaks == peak) & (at < BLOCKS), token, 2**31 - 1))
    tl.store(OUT + row, tl.where(tl.abs(peak) < float("inf"), first, NOT_FINITE).to(tl.int64))


def launch(logits: Tensor, ban: Tensor, not_finite: int) -> Tensor:
    rows, vocab = logits.shape
    blocks = tile_count(vocab, BLOCK)
    of_blocks = {"PEAKS": logits.new_empty(rows, blocks), "TOKENS": logits.new_empty(rows, blocks, dtype=torch.int32)}
    out = logits.new_empty(rows, dtype=torch.int64)
    with on_device_of(logits):
        block_peaks_kernel[(rows, blocks)](
            LOGITS=logits, BAN=ban, **of_blocks, VOCAB=vocab, BLOCK=BLOCK, **overlapped()
        )
        row_peak_kernel[(rows,)](
            **of_blocks, OUT=out, BLOCKS=blocks, B=next_power_of_2(blocks), NOT_FINITE=not_finite, num_warps=1,
            **overlapped(),
        )  # fmt: skip
    return out
