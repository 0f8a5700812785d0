# mypy: allow-untyped-defs
"""`chunks.carry` in Triton. Each value of a state is a recurrence of its own, so one document has many programs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gpu import next_power_of_2, tile_count
from .chunks import Chunks

TILE = 256  # values of a state, for one warp
STAGES = 12  # A step is one multiplication, so its loads must be prefetched far ahead.


@triton.jit
def carry_chunks_kernel(
    STATES, TOTALS, RATES, START, FINAL, FIRSTS,
    R: tl.constexpr, C: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr, STAGES: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Runs `S' = S + (exp(total rate) - 1) S + own` over one document's chunks, for BR rows of the state `[R, C]`."""
    TILES: tl.constexpr = (R + BR - 1) // BR
    document = (tl.program_id(0) // TILES).to(tl.int64)
    rows, columns = tl.program_id(0) % TILES * BR + tl.arange(0, BR)[:, None], tl.arange(0, BC)[None, :]
    at, inside = rows * C + columns, (rows < R) & (columns < C)
    first, end = tl.load(FIRSTS + document), tl.load(FIRSTS + document + 1)
    S = tl.zeros((BR, BC), tl.float32)
    if START is not None:
        S = tl.load(START + document * (R * C) + at, inside, 0.0)
    if RATES is not None:
        rates = tl.load(RATES + at, inside, 0.0)
    for turn in tl.range(0, end - first, num_stages=STAGES):
        chunk = (end - 1 - turn if REVERSE else first + turn).to(tl.int64)
        own = tl.load(STATES + chunk * (R * C) + at, inside, 0.0)
        x = tl.load(TOTALS + chunk * R + rows, rows < R, 0.0)
        if RATES is not None:
            x = x * rates
        tl.store(STATES + chunk * (R * C) + at, S.to(STATES.dtype.element_ty), inside)
        small = tl.maximum(x, -0.1)
        series = small + small * small * (1 / 2 + small * (1 / 6 + small * (1 / 24 + small / 120)))
        S = tl.where(tl.abs(x) < 0.1, S + series * S, tl.exp(x) * S) + own.to(tl.float32)
    tl.store(FINAL + document * (R * C) + at, S, inside)


def carry(
    states: Tensor, totals: Tensor, rates: Tensor | None, start: Tensor | None, chunks: Chunks, reverse: bool
) -> Tensor:
    """Does the work of `chunks.carry` on the current device. Tensors are contiguous, and all but the states fp32."""
    _, R, C = states.shape
    final = states.new_empty(len(chunks.firsts) - 1, R, C, dtype=torch.float32)
    BC = next_power_of_2(C)
    BR = max(1, TILE // BC)
    carry_chunks_kernel[(len(final) * tile_count(R, BR),)](
        STATES=states, TOTALS=totals, RATES=rates, START=start, FINAL=final, FIRSTS=chunks.firsts,
        R=R, C=C, BR=BR, BC=BC, STAGES=STAGES, REVERSE=reverse, num_warps=1,
    )  # fmt: skip
    return final
