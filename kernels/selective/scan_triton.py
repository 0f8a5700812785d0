# mypy: allow-untyped-defs
"""The Triton kernels of the selective scan. A program holds the states of some channels in registers, for one chunk.

They take and give what `chunked.py` does, and all their tensors are contiguous. A token past its chunk's end has a step
of 0, which leaves a state as it is.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..recurrence.chunks import Chunks
from ..recurrence.chunks_triton import carry
from ..tiles_triton import LOG2E

RUN = tl.constexpr(8)  # tokens that are unrolled. The backward pass holds the states of one run
FORWARD_VALUES = 512  # of a state, in a program. Each program is one warp, so that no sum needs a barrier
BACKWARD_VALUES = 256
BACKWARD_CHANNELS = 128  # that a program goes through. Each program has its own part of the gradients of B and C


@triton.jit
def load_token(X, token, exists, at, D: tl.constexpr):
    return tl.load(X + token * D + at, exists & (at < D), 0.0).to(tl.float32)


@triton.jit
def advance(h, rates, U, STEP, B, token, exists, c, n, D: tl.constexpr, N: tl.constexpr):
    """Returns the state after one token, and that token's step. `rates` is `A log2(e)`."""
    step = load_token(STEP, token, exists, c, D)
    written = (step * load_token(U, token, exists, c, D))[:, None] * load_token(B, token, exists, n, N)[None, :]
    return tl.exp2(step[:, None] * rates) * h + written, step


