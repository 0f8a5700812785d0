# mypy: allow-untyped-defs
"""The Triton kernels of gated linear attention. A program has one chunk of one head, and waits for no other.

The package's docstring explains levels and spans. All tensors are contiguous: tokens `[N, H, D]`, scores `[N, H, C]`
and states `[chunks, H, DK, DV]`.
"""

import triton
import triton.language as tl

from ..recurrence.chunks import LOG_ZERO
from ..tiles_triton import LOG2E, load_tile, store_tile
from .levels import CHUNKS

LOWEST = tl.constexpr(LOG_ZERO)
C = tl.constexpr(CHUNKS["triton"])
LEVELS = tl.constexpr(C.value.bit_length() - 1)


@triton.jit
def locate(STARTS, LENGTHS, H: tl.constexpr, TILES: tl.constexpr):
    """Returns this program's index among chunks and heads, its tile, its first token's head, and its token count."""
    slot = tl.program_id(0) // TILES
    first = tl.load(STARTS + slot // H).to(tl.int64) * H + slot % H
    return slot.to(tl.int64), tl.program_id(0) % TILES, first, tl.load(LENGTHS + slot // H)


@triton.jit
def load_logs(G, real, ck, H: tl.constexpr, DK: tl.constexpr):
    """Loads the log decays, in bf16 if they are stored so and otherwise in fp32."""
    g = tl.maximum(load_tile(G, tl.arange(0, C), H * DK, real, ck, DK).to(tl.float32), LOWEST)
    return g.to(tl.bfloat16 if G.dtype.element_ty == tl.bfloat16 else tl.float32)


@triton.jit
def load_marks(MARKS, level=0):
    """Loads a level's matrix of spans or pairs. Computing it would take longer than using it."""
    r = tl.arange(0, C)
    return tl.load(MARKS + level * C * C + r[:, None] * C + r[None, :])


@triton.jit
def load_halves(Q, K, level, real, ck, H: tl.constexpr, DK: tl.constexpr):
    """Loads q in a level's later halves and k in its earlier ones. Holding both would spill registers."""
    r = tl.arange(0, C)
    return load_tile(tl.where(is_later(level), Q, K), r, H * DK, real, ck, DK)


@triton.jit
def is_later(level):
    """Returns `[C, 1]`: whether a token is in the later half of its block."""
    return (tl.arange(0, C)[:, None] >> level) & 1 == 1


@triton.jit
def decay_over(spans, g, PRECISION: tl.constexpr):
    """Returns, for each token, the product of the decays that its row of `spans` marks."""
    rounded = g.to(spans.dtype)
    sums = tl.dot(spans, rounded, input_precision=PRECISION)
    if g.dtype.primitive_bitwidth > spans.dtype.primitive_bitwidth:  # or a log of -8 would leave its decay 3% off
        sums = tl.dot(spans, (g - rounded).to(spans.dtype), sums)
    return tl.exp2(sums * LOG2E)


@triton.jit
def add_to_logs(dg, spans, d_sums, PRECISION: tl.constexpr):
    """Gives each log the gradients of the sums that it is in."""
    return tl.dot(tl.trans(spans), d_sums.to(spans.dtype), dg, input_precision=PRECISION)


@triton.jit
def own_state_kernel(
    X, Y, G, STATES, TOTALS, SPANS, STARTS, LENGTHS, scale,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes a chunk's own state `(k to_end)^T v`, or in reverse `scale (q from_start)^T do`, and its logs' sum."""
    slot, tile, first, length = locate(STARTS, LENGTHS, H, (DK + BK - 1) // BK)
    if length == 0:
        return
    r = tl.arange(0, C)
    ck = tile * BK + tl.arange(0, BK)
    x = load_tile(X + first * DK, r, H * DK, r < length, ck, DK)
    g = load_logs(G + first * DK, r < length, ck, H, DK)
    tl.store(TOTALS + slot * DK + ck, tl.sum(g.to(tl.float32), 0), ck < DK)
    keys = tl.trans((x * decay_over(load_marks(SPANS), g, PRECISION)).to(x.dtype))
    for start in range(0, DV, BV):
        cv = start + tl.arange(0, BV)
        y = load_tile(Y + first * DV, r, H * DV, r < length, cv, DV)
        store_tile(STATES + slot * DK * DV, ck, DV, ck < DK, cv, DV, scale * tl.dot(keys, y, input_precision=PRECISION))


@triton.jit
def scores_kernel(
    Q, K, G, SCORES, SPANS, PAIRS, STARTS, LENGTHS, scale,
    H: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes the scores of a chunk's tokens with each other, with zeros above the diagonal."""
    _, _, first, length = locate(STARTS, LENGTHS, H, 1)
    if length == 0:
        return
    r = tl.arange(0, C)
    i, j = r[:, None], r[None, :]
    scores = tl.zeros((C, C), tl.float32)
    for start in range(0, DK, BK):
        ck = start + tl.arange(0, BK)
        q = load_tile(Q + first * DK, r, H * DK, r < length, ck, DK)
        k = load_tile(K + first * DK, r, H * DK, r < length, ck, DK)
        g = load_logs(G + first * DK, r < length, ck, H, DK)
        scores += tl.where(i == j, tl.dot(q, tl.trans(k), input_precision=PRECISION), 0.0)
        for level in range(LEVELS):
            halves = load_halves(Q + first * DK, K + first * DK, level, r < length, ck, H, DK)
            x = (halves * decay_over(load_marks(SPANS, level), g, PRECISION)).to(q.dtype)
            scores += load_marks(PAIRS, level) * tl.dot(x, tl.trans(x), input_precision=PRECISION)
    store_tile(SCORES + first * C, r, H * C, r < length, r, C, tl.where(i >= j, scale * scores, 0.0))


@triton.jit
def values_kernel(
    X, Y, G, SCORES, STATES, OUT, SPANS, STARTS, LENGTHS, scale,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    REVERSE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes BV columns of `o = scores v + scale (q from_start) S`, or of `dv = scores^T do + (k to_end) dS`."""
    slot, tile, first, length = locate(STARTS, LENGTHS, H, (DV + BV - 1) // BV)
    if length == 0:
        return
    r = tl.arange(0, C)
    cv = tile * BV + tl.arange(0, BV)
    out = tl.zeros((C, BV), tl.float32)
    for start in range(0, DK, BK):
        ck = start + tl.arange(0, BK)
        x = load_tile(X + first * DK, r, H * DK, r < length, ck, DK)
        g = load_logs(G + first * DK, r < length, ck, H, DK)
        decayed = (x * decay_over(load_marks(SPANS), g, PRECISION)).to(x.dtype)
        S = load_tile(STATES + slot * DK * DV, ck, DV, ck < DK, cv, DV)
        out = tl.dot(decayed, S, out, input_precision=PRECISION)
    scores = load_tile(SCORES + first * C, r, H * C, r < length, r, C)
    y = load_tile(Y + first * DV, r, H * DV, r < length, cv, DV)
    out = tl.dot(tl.trans(scores) if REVERSE else scores, y, scale * out, input_precision=PRECISION)
    store_tile(OUT + first * DV, r, H * DV, r < length, cv, DV, out)


@triton.jit
def keys_kernel(
    Q, K, V, G, DO, STATES, D_STATES, DQ, D_K, DG, SPANS, PAIRS, FROM_START, TO_END, STARTS, LENGTHS, scale,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes the gradients of q, k and the logs, for BK channels."""
    slot, tile, first, length = locate(STARTS, LENGTHS, H, (DK + BK - 1) // BK)
    if length == 0:
        return
    r = tl.arange(0, C)
    i, j, real = r[:, None], r[None, :], r < length
    ck = tile * BK + tl.arange(0, BK)

    # These terms sum over the values' channels.
    dq, dk = tl.zeros((C, BK), tl.float32), tl.zeros((C, BK), tl.float32)
    d_scores = tl.zeros((C, C), tl.float32)
    d_total = tl.zeros((BK,), tl.float32)
    for start in tl.range(0, DV, BV, num_stages=1):  # Pipelined, S could be overwritten while a matmul reads it.
        cv = start + tl.arange(0, BV)
        v = load_tile(V + first * DV, r, H * DV, real, cv, DV)
        do = load_tile(DO + first * DV, r, H * DV, real, cv, DV)
        S = load_tile(STATES + slot * DK * DV, ck, DV, ck < DK, cv, DV)
        dS = load_tile(D_STATES + slot * DK * DV, ck, DV, ck < DK, cv, DV)
        d_scores = tl.dot(do, tl.trans(v), d_scores, input_precision=PRECISION)
        dq = tl.dot(do, tl.trans(S), dq, input_precision=PRECISION)
        dk = tl.dot(v, tl.trans(dS), dk, input_precision=PRECISION)
        d_total += tl.sum(S.to(tl.float32) * dS.to(tl.float32), 1)
    d_own = scale * tl.sum(tl.where(i == j, d_scores, 0.0), 1)[:, None]
    d_later = (scale * d_scores).to(SPANS.dtype.element_ty)
    d_pairs = tl.where(i > j, d_later, tl.trans(d_later))

    # These are the inter-chunk terms.
    q = load_tile(Q + first * DK, r, H * DK, real, ck, DK)
    k = load_tile(K + first * DK, r, H * DK, real, ck, DK)
    g = load_logs(G + first * DK, real, ck, H, DK)
    dg = tl.zeros((C, BK), tl.float32) + (d_total * tl.exp(tl.sum(g.to(tl.float32), 0)))[None, :]
    from_start, to_end = load_marks(FROM_START), load_marks(TO_END)
    dq *= scale * decay_over(from_start, g, PRECISION)
    dg = add_to_logs(dg, from_start, q * dq, PRECISION)
    dk *= decay_over(to_end, g, PRECISION)
    dg = add_to_logs(dg, to_end, k * dk, PRECISION)

    # These are the intra-chunk terms.
    dq += d_own * k
    dk += d_own * q
    for level in range(LEVELS):
        spans = load_marks(SPANS, level)
        decay = decay_over(spans, g, PRECISION)
        halves = load_halves(Q + first * DK, K + first * DK, level, real, ck, H, DK)
        x = (halves * decay).to(q.dtype)
        d_halves = decay * tl.dot((d_pairs * load_marks(PAIRS, level)).to(q.dtype), x, input_precision=PRECISION)
        dg = add_to_logs(dg, spans, d_halves * halves, PRECISION)
        later = is_later(level).to(tl.float32)
        dq += later * d_halves
        dk += (1 - later) * d_halves
    store_tile(DQ + first * DK, r, H * DK, real, ck, DK, dq)
    store_tile(D_K + first * DK, r, H * DK, real, ck, DK, dk)
    store_tile(DG + first * DK, r, H * DK, real, ck, DK, dg)
