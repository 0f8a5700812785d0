# mypy: allow-untyped-defs
"""The Triton kernel of the linear scan. A run of steps is the pair (keep, own) of the map `h -> keep h + own`."""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import HOPPER_SHARED_BYTES, gpu_of, tile_count
from ..tiles_triton import SIZES


class Tile(NamedTuple):
    """`runs` runs of `steps` steps each."""

    steps: int
    runs: int
    channels: int
    warps: int
    stages: int


# By the bytes of a value. A tile's row is a cache line: narrower ones lose bandwidth.
TILES = {
    2: Tile(steps=8, runs=16, channels=64, warps=4, stages=4),
    4: Tile(steps=8, runs=16, channels=32, warps=4, stages=3),
}
WAVES = 2  # programs for each multiprocessor, when time is cut into spans
SHORT_TILES = 4  # a row of up to this many tiles is quicker in one span


@triton.jit
def _compose(keep_first, own_first, keep, own):
    """Composes the pairs of two consecutive runs of tokens."""
    return keep * keep_first, keep * own_first + own


@triton.jit
def _compose_lagging(keep_first, own_first, _keep, _own, keep, own, keep_before, own_before):
    """Composes two runs as `_compose` does, and also a second pair that leaves out the last run."""
    return keep * keep_first, keep * own_first + own, keep_before * keep_first, keep_before * own_first + own_before


@triton.jit
def _last(x):
    """Returns the last row of x."""
    index = tl.arange(0, x.shape[0])[:, None]
    return tl.sum(tl.where(index == x.shape[0] - 1, x, 0.0), 0)


