# mypy: allow-untyped-defs
"""The Triton kernels that only a per-token decay needs: its cumulative sum (the clock), and its backward pass."""

import triton
import triton.language as tl

from ..tiles_triton import CLOCK_BITS, LOG2_ZERO, LOG2E, SIZES, decay_between, load_tile, store_tile, token_decays


@triton.jit(do_not_specialize=SIZES)
def ticks_kernel(LOG_DECAY, TICKS, total, H: tl.constexpr, BLOCK: tl.constexpr):
    """Computes `TICKS[h, t + 1] = log2 a[t, h]` in fixed point, after a zero. Their running sum is the clock."""
    t = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    h = tl.program_id(1).to(tl.int64)
    g = tl.maximum(tl.load(LOG_DECAY + (t - 1) * H + h, (t > 0) & (t <= total), other=0.0) * LOG2E, LOG2_ZERO)
    tl.store(TICKS + h * (total + 1) + t, (g * (1.0 * 2**CLOCK_BITS) - 0.5).to(tl.int64), t <= total)


@triton.jit(do_not_specialize=SIZES)
def chunk_backward_kernel(
    Q, K, V, DO, STATES, D_STATES, CHUNKS, CLOCK, D_Q, D_K, D_V, D_LOG_DECAY,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, v_token: tl.constexpr, v_head,
    do_token: tl.constexpr, do_head,
    scale, total,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes all gradients of one chunk and head, from its incoming state S and its outgoing state's gradient dS.

    A program has BV columns of the state. Columns are independent, so the gradients of q, k and the decay are sums
    of one *part* for each tile of columns: D_Q and D_K are `[N, H, parts, K]`, and D_LOG_DECAY is `[N, H, parts]`.

    `d log a_t` is the sum over the pairs of a key before t and a query from t on:

        both in the chunk     P = tril((dO V^T) * M * (Q K^T), -1), as the sum from t on of rowsum P - colsum P
        an earlier key        q . dq_inter, summed from t on
        a later query         k . dk_inter, summed before t
        both outside          a_chunk <dS, S>

    The shorter formula, a sum of `q . dq - k . dk` over the whole sequence, loses too much to cancellation in bf16.
    """
    TILES: tl.constexpr = (DV + BV - 1) // BV
    PARTS: tl.constexpr = H * TILES
    slot = (tl.program_id(0) // TILES).to(tl.int64)
    lo, hi = tl.load(CHUNKS + slot // H * 2), tl.load(CHUNKS + slot // H * 2 + 1)
    h = slot % H
    if lo == hi:  # no chunk has this number
        return
    r = tl.arange(0, C)
    cv = tl.program_id(0) % TILES * BV + tl.arange(0, BV)
    t = lo.to(tl.int64)
    part = t * PARTS + tl.program_id(0) % PARTS  # of the chunk's first token
    real = lo + r < hi
    Q += t * q_token + h * q_head
    K += t * k_token + h * k_head
    STATES += slot * (DK * DV)
    D_STATES += slot * (DK * DV)
    CLOCK += h * (total + 1)
    do = load_tile(DO + t * do_token + h * do_head, r, do_token, real, cv, DV)
    v = load_tile(V + t * v_token + h * v_head, r, v_token, real, cv, DV)
    from_start, to_end, M, _ = token_decays(CLOCK, lo, lo, hi, scale, C, LATER_ROWS=True)
    d_scores = M * tl.dot(do, tl.trans(v), input_precision=PRECISION)
    dA = d_scores.to(v.dtype)

    # This loop computes dq, dk and the inter-chunk terms of the decay's gradient, BK key channels at a time.
    scores = tl.zeros([C, C], tl.float32)
    from_t_on = tl.zeros([C], tl.float32)
    before_t = tl.zeros([C], tl.float32)
    outside = 0.0
    for first in tl.range(0, DK, BK, num_stages=STAGES, disable_licm=True):  # hoisted addresses would spill
        ck = first + tl.arange(0, BK)
        S = load_tile(STATES, cv, DK, cv < DV, ck, DK)
        dS = load_tile(D_STATES, cv, DK, cv < DV, ck, DK)
        q = load_tile(Q, r, q_token, real, ck, DK)
        k = load_tile(K, r, k_token, real, ck, DK)
        outside += tl.sum(S.to(tl.float32) * dS)
        scores = tl.dot(q, tl.trans(k), scores, input_precision=PRECISION)

        dq = tl.dot(do, S, input_precision=PRECISION) * from_start[:, None]
        from_t_on += tl.sum(q * dq, 1)
        dq = tl.dot(dA, k, dq, input_precision=PRECISION)
        store_tile(D_Q + part * DK, r, PARTS * DK, real, ck, DK, dq)

        dk = tl.dot(v, dS, input_precision=PRECISION) * to_end[:, None]
        before_t += tl.sum(k * dk, 1)
        dk = tl.dot(tl.trans(dA), q, dk, input_precision=PRECISION)
        store_tile(D_K + part * DK, r, PARTS * DK, real, ck, DK, dk)

    # These are the intra-chunk terms of the decay's gradient.
    P = tl.where(r[:, None] > r[None, :], scores * d_scores, 0.0)
    from_t_on += tl.sum(P, 1) - tl.sum(P, 0)
    A = (scores * M).to(v.dtype)

    # dv has a pass of its own over the keys. In the first one, its sum would make registers spill.
    dv = tl.zeros([C, BV], tl.float32)
    for first in tl.range(0, DK, 2 * BK, num_stages=1):
        keys = first + tl.arange(0, 2 * BK)
        wide_k = load_tile(K, r, k_token, real, keys, DK)
        wide_dS = load_tile(D_STATES, cv, DK, cv < DV, keys, DK)
        dv = tl.dot(wide_k, tl.trans(wide_dS), dv, input_precision=PRECISION)
    dv = tl.dot(tl.trans(A), do, dv * to_end[:, None], input_precision=PRECISION)
    store_tile(D_V + (t * H + h) * DV, r, H * DV, real, cv, DV, dv)

    inside = tl.sum(tl.where(r[:, None] >= r[None, :], from_t_on[:, None], before_t[:, None]), 0)
    tl.store(D_LOG_DECAY + part + r * PARTS, inside + outside * decay_between(CLOCK, lo, hi), real)
