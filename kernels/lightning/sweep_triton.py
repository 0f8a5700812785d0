# mypy: allow-untyped-defs
"""The Triton kernels of Lightning Attention-2. `launcher.py` calls them.

All tokens lie on one axis, which `CU` (cu_seqlens) cuts into documents. The same axis is also cut into equal *spans*,
one per program and head, so the work per program depends on neither the batch size nor the document lengths.
Where a document crosses into the next span, its state is *carried*:

    fold_kernel    each span's local state, which is its final state if it starts from zero
    carry_kernel   a scan over the local states, which gives the state that enters each span
    sweep_kernel   the outputs of one span, chunk by chunk, with the state in registers
    pair_kernel    the sweeps for dk and dv as neighbouring programs, which share their reads in the L2 cache

With REVERSE, time runs backward and the state is the gradient dS. Forward, a token decays the state, writes and reads;
in reverse it writes, reads and decays. So the two directions exchange their read and write weights.

DECAY is `log a` for each head or, with PER_TOKEN, a *clock*: the cumulative sum of `log2 a` in fixed point. INITIAL is
each document's first state, or None for zero. `tiles_triton.py` explains the names that all kernels share.
"""

import triton
import triton.language as tl

from ..overlap_triton import start_next, wait_for_earlier
from ..relaunch import relaunched
from ..tiles_triton import (
    SIZES,
    decay_between,
    head_decays,
    load_tile,
    log2_decay,
    silu_backward,
    store_tile,
    token_decays,
)
from .settings import SLOPE_STEPS, SLOPE_ZERO

STEPS = tl.constexpr(SLOPE_STEPS)
ZERO = tl.constexpr(SLOPE_ZERO)


@triton.jit
def slope_to_store(slope):
    """Converts SiLU's derivative to a value whose integer part is the byte that stands for it."""
    return slope * STEPS + (ZERO + 0.5)


@triton.jit
def stored_slope(byte):
    """Returns the derivative of SiLU that a byte stands for."""
    return byte.to(tl.float32) * (1 / STEPS) - ZERO / STEPS


@triton.jit
def documents_ending_by(CU, documents, token):
    """Returns how many documents end at or before `token`, which is also the index of the one that holds it."""
    count = 0
    for first in range(0, documents, 1024):
        n = first + tl.arange(0, 1024)
        count += tl.sum((tl.load(CU + 1 + n, n < documents, other=2**31 - 1) <= token).to(tl.int32))
    return count


