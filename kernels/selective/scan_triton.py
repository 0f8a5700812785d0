# mypy: allow-untyped-defs
"""The Triton kernels of the selective scan. A program holds the states of some channels in registers, for one chunk.

They take and give what `chunked.py` does, and all their tensors are contiguous. The exponentials limit their speed, so
the backward pass computes no state twice: it goes through a chunk once in each direction and keeps no token's state.
With `w_t = step_t u_t B_t`, the gradient of `log a_t` is `l_t = dh_t a_t h_{t-1}`, and

    l_t = l_{t+1} + dy_t C_t a_t h_{t-1} - a_{t+1} dh_{t+1} w_t

The second term needs only the states, and the third only their gradients. The gradient of A is carried in forward mode,
because this running sum would lose it where the decay is strong.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..recurrence.chunks import Chunks
from ..recurrence.chunks_triton import carry
from ..tiles_triton import LOG2E

VALUES = 1024  # of a state, in a program. Each program is one warp, so that no sum needs a barrier
STAGES = 4  # tokens whose inputs are being loaded
CHANNELS_PER_STATE = 4  # a part of the gradients of B and C sums over this many times N channels


@triton.jit
def load_token(X, token, at, D: tl.constexpr):
    return tl.load(X + token * D + at, at < D, 0.0).to(tl.float32)


@triton.jit
def state_tile(first, D: tl.constexpr, N: tl.constexpr, BD: tl.constexpr, BN: tl.constexpr):
    """Returns the channels and the states of a tile `[BD, BN]`, its offsets in `[D, N]`, and which of them exist."""
    c, n = first + tl.arange(0, BD), tl.arange(0, BN)
    return c, n, c[:, None] * N + n[None, :], (c[:, None] < D) & (n[None, :] < N)


@triton.jit
def selective_kernel(
    U, STEP, A, B, C, STATES, TOTALS, Y, STARTS, LENGTHS,
    D: tl.constexpr, N: tl.constexpr, BD: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Scans one chunk for BD channels.

    With Y, it starts from STATES and writes Y. Without, it starts from zero and writes STATES and the steps' TOTALS.
    """
    TILES: tl.constexpr = (D + BD - 1) // BD
    chunk = (tl.program_id(0) // TILES).to(tl.int64)
    c, n, at, inside = state_tile(tl.program_id(0) % TILES * BD, D, N, BD, BN)
    start = tl.load(STARTS + chunk).to(tl.int64)
    rates = tl.load(A + at, inside, 0.0) * LOG2E
    h = tl.zeros((BD, BN), tl.float32)
    if Y is not None:
        h = tl.load(STATES + chunk * (D * N) + at, inside, 0.0)
    total = tl.zeros((BD,), tl.float32)
    for t in tl.range(0, tl.load(LENGTHS + chunk), num_stages=STAGES):
        token = start + t
        u, step = load_token(U, token, c, D), load_token(STEP, token, c, D)
        h = tl.exp2(step[:, None] * rates) * h + (step * u)[:, None] * load_token(B, token, n, N)[None, :]
        total += step
        if Y is not None:
            y = tl.sum(h * load_token(C, token, n, N)[None, :], 1)
            tl.store(Y + token * D + c, y.to(Y.dtype.element_ty), c < D)
    if Y is None:
        tl.store(STATES + chunk * (D * N) + at, h, inside)
        tl.store(TOTALS + chunk * D + c, total, c < D)


@triton.jit
def selective_replay_kernel(
    U, STEP, A, B, C, ENTERING, LEAVING, D_STATES, TOTALS, DY, READS, DC, STARTS, LENGTHS,
    D: tl.constexpr, N: tl.constexpr, BD: tl.constexpr, BN: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes one chunk's states again for CHANNELS channels, BD at a time, and the gradients that need only those.

    It writes the state that is LEAVING, the gradient of the ENTERING one from this chunk's own outputs, the steps'
    TOTALS, `READS_t = sum_n log2(e) A dy_t C_t a_t h_{t-1}`, and one part of DC, which is `[tokens, parts, N]`. A part
    is added to by one program alone, so the order of a sum is fixed.
    """
    PARTS: tl.constexpr = (D + CHANNELS - 1) // CHANNELS
    chunk, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    start, length = tl.load(STARTS + chunk).to(tl.int64), tl.load(LENGTHS + chunk)
    for tile in range(CHANNELS // BD):
        c, n, at, inside = state_tile(part * CHANNELS + tile * BD, D, N, BD, BN)
        rates = tl.load(A + at, inside, 0.0) * LOG2E
        h = tl.load(ENTERING + chunk * (D * N) + at, inside, 0.0)
        decay = tl.full((BD, BN), 1.0, tl.float32)  # since the chunk's start
        d_entering = tl.zeros((BD, BN), tl.float32)
        total = tl.zeros((BD,), tl.float32)
        for t in tl.range(0, length, num_stages=STAGES):
            token = start + t
            u, step, dy = load_token(U, token, c, D), load_token(STEP, token, c, D), load_token(DY, token, c, D)
            a = tl.exp2(step[:, None] * rates)
            read = dy[:, None] * load_token(C, token, n, N)[None, :]
            decay *= a
            d_entering += decay * read
            total += step
            h *= a
            tl.store(READS + token * D + c, tl.sum(read * h * rates, 1), c < D)
            h += (step * u)[:, None] * load_token(B, token, n, N)[None, :]
            tl.atomic_add(DC + (token * PARTS + part) * N + n, tl.sum(dy[:, None] * h, 0), n < N, sem="relaxed")
        tl.store(LEAVING + chunk * (D * N) + at, h, inside)
        tl.store(D_STATES + chunk * (D * N) + at, d_entering, inside)
        tl.store(TOTALS + chunk * D + c, total, c < D)


@triton.jit
def selective_backward_kernel(
    U, STEP, A, B, C, ENTERING, LEAVING, D_STATES, DY, READS, DU, D_STEP, DB, STARTS, LENGTHS,
    D: tl.constexpr, N: tl.constexpr, BD: tl.constexpr, BN: tl.constexpr, CHANNELS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Runs the states' gradients back through one chunk, from D_STATES, which the gradients of A then overwrite.

    Its channels and its part of DB are those of `selective_replay_kernel`.
    """
    PARTS: tl.constexpr = (D + CHANNELS - 1) // CHANNELS
    chunk, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    start, length = tl.load(STARTS + chunk).to(tl.int64), tl.load(LENGTHS + chunk)
    for tile in range(CHANNELS // BD):
        c, n, at, inside = state_tile(part * CHANNELS + tile * BD, D, N, BD, BN)
        rates = tl.load(A + at, inside, 0.0) * LOG2E
        dh = tl.load(D_STATES + chunk * (D * N) + at, inside, 0.0)
        through_decay = tl.sum(dh * tl.load(LEAVING + chunk * (D * N) + at, inside, 0.0) * rates, 1)  # of l_t
        dh_by_A = tl.zeros((BD, BN), tl.float32)  # the derivative of dh by the A of this chunk's later tokens
        dA = tl.zeros((BD, BN), tl.float32)
        for t in tl.range(0, length, num_stages=STAGES):
            token = start + length - 1 - t
            u, step, dy = load_token(U, token, c, D), load_token(STEP, token, c, D), load_token(DY, token, c, D)
            b, written = load_token(B, token, n, N)[None, :], step * u
            through_decay += load_token(READS, token, c, D) - written * tl.sum(dh * b * rates, 1)
            dA += dh_by_A * b * written[:, None]
            dh += dy[:, None] * load_token(C, token, n, N)[None, :]
            d_written = tl.sum(dh * b, 1)
            d_step = d_written * u + through_decay * (1 / LOG2E)
            tl.store(DU + token * D + c, (d_written * step).to(DU.dtype.element_ty), c < D)
            tl.store(D_STEP + token * D + c, d_step.to(D_STEP.dtype.element_ty), c < D)
            tl.atomic_add(DB + (token * PARTS + part) * N + n, tl.sum(written[:, None] * dh, 0), n < N, sem="relaxed")
            a = tl.exp2(step[:, None] * rates)
            dh_by_A = a * (dh_by_A + step[:, None] * dh)
            dh *= a
        dA += dh_by_A * tl.load(ENTERING + chunk * (D * N) + at, inside, 0.0)
        tl.store(D_STATES + chunk * (D * N) + at, dA, inside)


def forward(
    u: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, initial: Tensor | None, chunks: Chunks
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs, each document's final state, and the state that enters each chunk."""
    shared = _arguments(u, step, A, B, C, chunks)
    y = u.new_empty(u.shape)
    entering, totals = A.new_empty(len(chunks.starts), *A.shape), A.new_empty(len(chunks.starts), len(A))
    grid = (len(entering) * tile_count(len(A), shared["BD"]),)
    with on_device_of(u):
        selective_kernel[grid](STATES=entering, TOTALS=totals, Y=None, **shared)
        final = carry(entering, totals, A, initial, chunks, reverse=False)
        selective_kernel[grid](STATES=entering, TOTALS=None, Y=y, **shared)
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
    channels = max(shared["BD"], min(CHANNELS_PER_STATE * shared["BN"], next_power_of_2(len(A))))
    parts = tile_count(len(A), channels)
    du, d_step, reads = u.new_empty(u.shape), step.new_empty(step.shape), A.new_empty(u.shape)
    dB, dC = (A.new_zeros(len(u), parts, A.shape[1]) for _ in range(2))
    leaving, d_states = torch.empty_like(entering), torch.empty_like(entering)
    totals = A.new_empty(len(entering), len(A))
    shared |= {
        "ENTERING": entering, "LEAVING": leaving, "D_STATES": d_states, "DY": dy, "READS": reads, "CHANNELS": channels,
    }  # fmt: skip
    grid = (len(entering) * parts,)
    with on_device_of(u):
        selective_replay_kernel[grid](TOTALS=totals, DC=dC, **shared)
        d_initial = carry(d_states, totals, A, d_final, chunks, reverse=True)
        selective_backward_kernel[grid](DU=du, D_STEP=d_step, DB=dB, **shared)
    return [du, d_step, d_states.sum(0), dB.sum(1).to(B.dtype), dC.sum(1).to(C.dtype), d_initial]


def _arguments(u: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, chunks: Chunks) -> dict[str, Any]:
    """B and C are widened, because Triton prefetches only loads of at least 4 bytes for each thread."""
    D, N = A.shape
    BN = next_power_of_2(N)
    return {
        "U": u, "STEP": step, "A": A, "B": B.float(), "C": C.float(), "STARTS": chunks.starts,
        "LENGTHS": chunks.lengths, "D": D, "N": N, "BD": VALUES // BN, "BN": BN, "STAGES": STAGES, "num_warps": 1,
    }  # fmt: skip
