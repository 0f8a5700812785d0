# mypy: allow-untyped-defs
"""Helpers that the Triton kernels share: loading and storing tiles, SiLU, and the decays within a chunk.

The kernels name things alike:

    Q, K, V, ...      pointers, in capitals; q, k, v are tiles read from them
    q_token, q_head   the strides of Q, which is [total, H, D]
    DK, DV            the sizes of a key and a value; BK and BV are those of their tiles
    C                 the tokens in a chunk
    r, ck, cv         a tile's rows, and its columns of keys and of values; `real` marks the rows that hold tokens
    decay_minus_1     `a - 1` for a decay a. `S + S * decay_minus_1` keeps the precision that `a S` loses near a = 1.

A decay per head comes as `log a`, `[H]`. A decay per token comes as a *clock*, int64 `[H, total + 1]`: the sum of
`log2 a` before each token, in fixed point. Differences of integers are exact at any position and across any resets,
where fp32 sums would lose the small decays next to a large one.

Kernels have no Python types: Triton reads their annotations itself, and Python has none for pointers and tiles.
"""

import triton
import triton.language as tl

from .backend import INTERPRETED

IS_INTERPRETED = tl.constexpr(INTERPRETED)
LOG2E = tl.constexpr(1.4426950408889634)
LOG2_ZERO = tl.constexpr(-200.0)  # stands in for -inf: it underflows, and yet a^0 is 1 and not NaN
CLOCK_BITS = tl.constexpr(32)  # the fractional bits of the clock
CHUNK_BITS = tl.constexpr(17)  # the fractional bits within a chunk, which leave room for 64 resets in an int32
SIZES = ["total", "span", "spans", "documents"]  # never specialised on, so that a new length compiles nothing

# silu(x) = h + h tanh(h) with h = x / 2, for a pair of values. One special-function instruction each, where a sigmoid
# takes two, and its error of 2^-11 is below bf16's rounding.
SILU_BF16 = tl.constexpr("""{
    .reg .b32 h, c; .reg .f32 a, b, ta, tb;
    mov.b32 c, 0x3F003F00; mov.b32 h, 0x80008000; fma.rn.bf16x2 h, $1, c, h;
    shl.b32 a, h, 16; and.b32 b, h, 0xFFFF0000;
    tanh.approx.f32 ta, a; tanh.approx.f32 tb, b;
    fma.rn.f32 a, a, ta, a; fma.rn.f32 b, b, tb, b;
    cvt.rn.bf16x2.f32 $0, b, a;
}""")


@triton.jit
def sigmoid(x):
    """Computes the sigmoid for results of 8 or 16 bits. On a GPU it is one instruction, accurate to 2^-11."""
    if IS_INTERPRETED:
        return tl.sigmoid(x)
    else:
        return 0.5 + 0.5 * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1)


@triton.jit
def silu(x):
    if x.dtype == tl.bfloat16:
        # If it is marked pure, Triton repeats the work for every layout in which the result is used. On Blackwell it
        # has to be, because Triton cannot pipeline a loop with an impure instruction there.
        IS_PURE: tl.constexpr = tl.target_info.cuda_capability_geq(10)
        return tl.inline_asm_elementwise(SILU_BF16, "=r,r", [x], tl.bfloat16, is_pure=IS_PURE, pack=2)
    else:
        return x * tl.sigmoid(x)


@triton.jit
def silu_backward(x, dy):
    """Computes `dy silu'(x)`."""
    if x.dtype == tl.bfloat16:
        half = 0.5 * x.to(tl.float32)
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1)
        return dy * (0.5 * tanh + 0.5) * (1 + half - half * tanh)
    else:
        opening = tl.sigmoid(x)
        return dy * opening * (1 + x * (1 - opening))


@triton.jit
def load_tile(X, rows, stride, real, columns, D: tl.constexpr, SILU: tl.constexpr = False):
    """Loads [rows, columns] of a matrix with D columns as a bf16 or fp32 operand, with zeros outside the matrix."""
    x = tl.load(X + (rows[:, None] * stride + columns[None, :]), real[:, None] & (columns < D)[None, :], other=0.0)
    if x.dtype == tl.float16:  # states and scores outgrow fp16's range
        x = x.to(tl.float32)
    return silu(x) if SILU else x


@triton.jit
def store_tile(X, rows, stride, real, columns, D: tl.constexpr, x):
    """Writes x to [rows, columns] of a matrix with D columns, as far as they are inside it."""
    at = X + (rows[:, None] * stride + columns[None, :])
    tl.store(at, x.to(X.dtype.element_ty), real[:, None] & (columns < D)[None, :])


@triton.jit
def expm1(x):
    """Computes `exp(x) - 1` for x <= 0, precisely also near 0."""
    return tl.where(x > -0.1, x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120))), tl.exp(x) - 1)


@triton.jit
def log2_decay(LOG_DECAY, h):
    return tl.maximum(tl.load(LOG_DECAY + h) * LOG2E, LOG2_ZERO)


@triton.jit
def head_decays(g, scale, C: tl.constexpr, LATER_ROWS: tl.constexpr):
    """Returns scale a^(r + 1), a^(C - 1 - r), the causal mask scale a^|i - j| and a^C - 1, for the decay a = 2^g.

    LATER_ROWS: the mask keeps the pairs whose row is the later token.
    """
    r = tl.arange(0, C)
    gap = r[:, None] - r[None, :] if LATER_ROWS else r[None, :] - r[:, None]
    M = tl.where(gap >= 0, scale * tl.exp2(g * tl.maximum(gap, 0)), 0.0)
    decay_minus_1 = (tl.exp2(g.to(tl.float64) * C) - 1).to(tl.float32)  # a rounded a^C would drift over many chunks
    return scale * tl.exp2(g * (r + 1)), tl.exp2(g * (C - 1 - r)), M, decay_minus_1


@triton.jit
def token_decays(CLOCK, t, lo, hi, scale, C: tl.constexpr, LATER_ROWS: tl.constexpr):
    """Returns `head_decays`' four values for the chunk at t, from a clock. Only the tokens lo to hi decay."""
    r = tl.arange(0, C)
    start, end = tl.load(CLOCK + tl.maximum(t, lo)), tl.load(CLOCK + tl.minimum(t + C, hi))
    now = _coarse(tl.load(CLOCK + tl.minimum(tl.maximum(t + r + 1, lo), hi)))
    gap = now[:, None] - now[None, :] if LATER_ROWS else now[None, :] - now[:, None]
    causal = r[:, None] >= r[None, :] if LATER_ROWS else r[None, :] >= r[:, None]
    M = tl.where(causal, scale * _decay(tl.minimum(gap, 0)), 0.0)
    x = (end - start).to(tl.float32) * (1 / LOG2E / 2**CLOCK_BITS)  # the log of the whole chunk's decay
    return scale * _decay(now - _coarse(start)), _decay(_coarse(end) - now), M, expm1(x)


@triton.jit
def decay_between(CLOCK, lo, hi):
    """Returns the product of the decays of the tokens lo to hi."""
    return tl.exp2((tl.load(CLOCK + hi) - tl.load(CLOCK + lo)).to(tl.float32) * (1 / 2**CLOCK_BITS))


@triton.jit
def _coarse(clock):
    """Converts a clock to int32 ticks of CHUNK_BITS. They wrap round, but differences within a chunk are right."""
    return (clock >> (CLOCK_BITS - CHUNK_BITS)).to(tl.int32)


@triton.jit
def _decay(ticks):
    return tl.exp2(ticks.to(tl.float32) * (1 / 2**CHUNK_BITS))