@relaunched
@triton.jit(do_not_specialize=SIZES)
def fold_kernel(
    K, V, DECAY, CU, INITIAL, CARRY, KEEP, FINAL,
    k_token: tl.constexpr, k_head, v_token: tl.constexpr, v_head,
    scale, total, span, documents,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    MODE: tl.constexpr, REVERSE: tl.constexpr, PER_TOKEN: tl.constexpr, SILU_K: tl.constexpr, SILU_V: tl.constexpr,
    HORIZON: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes the state `sum_t a^(distance from t to the edge) k_t^T v_t` of one document's tokens within one span.

    MODE "carry"   Program n takes the document that enters span n. It writes the neighbouring span's part to
                   CARRY[n], and to KEEP[n] that span's total decay, which is the factor on its incoming state.
    MODE "final"   Program n takes document n. It adds the finished CARRY, and writes the last state to FINAL[n].

    Chunks that a head's decay has taken below 2^-HORIZON are not read.
    """
    start_next(OVERLAP)
    TILES_K: tl.constexpr = (DK + BK - 1) // BK
    TILES: tl.constexpr = TILES_K * ((DV + BV - 1) // BV)
    tile = tl.program_id(0) % TILES
    slot = (tl.program_id(0) // TILES).to(tl.int64)
    n = tl.program_id(0) // TILES // H
    h = slot % H
    r = tl.arange(0, C)
    ck = tile % TILES_K * BK + tl.arange(0, BK)
    cv = tile // TILES_K * BV + tl.arange(0, BV)

    # This finds the document, and the edge at which its state is wanted.
    if MODE == "carry":
        edge = tl.minimum((n + 1 if REVERSE else n) * span, total)
        document = tl.minimum(documents_ending_by(CU, documents, edge), documents - 1)
    else:
        document = n
    start, end = tl.load(CU + document), tl.load(CU + document + 1)
    if MODE == "carry":
        reaches_edge = (start < edge) & (edge < end)
        start, end = tl.where(reaches_edge, start, edge), tl.where(reaches_edge, end, edge)
    else:
        edge = start if REVERSE else end
        reaches_edge = True

    # The document's tokens lo to hi lie in the span s, which leads up to that edge.
    if REVERSE:
        s = edge // span
        lo, hi = edge, tl.minimum(end, (s + 1) * span)
        continued = hi < end
    else:
        s = tl.maximum(edge - 1, 0) // span
        lo, hi = tl.maximum(start, s * span), edge
        continued = start < lo

    chunks = tl.cdiv(hi - lo, C)
    if PER_TOKEN:
        DECAY += h * (total + 1)
        keep = decay_between(DECAY, lo, hi)
    else:
        g = log2_decay(DECAY, h)
        from_start, to_end, _, decay_minus_1 = head_decays(g, scale, C, LATER_ROWS=REVERSE)
        keep = tl.exp2(g * (hi - lo))
        chunks = tl.minimum(chunks, (HORIZON / tl.maximum(-g * C, 1e-6)).to(tl.int32) + 1)
    S = tl.zeros([BK, BV], tl.float32)
    for i in tl.range(chunks, num_stages=STAGES):  # chunks are counted from the edge, so only the first can be partial
        t = lo + (chunks - 1 - i) * C if REVERSE else hi - (chunks - i) * C
        real = t + r < hi if REVERSE else t + r >= lo
        if PER_TOKEN:
            from_start, to_end, _, decay_minus_1 = token_decays(DECAY, t, lo, hi, scale, C, LATER_ROWS=REVERSE)
        k = load_tile(K + t.to(tl.int64) * k_token + h * k_head, r, k_token, real, ck, DK, SILU_K)
        v = load_tile(V + t.to(tl.int64) * v_token + h * v_head, r, v_token, real, cv, DV, SILU_V)
        written = v * (from_start if REVERSE else to_end)[:, None]
        S = tl.dot(tl.trans(k), written.to(v.dtype), S + S * decay_minus_1, input_precision=PRECISION)

    at = ck[:, None] * DV + cv[None, :]
    inside = (ck < DK)[:, None] & (cv < DV)[None, :]
    if INITIAL is not None:
        initial = INITIAL + (document.to(tl.int64) * H + h) * (DK * DV)
        S += keep * tl.load(initial + at, inside & reaches_edge & ~continued, other=0)
    if MODE == "carry":
        tl.store(CARRY + slot * (DK * DV) + at, S, inside)
        tl.store(KEEP + slot, tl.where(continued, keep, 0.0), tile == 0)
    else:
        S += keep * tl.load(CARRY + (s * H + h) * (DK * DV) + at, inside & continued, other=0)
        tl.store(FINAL + slot * (DK * DV) + at, S, inside)


@relaunched
@triton.jit(do_not_specialize=SIZES)
def carry_kernel(CARRY, KEEP, spans, H: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, REVERSE: tl.constexpr):
    """Computes `CARRY[s] += KEEP[s] * CARRY[s - 1]` in the direction of time, in place. CARRY is [spans, H, SIZE]."""
    h = tl.program_id(0)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    S = tl.zeros([BLOCK], tl.float32)
    for i in tl.range(spans, num_stages=8):
        slot = (spans - 1 - i if REVERSE else i) * H + h
        keep = tl.load(KEEP + slot)
        S = tl.where(keep > 0, keep * S, 0.0) + tl.load(CARRY + slot * SIZE + at, at < SIZE)
        tl.store(CARRY + slot * SIZE + at, S, (at < SIZE) & (keep > 0))


@triton.jit
def _sweep(
    program, Q, K, V, O, DERIVATIVE, O_SCALE, STATES, CHUNKS, DECAY, CU, INITIAL, CARRY,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, v_token: tl.constexpr, v_head,
    o_token: tl.constexpr, o_head, derivative_token: tl.constexpr,
    scale, total, span, documents,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    MODE: tl.constexpr, REVERSE: tl.constexpr, PER_TOKEN: tl.constexpr, TRANSPOSED: tl.constexpr,
    SILU_Q: tl.constexpr, SILU_K: tl.constexpr, SILU_V: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes BV columns of `O = ((Q K^T) * M) V + diag(read) Q S` and `S' = a^C S + K^T diag(write) V` in a span.

    Both are computed transposed, so that the state feeds the next matmul straight from registers.

    MODE "outputs"   Writes O, divided by O_SCALE unless that is None. If there is a DERIVATIVE, O is multiplied by
                     SiLU's derivative, which comes either as stored bytes or as the values before SiLU.
    MODE "states"    Writes to STATES the S^T that enters each chunk, and to CHUNKS the chunk's first and end token.
                     It touches neither Q nor O.

    TRANSPOSED: the states in CARRY and INITIAL are stored as [DV, DK].
    """
    TILES: tl.constexpr = (DV + BV - 1) // BV
    tile = program % TILES
    slot = (program // TILES).to(tl.int64)
    s = program // TILES // H
    h = slot % H
    r = tl.arange(0, C)
    ck = tl.arange(0, BK)
    cv = tile * BV + tl.arange(0, BV)
    if PER_TOKEN:
        DECAY += h * (total + 1)
    else:
        from_start, to_end, M, decay_minus_1 = head_decays(log2_decay(DECAY, h), scale, C, LATER_ROWS=REVERSE)
    if O_SCALE is not None:
        to_output = 1 / tl.load(O_SCALE)

    span_lo, span_hi = s * span, tl.minimum((s + 1) * span, total)
    first = documents_ending_by(CU, documents, span_lo)
    last = documents_ending_by(CU, documents, span_hi - 1)
    for document in tl.range(first, last + 1, disable_licm=True):  # hoisted addresses would spill registers
        start, end = tl.load(CU + document), tl.load(CU + document + 1)
        lo, hi = tl.maximum(start, span_lo), tl.minimum(end, span_hi)

        # A document that comes from another span starts from the carry, any other from its initial state or zero.
        continued = hi < end if REVERSE else start < lo
        state = CARRY + slot * (DK * DV)
        if INITIAL is not None:
            if not continued:
                state = INITIAL + h * (DK * DV) + tl.cast(document, tl.int64) * (H * DK * DV)
            continued = True
        S = tl.zeros([BV, BK], tl.float32)
        if continued:
            at = cv[:, None] * DK + ck[None, :] if TRANSPOSED else ck[None, :] * DV + cv[:, None]
            S = tl.load(state + at, (cv < DV)[:, None] & (ck < DK)[None, :], other=0.0)

        # A head's decays assume whole chunks, so a partial one comes last, where the state that it leaves is not used.
        chunks = tl.cdiv(hi - lo, C)
        origin = hi - chunks * C if REVERSE and not PER_TOKEN else lo
        for i in tl.range(chunks, num_stages=STAGES):
            t = origin + (chunks - 1 - i if REVERSE else i) * C
            real = t + r >= lo if REVERSE and not PER_TOKEN else t + r < hi
            if PER_TOKEN:
                from_start, to_end, M, decay_minus_1 = token_decays(DECAY, t, lo, hi, scale, C, LATER_ROWS=REVERSE)
            read, write = (to_end, from_start) if REVERSE else (from_start, to_end)
            token = t.to(tl.int64)
            if DERIVATIVE is not None:  # Loaded later, its bytes would be read transposed, with bank conflicts.
                x = load_tile(DERIVATIVE + token * derivative_token + h * o_head, r, derivative_token, real, cv, DV)
            k = load_tile(K + token * k_token + h * k_head, r, k_token, real, ck, DK, SILU_K)
            v = load_tile(V + token * v_token + h * v_head, r, v_token, real, cv, DV, SILU_V)
            if MODE == "states":
                chunk = token // C + document + s  # no two chunks get the same number
                store_tile(STATES + (chunk * H + h) * (DK * DV), cv, DK, cv < DV, ck, DK, S)
                tl.store(CHUNKS + 2 * chunk, t, (h == 0) & (tile == 0))
                tl.store(CHUNKS + 2 * chunk + 1, tl.minimum(t + C, hi), (h == 0) & (tile == 0))
            else:
                q = load_tile(Q + token * q_token + h * q_head, r, q_token, real, ck, DK, SILU_Q)
                o = tl.dot(S.to(q.dtype), tl.trans(q), input_precision=PRECISION) * read[None, :]
                A = (tl.dot(k, tl.trans(q), input_precision=PRECISION) * M).to(v.dtype)
                if span < 0:  # Never true. Unless it hides that A feeds a matmul, both warp groups compute all of A.
                    A += A
            # Left in flight at the end of the loop, this matmul would make ptxas serialise all of them.
            S = tl.dot(tl.trans((v * write[:, None]).to(v.dtype)), k, S + S * decay_minus_1, input_precision=PRECISION)
            if MODE == "outputs":
                o = tl.trans(tl.dot(tl.trans(v), A, o, input_precision=PRECISION))
                if DERIVATIVE is not None:
                    o = o.to(v.dtype) * stored_slope(x) if x.dtype == tl.uint8 else silu_backward(x, o)
                if O_SCALE is not None:
                    o *= to_output
                store_tile(O + token * o_token + h * o_head, r, o_token, real, cv, DV, o)


@relaunched
@triton.jit(do_not_specialize=SIZES)
def sweep_kernel(
    Q, K, V, O, DERIVATIVE, O_SCALE, STATES, CHUNKS, DECAY, CU, INITIAL, CARRY,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, v_token: tl.constexpr, v_head,
    o_token: tl.constexpr, o_head, derivative_token: tl.constexpr,
    scale, total, span, documents,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    MODE: tl.constexpr, REVERSE: tl.constexpr, PER_TOKEN: tl.constexpr, TRANSPOSED: tl.constexpr,
    SILU_Q: tl.constexpr, SILU_K: tl.constexpr, SILU_V: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Runs `_sweep`, with one program for each span, head and tile of values.

    With OVERLAP it runs beside the kernel before it, and waits for that only so that it cannot end first.
    """
    _sweep(
        tl.program_id(0), Q, K, V, O, DERIVATIVE, O_SCALE, STATES, CHUNKS, DECAY, CU, INITIAL, CARRY,
        q_token, q_head, k_token, k_head, v_token, v_head, o_token, o_head, derivative_token,
        scale, total, span, documents, H, DK, DV, BK, BV, C, MODE, REVERSE, PER_TOKEN, TRANSPOSED,
        SILU_Q, SILU_K, SILU_V, PRECISION, STAGES,
    )  # fmt: skip
    wait_for_earlier(OVERLAP)


@relaunched
@triton.jit(do_not_specialize=SIZES)
def pair_kernel(
    Q, K, V, DO, D_K, D_V, K_DERIVATIVE, V_DERIVATIVE, O_SCALE, DECAY, CU, INITIAL, CARRY,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, v_token: tl.constexpr, v_head,
    do_token: tl.constexpr, do_head, o_token: tl.constexpr, o_head, derivative_token: tl.constexpr,
    scale, total, span, documents,
    H: tl.constexpr, D: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    SILU: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Runs the reverse sweep for dv in the even programs and that for dk in the odd ones.

    Keys and values have the size D. The last spans come first, because the sweep for dq has left them in the cache.
    """
    program = (tl.num_programs(0) - 1 - tl.program_id(0)) // 2
    if tl.program_id(0) % 2 == 0:
        _sweep(
            program, K, Q, DO, D_V, V_DERIVATIVE, O_SCALE, None, None, DECAY, CU, INITIAL, CARRY,
            k_token, k_head, q_token, q_head, do_token, do_head, o_token, o_head, derivative_token,
            scale, total, span, documents, H, D, D, BK, BV, C, MODE="outputs", REVERSE=True, PER_TOKEN=False,
            TRANSPOSED=False, SILU_Q=SILU, SILU_K=SILU, SILU_V=False, PRECISION=PRECISION, STAGES=STAGES,
        )  # fmt: skip
    else:
        _sweep(
            program, V, DO, Q, D_K, K_DERIVATIVE, O_SCALE, None, None, DECAY, CU, INITIAL, CARRY,
            v_token, v_head, do_token, do_head, q_token, q_head, o_token, o_head, derivative_token,
            scale, total, span, documents, H, D, D, BK, BV, C, MODE="outputs", REVERSE=True, PER_TOKEN=False,
            TRANSPOSED=True, SILU_Q=SILU, SILU_K=False, SILU_V=SILU, PRECISION=PRECISION, STAGES=STAGES,
        )  # fmt: skip


@relaunched
@triton.jit(do_not_specialize=[*SIZES, "decays"], debug=True)
def check_kernel(LOG_DECAY, CU, decays, total, documents, BLOCK: tl.constexpr):
    """Checks the values on the device, so that the CPU never waits for them."""
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.device_assert(tl.load(LOG_DECAY + n, n < decays, other=0.0) <= 0, "log_decay must be at most 0, and not NaN")
    ends = (tl.load(CU) == 0) & (tl.load(CU + documents) == total)
    rises = tl.load(CU + n, n < documents, other=0) <= tl.load(CU + n + 1, n < documents, other=0)
    tl.device_assert(ends & rises, "cu_seqlens must rise from 0 to the number of tokens")
