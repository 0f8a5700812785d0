# mypy: allow-untyped-defs
"""The Triton kernels that prepare the chunks of the delta rule with a decay for each key channel.

A decay per channel cannot be applied after a matmul over the channels. So the sweeps read three *operands* in place
of q and k, each `[N, H, K]`, and a chunk's DECAYS `[2, K]`, which are c_last and `c_last - 1`:

    READING = c Q          ERASING = -beta c K          WRITING = (c_last / c) K

LEVELS `[slots, H, slices]` and STEPS `[slots, H, C, K]` describe the blocks of `channel_blocks_triton.py`. None of all
these is saved for the backward pass, which computes them again.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched
from ..tiles_triton import LOG2E, expm1, load_tile, store_tile
from .channel_blocks_triton import (
    BETWEEN_ANCHORS,
    FROM_ANCHOR,
    FROM_START,
    TO_END,
    block_count,
    choose_level,
    load_log2_decays,
    load_step,
    marked_sums,
    only_block,
    stepped,
)
from .gates_triton import BETA, K_FACTOR, LOG2_DECAY, Q_FACTOR, ROWS, WHOLE, store_gate
from .prepare_triton import factors_of_squares, norm_factors, store_inverse


@relaunched
@triton.jit
def operands_kernel(
    Q, K, LOG_DECAY, LOG_RATE, BIAS, BETAS, CHUNKS, MARKS, READING, ERASING, WRITING, DECAYS, LEVELS, STEPS,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, g_token: tl.constexpr, g_head, scale,
    H: tl.constexpr, G: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, SLICE: tl.constexpr, C: tl.constexpr,
    FLOOR: tl.constexpr, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes the operands, the DECAYS, the level and the steps for SLICE key channels of one chunk and head."""
    SLICES: tl.constexpr = (DK + SLICE - 1) // SLICE
    block = (tl.program_id(0) // SLICES).to(tl.int64)
    lo, hi = tl.load(CHUNKS + block // H * 2), tl.load(CHUNKS + block // H * 2 + 1)
    if lo == hi:  # The slot holds no chunk.
        return
    h = block % H
    t = lo.to(tl.int64)
    r = tl.arange(0, C)
    ck = tl.program_id(0) % SLICES * SLICE + tl.arange(0, SLICE)
    real = lo + r < hi
    Q += t * q_token + h // (H // G) * q_head
    K += t * k_token + h // (H // G) * k_head
    q = load_tile(Q, r, q_token, real, ck, DK)
    k = load_tile(K, r, k_token, real, ck, DK)
    beta = tl.load(BETAS + (t + r) * H + h, real, other=0.0)
    g = load_log2_decays(LOG_DECAY + t * g_token + h * g_head, LOG_RATE, BIAS, g_token, real, h, ck, DK, FLOOR)
    whole = tl.arange(0, BK)
    q_factor, k_factor, _ = norm_factors(
        load_tile(Q, r, q_token, real, whole, DK), load_tile(K, r, k_token, real, whole, DK), scale, NORMALIZE
    )

    total = tl.sum(g, 0)
    tl.store(DECAYS + block * (2 * DK) + ck, tl.exp2(total), ck < DK)
    tl.store(DECAYS + block * (2 * DK) + DK + ck, expm1(total * (1 / LOG2E)), ck < DK)
    level = choose_level(g, k.dtype)
    tl.store(LEVELS + tl.program_id(0), level)

    rows = (t * H + h) * DK
    c = tl.exp2(marked_sums(MARKS, FROM_START, g, PRECISION))
    store_tile(READING + rows, r, H * DK, real, ck, DK, q * (c * q_factor[:, None]))
    store_tile(ERASING + rows, r, H * DK, real, ck, DK, k * (c * -(beta * k_factor)[:, None]))
    to_end = tl.exp2(marked_sums(MARKS, TO_END, g, PRECISION))
    store_tile(WRITING + rows, r, H * DK, real, ck, DK, k * (to_end * k_factor[:, None]))
    steps = tl.exp2(marked_sums(MARKS, BETWEEN_ANCHORS + 2 * level, g, PRECISION))
    store_tile(STEPS + block * (C * DK), r, DK, r < block_count(hi - lo, level), ck, DK, steps)


@relaunched
@triton.jit
def scores_kernel(
    Q, K, LOG_DECAY, LOG_RATE, BIAS, BETAS, CHUNKS, MARKS, LEVELS, STEPS, GATES, W, P, LONGEST, SLOWEST,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, g_token: tl.constexpr, g_head, scale,
    H: tl.constexpr, G: tl.constexpr, DK: tl.constexpr, SLICE: tl.constexpr, C: tl.constexpr,
    FLOOR: tl.constexpr, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Does the work of `prepare_kernel` for one chunk and head, except for the gates that the operands replace.

    SLOWEST `[N, H]` gets each token's highest `log2 a`, or a positive value if one is invalid, for `check_kernel`.
    """
    SLICES: tl.constexpr = (DK + SLICE - 1) // SLICE
    block = tl.program_id(0).to(tl.int64)
    lo, hi = tl.load(CHUNKS + block // H * 2), tl.load(CHUNKS + block // H * 2 + 1)
    if lo == hi:
        tl.store(LONGEST + block, 0.0)
        return
    h = block % H
    t = lo.to(tl.int64)
    r = tl.arange(0, C)
    real = lo + r < hi
    Q += t * q_token + h // (H // G) * q_head
    K += t * k_token + h // (H // G) * k_head
    beta = tl.load(BETAS + (t + r) * H + h, real, other=0.0)
    own = tl.zeros([C], tl.float32)  # A token's score with itself has no decay, and needs no rounded factors.
    q_squares = tl.zeros([C], tl.float32)
    k_squares = tl.zeros([C], tl.float32)

    OPERAND: tl.constexpr = W.dtype.element_ty
    # The entries above the diagonal may overflow, and are dropped.
    scores = tl.zeros([C, C], tl.float32)
    overlaps = tl.zeros([C, C], tl.float32)
    slowest = tl.full([C], -float("inf"), tl.float32)
    for part in tl.range(SLICES, num_stages=1, disable_licm=True):
        ck = part * SLICE + tl.arange(0, SLICE)
        level = tl.load(LEVELS + block * SLICES + part)
        count = block_count(hi - lo, level)
        q_part = load_tile(Q, r, q_token, real, ck, DK).to(tl.float32)
        k_part = load_tile(K, r, k_token, real, ck, DK).to(tl.float32)
        own += tl.sum(q_part * k_part, 1)
        q_squares += tl.sum(q_part * q_part, 1)
        k_squares += tl.sum(k_part * k_part, 1)
        g = load_log2_decays(LOG_DECAY + t * g_token + h * g_head, LOG_RATE, BIAS, g_token, real, h, ck, DK, FLOOR)
        checked = tl.where(g <= 0, g, 1.0) if LOG_RATE is None else g
        slowest = tl.maximum(slowest, tl.max(tl.where((ck < DK)[None, :], checked, -float("inf")), 1))
        x = marked_sums(MARKS, FROM_ANCHOR + 2 * level, g, PRECISION)
        keys = (k_part * tl.exp2(-x)).to(OPERAND)
        later = tl.exp2(x)
        queries, erasers = q_part * later, k_part * later
        for done in tl.range(count, num_stages=1, disable_licm=True):
            b = count - 1 - done  # This is the block of the earlier tokens.
            step = load_step(STEPS + block * (C * DK), b + 1, count, ck, DK)
            queries = stepped(queries, step, r >> level > b)
            erasers = stepped(erasers, step, r >> level > b)
            of_block = tl.trans(only_block(keys, b, level))
            scores = tl.dot(queries.to(OPERAND), of_block, scores, input_precision=PRECISION)
            overlaps = tl.dot(erasers.to(OPERAND), of_block, overlaps, input_precision=PRECISION)

    q_factor, k_factor, longest = factors_of_squares(q_squares, k_squares, scale, NORMALIZE)
    GATES += block * (ROWS * C)
    store_gate(GATES, BETA, C, beta)
    store_gate(GATES, Q_FACTOR, C, q_factor)
    store_gate(GATES, K_FACTOR, C, k_factor)
    tl.store(LONGEST + block, longest)
    # Erasing moves the state between channels, so only each token's slowest decay bounds what is left of it.
    slowest = slowest if LOG_RATE is None else tl.where(slowest < 0, slowest, 0.0)
    tl.store(GATES + WHOLE * C + LOG2_DECAY, tl.sum(slowest))
    tl.store(SLOWEST + (t + r) * H + h, slowest, real)
    square = block * (C * C) + (r[:, None] * C + r[None, :])
    scores = tl.where(r[:, None] > r[None, :], scores, tl.where(r[:, None] == r[None, :], own[:, None], 0.0))
    tl.store(P + square, (scores * q_factor[:, None] * k_factor[None, :]).to(OPERAND))
    store_inverse(W + square, overlaps * (beta * k_factor)[:, None] * k_factor[None, :], C, PRECISION)
