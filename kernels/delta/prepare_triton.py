# mypy: allow-untyped-defs
"""The Triton kernels that run before the delta rule's sweeps, and compute everything in a chunk that needs no state.

Each document is cut into chunks from its start. Chunk i of document n has the slot `start // C + n + i`, which is
unique. There are G key heads and H value heads. `passes.py` has the formulas, and `tiles_triton.py` the other names.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched
from ..tiles_triton import CHUNK_BITS, LOG2_ZERO, LOG2E, SIZES, load_tile
from .gates_triton import (
    BETA,
    DECAY,
    DECAY_MINUS_1,
    ERASE,
    K_FACTOR,
    LOG2_DECAY,
    Q_FACTOR,
    READ,
    ROWS,
    TICKS,
    WHOLE,
    WRITE,
    pair_decays,
    store_gate,
)
from .passes import LARGEST_BETA, LONGEST_KEY
from .reference import NORM_EPS

EPS = tl.constexpr(NORM_EPS)
BETA_LIMIT = tl.constexpr(LARGEST_BETA)
SQUARED_KEY_LIMIT = tl.constexpr(LONGEST_KEY**2)


@relaunched
@triton.jit(do_not_specialize=SIZES)
def chunks_kernel(CU, CHUNKS, total, documents, C: tl.constexpr, BLOCK: tl.constexpr):
    """Writes the first token and the end of the chunk in each slot. For a slot without a chunk, the two are equal."""
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # A bisection finds the last document whose first slot is not after this slot.
    document = tl.zeros([BLOCK], tl.int32)
    reach = documents
    while reach > 1:
        reach = (reach + 1) // 2
        later = tl.minimum(document + reach, documents - 1)
        document = tl.where(tl.load(CU + later) // C + later <= slot, later, document)
    start, end = tl.load(CU + document), tl.load(CU + document + 1)
    end = tl.minimum(tl.maximum(end, 0), total)  # Bad bounds must read nothing before `check_kernel` reports them.
    lo = tl.minimum(tl.maximum(start + (slot - start // C - document) * C, 0), end)
    exists = slot < total // C + documents
    tl.store(CHUNKS + 2 * slot, lo, exists)
    tl.store(CHUNKS + 2 * slot + 1, tl.minimum(lo + C, end), exists)


@relaunched
@triton.jit
def prepare_kernel(
    Q, K, LOG_DECAY, BETAS, CHUNKS, GATES, W, P, LONGEST,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, scale,
    H: tl.constexpr, G: tl.constexpr, DK: tl.constexpr, BK: tl.constexpr, C: tl.constexpr,
    NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes the gates, W and P of one chunk and head. LONGEST gets the largest squared norm of its keys.

    W is stored without its diagonal of ones. The sweeps add the identity's term themselves, in fp32.
    """
    block = tl.program_id(0).to(tl.int64)
    lo, hi = tl.load(CHUNKS + block // H * 2), tl.load(CHUNKS + block // H * 2 + 1)
    if lo == hi:
        tl.store(LONGEST + block, 0.0)
        return
    h = block % H
    t = lo.to(tl.int64)
    r = tl.arange(0, C)
    real = lo + r < hi
    q = load_tile(Q + t * q_token + h // (H // G) * q_head, r, q_token, real, tl.arange(0, BK), DK)
    k = load_tile(K + t * k_token + h // (H // G) * k_head, r, k_token, real, tl.arange(0, BK), DK)
    beta = tl.load(BETAS + (t + r) * H + h, real, other=0.0)
    g = tl.maximum(tl.load(LOG_DECAY + (t + r) * H + h, real, other=0.0) * LOG2E, LOG2_ZERO).to(tl.float64)

    q_factor, k_factor, longest = norm_factors(q, k, scale, NORMALIZE)
    tl.store(LONGEST + block, longest)
    log2_c = tl.cumsum(g, 0)
    log2_last = tl.sum(g)
    c = tl.exp2(log2_c.to(tl.float32))
    ticks = (log2_c * 2**CHUNK_BITS - 0.5).to(tl.int32)
    GATES += block * (ROWS * C)
    store_gate(GATES, BETA, C, beta)
    store_gate(GATES, Q_FACTOR, C, q_factor)
    store_gate(GATES, K_FACTOR, C, k_factor)
    store_gate(GATES, READ, C, q_factor * c)
    store_gate(GATES, ERASE, C, k_factor * c)
    store_gate(GATES, WRITE, C, k_factor * tl.exp2((log2_last - log2_c).to(tl.float32)))
    store_gate(GATES, TICKS, C, ticks.to(tl.float32, bitcast=True))
    tl.store(GATES + WHOLE * C + LOG2_DECAY, log2_last.to(tl.float32))
    tl.store(GATES + WHOLE * C + DECAY, tl.exp2(log2_last).to(tl.float32))
    tl.store(GATES + WHOLE * C + DECAY_MINUS_1, (tl.exp2(log2_last) - 1).to(tl.float32))

    D = pair_decays(ticks, C) * k_factor[None, :]
    square = block * (C * C) + (r[:, None] * C + r[None, :])
    tl.store(P + square, (tl.dot(q, tl.trans(k), input_precision=PRECISION) * D * q_factor[:, None]).to(k.dtype))
    A = tl.dot(k, tl.trans(k), input_precision=PRECISION) * D * (beta * k_factor)[:, None]
    store_inverse(W + square, A, C, PRECISION)


@triton.jit
def norm_factors(q, k, scale, NORMALIZE: tl.constexpr):
    """Returns the gates Q_FACTOR and K_FACTOR, and the largest squared norm among the keys times their factors."""
    return factors_of_squares(_squared_lengths(q), _squared_lengths(k), scale, NORMALIZE)


@triton.jit
def factors_of_squares(q_squares, k_squares, scale, NORMALIZE: tl.constexpr):
    """Returns the factors on each query and key, and the longest key's squared norm, from their squared norms."""
    if NORMALIZE:
        return scale * tl.rsqrt(q_squares + EPS), tl.rsqrt(k_squares + EPS), 1.0
    else:
        return tl.zeros_like(k_squares) + scale, tl.zeros_like(k_squares) + 1, tl.max(k_squares)


@triton.jit
def store_inverse(W, A, C: tl.constexpr, PRECISION: tl.constexpr):
    """Writes `(I + tril(A, -1))^-1` without its diagonal to the pointers W."""
    r = tl.arange(0, C)
    # No entry of A or W passes 2, so fp16 holds them, with three bits more than bf16.
    HALF: tl.constexpr = tl.float16 if W.dtype.element_ty == tl.bfloat16 else tl.float32
    A = tl.where(r[:, None] > r[None, :], A, 0.0).to(HALF)
    tl.store(W, tl.where(r[:, None] > r[None, :], _invert(A, C, PRECISION), 0.0).to(W.dtype.element_ty))


@triton.jit
def _squared_lengths(x):
    x = x.to(tl.float32)
    return tl.sum(x * x, 1)


@triton.jit
def _invert(A, C: tl.constexpr, PRECISION: tl.constexpr):
    """Computes `(I + A)^-1` for a strictly lower triangular A.

    At each level, W holds the inverses of the diagonal blocks of one size. If E holds the entries of A that join those
    blocks in pairs, `W - W E W` holds the inverses of the blocks of twice the size.
    """
    r = tl.arange(0, C)
    apart = r[:, None] ^ r[None, :]  # Its highest bit is the size of the blocks that an entry joins.
    W = tl.where(apart == 0, 1.0, tl.where(apart == 1, -A, 0.0)).to(A.dtype)
    for level in tl.static_range(1, 6):
        if 2**level < C:
            E = tl.where(apart >> level == 1, A, 0.0).to(A.dtype)
            WE = tl.dot(W, E, input_precision=PRECISION).to(A.dtype)
            W -= tl.dot(WE, W, input_precision=PRECISION).to(A.dtype)  # This fills only entries that were zero.
    return W


@relaunched
@triton.jit(do_not_specialize=SIZES, debug=True)
def check_kernel(
    LOG_DECAY, BETAS, LONGEST, CU, total, documents, H: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr
):
    """Checks the values on the device, so that the CPU never waits for them."""
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_token = n // H < total
    tl.device_assert(tl.load(LOG_DECAY + n, is_token, other=0.0) <= 0, "log_decay must be at most 0, and not NaN")
    beta = tl.load(BETAS + n, is_token, other=0.0)
    tl.device_assert((beta >= 0) & (beta <= BETA_LIMIT), "beta must be from 0 to 2, and not NaN")
    too_long = tl.load(LONGEST + n, n // H < total // C + documents, other=0.0) > SQUARED_KEY_LIMIT
    tl.device_assert(~too_long, "Keys must have a length of at most 1. Normalise them, or pass normalize_qk=True")
    ends = (tl.load(CU) == 0) & (tl.load(CU + documents) == total)
    rises = tl.load(CU + n, n < documents, other=0) <= tl.load(CU + n + 1, n < documents, other=0)
    tl.device_assert(ends & rises, "cu_seqlens must rise from 0 to the number of tokens")
