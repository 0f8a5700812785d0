# mypy: allow-untyped-defs
"""The Triton kernel that gives the gradients of the delta rule with a decay for each key channel.

`passes.py` has the formulas, `channel_blocks_triton.py` the blocks, and `tiles_triton.py` the shared names.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched
from ..tiles_triton import load_tile, store_tile
from .channel_blocks_triton import (
    FROM_ANCHOR,
    TO_END,
    block_count,
    load_log2_decays,
    load_step,
    marked_sums,
    only_block,
    stepped,
)
from .forget_gate_triton import gate_gradients
from .gates_triton import BETA, K_FACTOR, Q_FACTOR, ROWS, load_gate


@relaunched
@triton.jit
def channel_gradient_kernel(
    Q, K, V, LOG_DECAY, LOG_RATE, BIAS, DO, U, DR, STATES, D_STATES, CHUNKS, GATES, DECAYS,
    MARKS, LEVELS, STEPS, D_Q, D_K, D_V, D_LOG_DECAY, D_BETA, D_GATE,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, v_token: tl.constexpr, v_head,
    g_token: tl.constexpr, g_head, do_token: tl.constexpr, do_head,
    H: tl.constexpr, G: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    SLICE: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    FLOOR: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes the gradients of SLICE key channels of one chunk and head, and those channels' part of d beta.

    The norms of q and k count as constants, and V is None for weighted values, as in `gradient_kernel`. With a forget
    gate, D_GATE `[slots, H, 2, K]` gets the chunk's parts of the gradients of its bias and of `log_rate`.

    `d_sums` is the gradient of log c. A pair of tokens adds a term to it at the later token and subtracts that at the
    earlier one. Both come from the same rounded operands, so they cancel in the sum that gives `d log a`.

    Some tiles are read or computed twice, because the registers cannot hold them in between.
    """
    SLICES: tl.constexpr = (DK + SLICE - 1) // SLICE
    block, part = (tl.program_id(0) // SLICES).to(tl.int64), tl.program_id(0) % SLICES
    lo, hi = tl.load(CHUNKS + block // H * 2), tl.load(CHUNKS + block // H * 2 + 1)
    if lo == hi:  # The slot holds no chunk.
        return
    h = block % H
    t = lo.to(tl.int64)
    head = t * H + h  # This indexes the chunk's first token in a tensor `[N, H, ...]`.
    r = tl.arange(0, C)
    ck = part * SLICE + tl.arange(0, SLICE)
    real = lo + r < hi
    Q += t * q_token + h // (H // G) * q_head
    K += t * k_token + h // (H // G) * k_head
    LOG_DECAY += t * g_token + h * g_head
    GATES += block * (ROWS * C)
    OPERAND: tl.constexpr = U.dtype.element_ty
    beta = load_gate(GATES, BETA, C)[:, None]
    STEPS += block * (C * DK)
    level = tl.load(LEVELS + tl.program_id(0))
    count = block_count(hi - lo, level)
    g = load_log2_decays(LOG_DECAY, LOG_RATE, BIAS, g_token, real, h, ck, DK, FLOOR)

    # These are the gradients of P and A, and of what each query and each key reads from S.
    d_scores = tl.zeros([C, C], tl.float32)
    d_overlaps = tl.zeros([C, C], tl.float32)
    d_queries = tl.zeros([C, SLICE], tl.float32)
    d_erasers = tl.zeros([C, SLICE], tl.float32)
    d_beta = tl.zeros([C], tl.float32)
    for first in tl.range(0, DV, BV, num_stages=STAGES, disable_licm=True):
        cv = first + tl.arange(0, BV)
        do = load_tile(DO + t * do_token + h * do_head, r, do_token, real, cv, DV)
        u = load_tile(U + head * DV, r, H * DV, real, cv, DV)
        dr = load_tile(DR + head * DV, r, H * DV, real, cv, DV)
        S = load_tile(STATES + block * (DK * DV), cv, DK, cv < DV, ck, DK)
        d_scores = tl.dot(do, tl.trans(u), d_scores, input_precision=PRECISION)
        d_overlaps = tl.dot(dr, tl.trans(u), d_overlaps, input_precision=PRECISION)
        d_queries = tl.dot(do, S, d_queries, input_precision=PRECISION)
        d_erasers = tl.dot(dr, S, d_erasers, input_precision=PRECISION)
        if V is not None:
            takes_turn = real & (first // BV % SLICES == part)  # The chunk's programs share the values' channels.
            store_tile(D_V + head * DV, r, H * DV, takes_turn, cv, DV, dr * beta)
            v = load_tile(V + t * v_token + h * v_head, r, v_token, takes_turn, cv, DV)
            d_beta += tl.sum(dr.to(tl.float32) * v, 1)
    q_factor, k_factor = load_gate(GATES, Q_FACTOR, C)[:, None], load_gate(GATES, K_FACTOR, C)
    below = r[:, None] > r[None, :]
    d_scores *= k_factor[None, :]
    d_own = tl.sum(tl.where(r[:, None] == r[None, :], d_scores, 0.0), 1)[:, None] * q_factor
    d_scores = tl.where(below, d_scores, 0.0).to(OPERAND)
    d_overlaps = tl.where(below, d_overlaps * k_factor[None, :], 0.0).to(OPERAND)
    k_factor = k_factor[:, None]

    # Each token reads S and then the earlier blocks in turn, and what it has read so far takes each step with it.
    x = marked_sums(MARKS, FROM_ANCHOR + 2 * level, g, PRECISION)
    keys = _rounded(load_tile(K, r, k_token, real, ck, DK) * tl.exp2(-x), OPERAND).to(OPERAND)
    for b in tl.range(count, num_stages=1, disable_licm=True):
        step = load_step(STEPS, b, count, ck, DK)
        of_block = only_block(keys, b, level)
        d_queries = tl.dot(d_scores, of_block, stepped(d_queries, step, r >> level >= b), input_precision=PRECISION)
        d_erasers = tl.dot(d_overlaps, of_block, stepped(d_erasers, step, r >> level >= b), input_precision=PRECISION)

    q = load_tile(Q, r, q_token, real, ck, DK)
    k = load_tile(K, r, k_token, real, ck, DK)
    later = tl.exp2(x)
    queries = _rounded(q * (later * q_factor), OPERAND)
    d_sums = d_queries * queries
    store_tile(D_Q + head * DK, r, H * DK, real, ck, DK, d_queries * (later * q_factor) + d_own * k)
    erasers = _rounded(k * later * -(beta * k_factor), OPERAND)
    d_sums += d_erasers * erasers
    d_erasers *= later
    d_beta -= tl.sum(d_erasers * k * k_factor, 1)
    tl.store(D_BETA + (head + r * H) * SLICES + part, d_beta, real)
    dk = d_own * q - d_erasers * (beta * k_factor)

    # Each key is read by the later blocks, which this loop takes from the last one back.
    d_keys = tl.zeros([C, SLICE], tl.float32)
    d_scores, d_overlaps = tl.trans(d_scores), tl.trans(d_overlaps)
    queries, erasers = queries.to(OPERAND), erasers.to(OPERAND)
    for done in tl.range(count, num_stages=1, disable_licm=True):
        b = count - 1 - done
        d_keys = stepped(d_keys, load_step(STEPS, b + 1, count, ck, DK), r >> level <= b)
        d_keys = tl.dot(d_scores, only_block(queries, b, level), d_keys, input_precision=PRECISION)
        d_keys = tl.dot(d_overlaps, only_block(erasers, b, level), d_keys, input_precision=PRECISION)
    k = load_tile(K, r, k_token, real, ck, DK)
    earlier = tl.exp2(-marked_sums(MARKS, FROM_ANCHOR + 2 * level, g, PRECISION))
    dk += d_keys * earlier
    d_sums -= d_keys * _rounded(k * earlier, OPERAND)

    # These are the terms of dS. Each token's decay acts on all of S, and on what the tokens before it have written.
    d_written = tl.zeros([C, SLICE], tl.float32)
    dg = tl.zeros([C, SLICE], tl.float32)
    for first in tl.range(0, DV, BV, num_stages=STAGES, disable_licm=True):
        cv = first + tl.arange(0, BV)
        u = load_tile(U + head * DV, r, H * DV, real, cv, DV)
        S = load_tile(STATES + block * (DK * DV), cv, DK, cv < DV, ck, DK)
        dS = load_tile(D_STATES + block * (DK * DV), cv, DK, cv < DV, ck, DK)
        d_written = tl.dot(u, dS, d_written, input_precision=PRECISION)
        dg = tl.dot(tl.full([C, BV], 1, OPERAND), S * dS, dg, input_precision="ieee")
    d_written *= tl.exp2(marked_sums(MARKS, TO_END, g, PRECISION)) * k_factor
    store_tile(D_K + head * DK, r, H * DK, real, ck, DK, dk + d_written)
    dg *= tl.load(DECAYS + block * (2 * DK) + ck, ck < DK, other=0.0)[None, :]
    dg = tl.dot(below.to(OPERAND), (d_written * k).to(OPERAND), dg, input_precision="ieee")
    dg = _add_sums_from_each_token_on(d_sums, dg, OPERAND)
    if LOG_RATE is not None:
        logits = load_tile(LOG_DECAY, r, g_token, real, ck, DK).to(tl.float32)
        dg, d_log_rate = gate_gradients(
            logits, tl.where(real[:, None], dg, 0.0), LOG_RATE, BIAS, h, ck[None, :], DK, FLOOR
        )
        tl.store(D_GATE + block * (2 * DK) + ck, tl.sum(dg, 0), ck < DK)
        tl.store(D_GATE + block * (2 * DK) + DK + ck, tl.sum(d_log_rate, 0), ck < DK)
    store_tile(D_LOG_DECAY + head * DK, r, H * DK, real, ck, DK, dg)


@triton.jit
def _rounded(x, OPERAND: tl.constexpr):
    """Rounds x to the operands' precision and keeps it in fp32, without the GPU's slow scalar conversions."""
    if tl.bfloat16 == OPERAND:
        return ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    else:
        return x


@triton.jit
def _add_sums_from_each_token_on(x, total, OPERAND: tl.constexpr):
    """Adds a reversed cumulative sum. Its terms cancel, so tensor cores take each as a rounded part and a rest."""
    r = tl.arange(0, x.shape[0])
    ones = (r[:, None] <= r[None, :]).to(OPERAND)
    if tl.bfloat16 == OPERAND:
        rounded = _rounded(x, OPERAND)
        return tl.dot(ones, (x - rounded).to(OPERAND), tl.dot(ones, rounded.to(OPERAND), total))
    else:
        return tl.dot(ones, x, total, input_precision="ieee")