@triton.jit
def selective_kernel(
    U, STEP, A, B, C, STATES, TOTALS, Y, STARTS, LENGTHS,
    D: tl.constexpr, N: tl.constexpr, BD: tl.constexpr, BN: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    """Scans one chunk for BD channels.

    MODE "own"        Writes the state from a start of zero, and the sum of the steps.
    MODE "outputs"    Writes Y, from the state that enters.
    MODE "reverse"    As "own" backward in time: the gradient of the entering state, from that of Y.
    """
    TILES: tl.constexpr = (D + BD - 1) // BD
    chunk = (tl.program_id(0) // TILES).to(tl.int64)
    c = tl.program_id(0) % TILES * BD + tl.arange(0, BD)
    n = tl.arange(0, BN)
    at, inside = c[:, None] * N + n[None, :], (c[:, None] < D) & (n[None, :] < N)
    start, length = tl.load(STARTS + chunk).to(tl.int64), tl.load(LENGTHS + chunk)
    rates = tl.load(A + at, inside, 0.0) * LOG2E
    h = tl.zeros((BD, BN), tl.float32)
    if MODE == "outputs":
        h = tl.load(STATES + chunk * (D * N) + at, inside, 0.0)
    total = tl.zeros((BD,), tl.float32)
    for first in range(0, length, RUN):
        for s in tl.static_range(RUN):
            exists = first + s < length
            if MODE == "reverse":
                token = start + length - 1 - first - s
                step = load_token(STEP, token, exists, c, D)
                h += load_token(Y, token, exists, c, D)[:, None] * load_token(C, token, exists, n, N)[None, :]
                h *= tl.exp2(step[:, None] * rates)
            else:
                token = start + first + s
                h, step = advance(h, rates, U, STEP, B, token, exists, c, n, D, N)
            total += step
            if MODE == "outputs":
                y = tl.sum(h * load_token(C, token, exists, n, N)[None, :], 1)
                tl.store(Y + token * D + c, y.to(Y.dtype.element_ty), exists & (c < D))
    if MODE != "outputs":
        tl.store(STATES + chunk * (D * N) + at, h, inside)
        tl.store(TOTALS + chunk * D + c, total, c < D)


@triton.jit
def selective_backward_kernel(
    U, STEP, A, B, C, STATES, D_STATES, DY, DU, D_STEP, DB, DC, STARTS, LENGTHS,
    D: tl.constexpr, N: tl.constexpr, BD: tl.constexpr, BN: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Computes one chunk's gradients for CHANNELS channels, BD at a time. Those of A overwrite D_STATES.

    It takes the runs from the last to the first, and computes the states of each from the one that enters the chunk.
    DB and DC are `[tokens, parts, N]`. A part is added to by one program alone, so the order of a sum is fixed.
    """
    PARTS: tl.constexpr = (D + CHANNELS - 1) // CHANNELS
    chunk, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    n = tl.arange(0, BN)
    start, length = tl.load(STARTS + chunk).to(tl.int64), tl.load(LENGTHS + chunk)
    runs = tl.cdiv(length, RUN)
    for channel in range(part * CHANNELS, tl.minimum((part + 1) * CHANNELS, D), BD):
        c = channel + tl.arange(0, BD)
        at, inside = c[:, None] * N + n[None, :], (c[:, None] < D) & (n[None, :] < N)
        rates = tl.load(A + at, inside, 0.0) * LOG2E
        dh = tl.load(D_STATES + chunk * (D * N) + at, inside, 0.0)
        dA = tl.zeros((BD, BN), tl.float32)
        for turn in range(runs):
            first = (runs - 1 - turn) * RUN
            h = tl.load(STATES + chunk * (D * N) + at, inside, 0.0)
            for earlier in range(0, first, RUN):
                for s in tl.static_range(RUN):
                    h, _ = advance(h, rates, U, STEP, B, start + earlier + s, earlier < first, c, n, D, N)
            states = (h,)  # type: tuple
            for s in tl.static_range(RUN):
                h, _ = advance(h, rates, U, STEP, B, start + first + s, first + s < length, c, n, D, N)
                states = states + (h,)  # noqa: RUF005  (Triton cannot unpack a tuple)

            for s in tl.static_range(RUN - 1, -1, -1):
                token, exists = start + first + s, first + s < length
                u, step = load_token(U, token, exists, c, D), load_token(STEP, token, exists, c, D)
                dy = load_token(DY, token, exists, c, D)[:, None]
                dh += dy * load_token(C, token, exists, n, N)[None, :]
                own = (token * PARTS + part) * N + n
                tl.atomic_add(DC + own, tl.sum(dy * states[s + 1], 0), exists & (n < N), sem="relaxed")
                tl.atomic_add(DB + own, tl.sum((step * u)[:, None] * dh, 0), exists & (n < N), sem="relaxed")
                d_written = tl.sum(dh * load_token(B, token, exists, n, N)[None, :], 1)
                dh *= tl.exp2(step[:, None] * rates)
                d_log_decay = dh * states[s]
                dA += d_log_decay * step[:, None]
                d_step = d_written * u + tl.sum(d_log_decay * rates, 1) * (1 / LOG2E)
                tl.store(DU + token * D + c, (d_written * step).to(DU.dtype.element_ty), exists & (c < D))
                tl.store(D_STEP + token * D + c, d_step.to(D_STEP.dtype.element_ty), exists & (c < D))
        tl.store(D_STATES + chunk * (D * N) + at, dA, inside)


def forward(
    u: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, initial: Tensor | None, chunks: Chunks
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs, each document's final state, and the state that enters each chunk."""
    shared = _arguments(u, step, A, B, C, chunks)
    y = u.new_empty(u.shape)
    with on_device_of(u):
        entering, final = _carried(shared, "own", y, initial, chunks)
        _scan(shared, "outputs", entering, None, y)
    return y, final, entering


def backward(
    u: Tensor,
    step: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    entering: Tensor,
    chunks: Chunks,
    dy: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    """Returns the gradients of u, the step, A, B, C and the initial states."""
    shared = _arguments(u, step, A, B, C, chunks)
    parts = tile_count(len(A), BACKWARD_CHANNELS)
    du, d_step = u.new_empty(u.shape), step.new_empty(step.shape)
    dB, dC = (A.new_zeros(len(u), parts, A.shape[1]) for _ in range(2))
    with on_device_of(u):
        d_states, d_initial = _carried(shared, "reverse", dy, d_final, chunks)
        selective_backward_kernel[(len(entering) * parts,)](
            STATES=entering, D_STATES=d_states, DY=dy, DU=du, D_STEP=d_step, DB=dB, DC=dC,
            BD=min(max(1, BACKWARD_VALUES // shared["BN"]), BACKWARD_CHANNELS), CHANNELS=BACKWARD_CHANNELS, **shared,
        )  # fmt: skip
    return [du, d_step, d_states.sum(0), dB.sum(1).to(B.dtype), dC.sum(1).to(C.dtype), d_initial]


def _arguments(u: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, chunks: Chunks) -> dict[str, Any]:
    D, N = A.shape
    return {
        "U": u, "STEP": step, "A": A, "B": B, "C": C, "STARTS": chunks.starts, "LENGTHS": chunks.lengths,
        "D": D, "N": N, "BN": next_power_of_2(N), "num_warps": 1,
    }  # fmt: skip


def _carried(
    shared: dict[str, Any], mode: str, y: Tensor, start: Tensor | None, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    """Returns the state that enters each chunk in the mode's direction of time, and each document's last."""
    A = shared["A"]
    states, totals = A.new_empty(len(chunks.starts), *A.shape), A.new_empty(len(chunks.starts), len(A))
    _scan(shared, mode, states, totals, y)
    return states, carry(states, totals, A, start, chunks, reverse=mode == "reverse")


def _scan(shared: dict[str, Any], mode: str, states: Tensor, totals: Tensor | None, y: Tensor) -> None:
    channels = max(1, FORWARD_VALUES // shared["BN"])
    grid = (len(states) * tile_count(shared["D"], channels),)
    selective_kernel[grid](STATES=states, TOTALS=totals, Y=y, BD=channels, MODE=mode, **shared)