@triton.jit(do_not_specialize=SIZES)
def scan_kernel(
    A, B, START, OUT, KEEP, H, H0, DA,
    total, span, spans,
    D: tl.constexpr, STEPS: tl.constexpr, RUNS: tl.constexpr, BD: tl.constexpr, STAGES: tl.constexpr,
    MODE: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Scans one span of one row for BD channels, a tile at a time.

    A thread composes the steps of its run in registers, so only one pair for each run passes between threads.

    MODE "states"      Writes every step's result to OUT, from START.
    MODE "gradients"   Also writes to DA the result times `h_{t-1}`, which it reads from H and H0.
    MODE "pairs"       Writes only the whole span's pair, to KEEP and OUT.

    With REVERSE, for the backward pass, time runs backward and step t takes `a_{t+1}`.
    """
    BLOCKS: tl.constexpr = (D + BD - 1) // BD
    NEXT: tl.constexpr = -D if REVERSE else D  # from one step's values to the next's
    slot = (tl.program_id(0) // BLOCKS).to(tl.int64)
    c = tl.program_id(0) % BLOCKS * BD + tl.arange(0, BD)
    row = slot // spans
    lo = (slot % spans * span).to(tl.int32)
    hi = tl.minimum(lo + span, total)
    r = tl.arange(0, RUNS)[:, None] * STEPS
    h = tl.zeros([BD], tl.float32)
    kept = tl.full([BD], 1.0, tl.float32)
    inside = (c < D)[None, :]
    if MODE != "pairs":
        h += tl.load(START + slot * D + c, c < D, other=0.0)
    if MODE == "gradients":
        h0 = tl.load(H0 + row * D + c[None, :], inside).to(tl.float32)
    for first in tl.range(lo, hi, STEPS * RUNS, num_stages=STAGES):
        at = (row * total + (total - 1 - first if REVERSE else first)) * D + (r * NEXT + c[None, :])

        # Within each run, the pair from its start to each of its steps.
        keeps, owns = (), ()  # type: tuple, tuple
        for s in tl.static_range(STEPS):
            real = (first + r + s < hi) & inside
            has_a = real & (first + r + s > 0) if REVERSE else real
            a = tl.load(A + at + (s - REVERSE) * NEXT, has_a, other=0.0).to(tl.float32)
            a = tl.where(has_a, a, 1.0)
            b = tl.load(B + at + s * NEXT, real, other=0.0).to(tl.float32)
            if s > 0:
                a, b = _compose(keeps[s - 1], owns[s - 1], a, b)
            keeps, owns = keeps + (a,), owns + (b,)  # noqa: RUF005  (Triton cannot unpack a tuple)

        # Between the runs, the state that enters each, and the one that leaves the tile.
        pairs = (keeps[STEPS - 1], owns[STEPS - 1], tl.full([RUNS, BD], 1.0, tl.float32), tl.zeros_like(owns[0]))
        keep, own, keep_before, own_before = tl.associative_scan(pairs, 0, _compose_lagging)
        entering = keep_before * h[None, :] + own_before
        h = _last(keep * h[None, :] + own)
        if MODE == "pairs":
            kept *= _last(keep)
        else:
            for s in tl.static_range(STEPS):
                real = (first + r + s < hi) & inside
                result = keeps[s] * entering + owns[s]
                tl.store(OUT + at + s * NEXT, result.to(OUT.dtype.element_ty), real)
                if MODE == "gradients":
                    has_h = first + r + s < total - 1
                    earlier = tl.load(H + at + (s + 1) * NEXT, real & has_h, other=0.0).to(tl.float32)
                    tl.store(DA + at + s * NEXT, (result * tl.where(has_h, earlier, h0)).to(DA.dtype.element_ty), real)
    if MODE == "pairs":
        tl.store(KEEP + slot * D + c, kept, c < D)
        tl.store(OUT + slot * D + c, h, c < D)


def forward(a: Tensor, b: Tensor, h0: Tensor) -> Tensor:
    """Returns all states h. Every tensor is contiguous."""
    h = torch.empty_like(b)
    with on_device_of(b):
        scan = _Scan(a, b, reverse=False)
        scan.launch("states", start=scan.span_starts(h0), out=h)
    return h


def backward(a: Tensor, h: Tensor, h0: Tensor, dh: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of a and b. Every tensor is contiguous."""
    da = torch.empty_like(a)
    db = torch.empty_like(dh)
    with on_device_of(dh):
        scan = _Scan(a, dh, reverse=True)
        scan.launch("gradients", start=scan.span_starts(torch.zeros_like(h0)), out=db, h=h, h0=h0, da=da)
    return da, db


class _Scan:
    """One scan over `[rows, total, D]`. If its rows and channels leave most of the GPU idle, it is cut into spans."""

    def __init__(self, a: Tensor, b: Tensor, reverse: bool) -> None:
        self.a = a
        self.b = b
        self.reverse = reverse
        rows, total, D = b.shape
        multiprocessors, shared_bytes, _ = gpu_of(b.device)
        self.tile = TILES[max(a.element_size(), b.element_size())]
        self.stages = self.tile.stages if shared_bytes >= HOPPER_SHARED_BYTES else 2
        self.programs_per_span = rows * tile_count(D, self.tile.channels)

        tile_length = self.tile.steps * self.tile.runs
        short_row = SHORT_TILES * tile_length
        wanted_spans = 1
        if 0 < 2 * self.programs_per_span <= multiprocessors and total > short_row:
            # The spans' pairs make a short row, so that their own scan is not cut again.
            wanted_spans = min(WAVES * multiprocessors // self.programs_per_span, short_row)
        self.span = max(1, tile_count(total, wanted_spans * tile_length)) * tile_length
        self.spans = tile_count(total, self.span)

    def span_starts(self, start: Tensor) -> Tensor:
        """Returns the state that enters each span, from the one that enters each row: a scan of the spans' pairs."""
        if self.spans <= 1:
            return start
        rows, _, D = self.b.shape
        keep = self.b.new_empty((rows, self.spans, D), dtype=torch.float32)
        own = torch.empty_like(keep)
        self.launch("pairs", keep=keep, out=own)
        leaving = forward(keep, own, start)
        return torch.cat([start[:, None].float(), leaving[:, :-1]], 1)

    def launch(
        self,
        mode: Literal["states", "gradients", "pairs"],
        *,
        out: Tensor,
        start: Tensor | None = None,
        keep: Tensor | None = None,
        h: Tensor | None = None,
        h0: Tensor | None = None,
        da: Tensor | None = None,
    ) -> None:
        """Runs `scan_kernel`, whose docstring says which tensors each mode takes."""
        _, total, D = self.b.shape
        scan_kernel[(self.programs_per_span * self.spans,)](
            MODE=mode, REVERSE=self.reverse,
            A=self.a, B=self.b, START=start, OUT=out, KEEP=keep, H=h, H0=h0, DA=da,
            total=total, span=self.span, spans=self.spans, D=D,
            STEPS=self.tile.steps, RUNS=self.tile.runs, BD=self.tile.channels,
            STAGES=self.stages, num_warps=self.tile.warps,
        )  # fmt: skip
