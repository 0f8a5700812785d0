# mypy: allow-untyped-defs
"""The Triton kernels that give the delta rule's gradients, once both sweeps have stored their states.

The state's columns are independent, so the gradients of q, k and the gates are sums of *parts*: one for each value
head and tile of columns. `passes.py` has the formulas, and `tiles_triton.py` the names that all kernels share.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched
from ..tiles_triton import load_tile, store_tile
from .gates_triton import (
    BETA,
    DECAY,
    ERASE,
    K_FACTOR,
    Q_FACTOR,
    READ,
    ROWS,
    TICKS,
    WHOLE,
    WRITE,
    load_gate,
    pair_decays,
)
from .prepare_triton import EPS


@relaunched
@triton.jit
def gradient_kernel(
    Q, K, V, DO, U, DR, STATES, D_STATES, CHUNKS, GATES, P, D_Q, D_K, D_V, D_LOG_DECAY, D_BETA,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, v_token: tl.constexpr, v_head,
    do_token: tl.constexpr, do_head,
    H: tl.constexpr, G: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    BK: tl.constexpr, SLICE: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes one part of a chunk's gradients, from its incoming state S and its outgoing state's gradient dS.

    The norms of q and k count as constants here. `d log a_t` sums every interaction that passes through the decay at t.
    There are four kinds, by what lies on either side of t:

        two tokens of the chunk   `pairs = tril(dP * P, -1) + dA * A`, as the sum from t on of rowsum - colsum
        S and a token             what its query reads and its key erases, summed from t on
        a token and dS            what its key writes, summed before t
        S and dS                  c_last <dS, S>

    V is None if the values are already weighted by beta. Their gradient is then dR itself.
    """
    TILES: tl.constexpr = (DV + BV - 1) // BV
    PARTS: tl.constexpr = H * TILES
    block = (tl.program_id(0) // TILES).to(tl.int64)
    lo, hi = tl.load(CHUNKS + block // H * 2), tl.load(CHUNKS + block // H * 2 + 1)
    if lo == hi:  # The slot holds no chunk.
        return
    h = block % H
    t = lo.to(tl.int64)
    part = t * PARTS + tl.program_id(0) % PARTS  # This indexes the part of the chunk's first token.
    r = tl.arange(0, C)
    cv = tl.program_id(0) % TILES * BV + tl.arange(0, BV)
    real = lo + r < hi
    below = r[:, None] > r[None, :]
    Q += t * q_token + h // (H // G) * q_head
    K += t * k_token + h // (H // G) * k_head
    GATES += block * (ROWS * C)
    beta = load_gate(GATES, BETA, C)

    dr = load_tile(DR + (t * H + h) * DV, r, H * DV, real, cv, DV)
    d_beta = tl.zeros([C], tl.float32)
    if V is not None:
        store_tile(D_V + (t * H + h) * DV, r, H * DV, real, cv, DV, dr * beta[:, None])
        d_beta = tl.sum(dr.to(tl.float32) * load_tile(V + t * v_token + h * v_head, r, v_token, real, cv, DV), 1)

    # These are the intra-chunk terms. d_scores is the gradient of Q K^T, and d_overlaps that of K K^T.
    u = load_tile(U + (t * H + h) * DV, r, H * DV, real, cv, DV)
    k_factor = load_gate(GATES, K_FACTOR, C)
    D = pair_decays(load_gate(GATES, TICKS, C).to(tl.int32, bitcast=True), C) * k_factor[None, :]
    d_overlaps = tl.where(below, tl.dot(dr, tl.trans(u), input_precision=PRECISION) * D * -k_factor[:, None], 0.0)
    whole_k = load_tile(K, r, k_token, real, tl.arange(0, BK), DK)
    pairs = d_overlaps * tl.dot(whole_k, tl.trans(whole_k), input_precision=PRECISION)
    d_beta += tl.sum(pairs, 1)
    d_overlaps = (d_overlaps * beta[:, None]).to(u.dtype)
    # With one operand for both orders, two programs fit in the shared memory of a Hopper GPU.
    d_overlaps += tl.trans(d_overlaps)
    do = load_tile(DO + t * do_token + h * do_head, r, do_token, real, cv, DV)
    dP = tl.dot(do, tl.trans(u), input_precision=PRECISION)
    d_scores = (dP * D * load_gate(GATES, Q_FACTOR, C)[:, None]).to(u.dtype)
    p = tl.load(P + block * (C * C) + (r[:, None] * C + r[None, :]))
    pairs = pairs * beta[:, None] + tl.where(below, dP * p, 0.0)
    from_t_on = tl.sum(pairs, 1) - tl.sum(pairs, 0)

    # This loop computes dq, dk and the inter-chunk terms, SLICE key channels at a time.
    read = load_gate(GATES, READ, C)[:, None]
    erase = load_gate(GATES, ERASE, C)[:, None]
    write = load_gate(GATES, WRITE, C)[:, None]
    before_t = tl.zeros([C], tl.float32)
    outside = 0.0
    for first in tl.range(0, DK, SLICE, num_stages=STAGES, disable_licm=True):  # Hoisted addresses would spill.
        ck = first + tl.arange(0, SLICE)
        S = load_tile(STATES + block * (DK * DV), cv, DK, cv < DV, ck, DK)
        dS = load_tile(D_STATES + block * (DK * DV), cv, DK, cv < DV, ck, DK)
        q = load_tile(Q, r, q_token, real, ck, DK)
        k = load_tile(K, r, k_token, real, ck, DK)
        outside += tl.sum(S.to(tl.float32) * dS)

        dq = tl.dot(do, S, input_precision=PRECISION) * read
        from_t_on += tl.sum(dq * q, 1)
        dq = tl.dot(d_scores, k, dq, input_precision=PRECISION)
        store_tile(D_Q + part * DK, r, PARTS * DK, real, ck, DK, dq)

        d_erased = tl.dot(dr, S, input_precision=PRECISION) * -erase
        erased = tl.sum(d_erased * k, 1)
        d_beta += erased
        from_t_on += erased * beta
        d_written = tl.dot(u, dS, input_precision=PRECISION) * write
        before_t += tl.sum(d_written * k, 1)
        dk = tl.dot(tl.trans(d_scores), q, d_written + d_erased * beta[:, None], input_precision=PRECISION)
        dk = tl.dot(d_overlaps, k, dk, input_precision=PRECISION)
        store_tile(D_K + part * DK, r, PARTS * DK, real, ck, DK, dk)

    inside = tl.sum(tl.where(r[:, None] >= r[None, :], from_t_on[:, None], before_t[:, None]), 0)
    outside *= tl.load(GATES + WHOLE * C + DECAY)
    tl.store(D_LOG_DECAY + part + r * PARTS, inside + outside, real)
    tl.store(D_BETA + part + r * PARTS, d_beta, real)


@relaunched
@triton.jit(do_not_specialize=["total"])
def join_parts_kernel(
    X, D_PARTS, D_X, x_token: tl.constexpr, x_head, total,
    G: tl.constexpr, PARTS: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, BT: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    """Computes the gradient of q or k for BT tokens of one key head: the sum of its PARTS, plus its norm's term."""
    g = (tl.program_id(0) % G).to(tl.int64)
    t = (tl.program_id(0) // G).to(tl.int64) * BT
    r = tl.arange(0, BT)
    ck = tl.arange(0, BK)
    real = t + r < total
    dx = tl.zeros([BT, BK], tl.float32)
    for part in range(PARTS):
        dx += load_tile(D_PARTS + ((t * G + g) * PARTS + part) * DK, r, G * PARTS * DK, real, ck, DK)
    if NORMALIZE:
        x = load_tile(X + t * x_token + g * x_head, r, x_token, real, ck, DK).to(tl.float32)
        dx -= x * (tl.sum(x * dx, 1) / (tl.sum(x * x, 1) + EPS))[:, None]
    store_tile(D_X + (t * G + g) * DK, r, G * DK, real, ck, DK, dx)
