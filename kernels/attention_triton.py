"""The Triton kernels of Lightning Attention-2. `attention_launch` calls them.

All tokens lie on one axis, which `CU` (cu_seqlens) cuts into documents. The same axis is also cut into equal *spans*,
one per program and head, so the work per program depends on neither the batch size nor the document lengths.
Where a document crosses into the next span, its state is *carried*:

    fold_kernel    what each span adds to the state that leaves it
    carry_kernel   sums those into the state that enters each span
    sweep_kernel   the outputs of one span, chunk by chunk, with the state in registers

With REVERSE, time runs backward and the state is the gradient dS. Forward, a token decays the state, writes and reads;
in reverse it writes, reads and decays. So the two directions exchange their read and write weights.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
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
def log2_decay(LOG_DECAY, h):
    """log2(a). The floor turns -inf into a number that underflows, so that a^0 is 1 and not NaN."""
    return tl.maximum(tl.load(LOG_DECAY + h) * LOG2E, -200.0)


@triton.jit
def _silu(x):
    if x.dtype == tl.bfloat16:
        # Marked impure, or Triton repeats the work for every layout in which the result is used.
        return tl.inline_asm_elementwise(SILU_BF16, "=r,r", [x], tl.bfloat16, is_pure=False, pack=2)
    else:
        return x * tl.sigmoid(x)


@triton.jit
def _silu_backward(x, dy):
    if x.dtype == tl.bfloat16:
        half = 0.5 * x.to(tl.float32)
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1)
        return dy * (0.5 * tanh + 0.5) * (1 + half - half * tanh)
    else:
        sigmoid = tl.sigmoid(x)
        return dy * sigmoid * (1 + x * (1 - sigmoid))


@triton.jit
def load_tile(X, rows, stride, real, columns, D: tl.constexpr, SILU: tl.constexpr):
    """[rows, columns] of a matrix with D columns, zero outside it, as an operand: bf16 or fp32."""
    x = tl.load(X + (rows[:, None] * stride + columns[None, :]), real[:, None] & (columns < D)[None, :], other=0.0)
    if x.dtype == tl.float16:  # states and scores outgrow fp16's range
        x = x.to(tl.float32)
    return _silu(x) if SILU else x


@triton.jit
def _documents_ending_by(CU, documents, token):
    """How many documents end at or before `token`, which is also the index of the one that holds it."""
    count = 0
    for first in range(0, documents, 1024):
        n = first + tl.arange(0, 1024)
        count += tl.sum((tl.load(CU + 1 + n, n < documents, other=2**31 - 1) <= token).to(tl.int32))
    return count


@triton.jit
def _chunk_weights(g, scale, C: tl.constexpr, REVERSE: tl.constexpr):
    """Each row's weight when it reads and when it writes the state, and a^C - 1."""
    r = tl.arange(0, C)
    from_start, to_end = scale * tl.exp2(g * (r + 1)), tl.exp2(g * (C - 1 - r))
    loss = (tl.exp2(g.to(tl.float64) * C) - 1).to(tl.float32)  # a rounded a^C would drift over many chunks
    if REVERSE:
        return to_end, from_start, loss
    else:
        return from_start, to_end, loss


@triton.jit(do_not_specialize=SIZES)
def fold_kernel(
    K, V, LOG_DECAY, CU, INITIAL, CARRY, KEEP, FINAL,
    k_token: tl.constexpr, k_head, v_token: tl.constexpr, v_head, scale, total, span, documents,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    REVERSE: tl.constexpr, SILU_K: tl.constexpr, SILU_V: tl.constexpr, HORIZON: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """The state `sum_t a^(distance from t to the edge) k_t^T v_t` of one document's tokens within one span.

    Without FINAL, program n handles the document that enters span n. It writes the neighbouring span's part to
    CARRY[n], and to KEEP[n] the factor on that span's own carry. With FINAL, it writes document n's last state.
    Chunks that have decayed below 2^-HORIZON are not read.
    """
    TILES_K: tl.constexpr = (DK + BK - 1) // BK
    TILES: tl.constexpr = TILES_K * ((DV + BV - 1) // BV)
    tile, slot = tl.program_id(0) % TILES, (tl.program_id(0) // TILES).to(tl.int64)
    n, h = tl.program_id(0) // TILES // H, slot % H
    r, ck, cv = tl.arange(0, C), tile % TILES_K * BK + tl.arange(0, BK), tile // TILES_K * BV + tl.arange(0, BV)

    if FINAL is None:
        edge = tl.minimum((n + 1 if REVERSE else n) * span, total)
        document = tl.minimum(_documents_ending_by(CU, documents, edge), documents - 1)
    else:
        document = n
    start, end = tl.load(CU + document), tl.load(CU + document + 1)
    if FINAL is None:
        crosses = (start < edge) & (edge < end)
        start, end = tl.where(crosses, start, edge), tl.where(crosses, end, edge)
    else:
        edge, crosses = start if REVERSE else end, True
    if REVERSE:
        s = edge // span
        lo, hi = edge, tl.minimum(end, (s + 1) * span)
        continued = hi < end
    else:
        s = tl.maximum(edge - 1, 0) // span
        lo, hi = tl.maximum(start, s * span), edge
        continued = start < lo

    g = log2_decay(LOG_DECAY, h)
    _, write, loss = _chunk_weights(g, scale, C, REVERSE)
    chunks = tl.minimum(tl.cdiv(hi - lo, C), (HORIZON / tl.maximum(-g * C, 1e-6)).to(tl.int32) + 1)
    S = tl.zeros([BK, BV], tl.float32)
    for i in tl.range(chunks, num_stages=STAGES):  # chunks are counted from the edge, so only the first can be partial
        t = lo + (chunks - 1 - i) * C if REVERSE else hi - (chunks - i) * C
        real = t + r < hi if REVERSE else t + r >= lo
        k = load_tile(K + t.to(tl.int64) * k_token + h * k_head, r, k_token, real, ck, DK, SILU_K)
        v = load_tile(V + t.to(tl.int64) * v_token + h * v_head, r, v_token, real, cv, DV, SILU_V)
        S = tl.dot(tl.trans(k), (v * write[:, None]).to(v.dtype), S + S * loss, input_precision=PRECISION)

    at, inside = ck[:, None] * DV + cv[None, :], (ck < DK)[:, None] & (cv < DV)[None, :]
    keep = tl.exp2(g * (hi - lo))
    if INITIAL is not None:
        S += keep * tl.load(INITIAL + (document.to(tl.int64) * H + h) * (DK * DV) + at, inside & crosses & ~continued, 0)
    if FINAL is None:
        tl.store(CARRY + slot * (DK * DV) + at, S, inside)
        tl.store(KEEP + slot, tl.where(continued, keep, 0.0), tile == 0)
    else:
        S += keep * tl.load(CARRY + (s * H + h) * (DK * DV) + at, inside & continued, 0)
        tl.store(FINAL + slot * (DK * DV) + at, S, inside)


@triton.jit(do_not_specialize=SIZES)
def carry_kernel(CARRY, KEEP, spans, H: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, REVERSE: tl.constexpr):
    """`CARRY[s] += KEEP[s] * CARRY[s - 1]` in the direction of time, in place. CARRY is [spans, H, SIZE]."""
    h, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    S = tl.zeros([BLOCK], tl.float32)
    for i in tl.range(spans, num_stages=4):
        slot = (spans - 1 - i if REVERSE else i) * H + h
        keep = tl.load(KEEP + slot)
        S = tl.where(keep > 0, keep * S, 0.0) + tl.load(CARRY + slot * SIZE + at, at < SIZE)
        tl.store(CARRY + slot * SIZE + at, S, at < SIZE)


@triton.jit(do_not_specialize=SIZES)
def sweep_kernel(
    Q, K, V, O, PRE, LOG_DECAY, CU, INITIAL, CARRY,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, v_token: tl.constexpr, v_head,
    o_token: tl.constexpr, o_head, scale, total, span, documents,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    REVERSE: tl.constexpr, TRANSPOSED: tl.constexpr,
    SILU_Q: tl.constexpr, SILU_K: tl.constexpr, SILU_V: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """`O = ((Q K^T) * M) V + diag(read) Q S`, `S' = a^C S + K^T diag(write) V` for BV columns of one head and span.

    Both are computed transposed, so that the state feeds the next product straight from registers.
    TRANSPOSED: states are stored as [DV, DK]. PRE, laid out like O: multiply the result by silu'(PRE).
    """
    TILES: tl.constexpr = (DV + BV - 1) // BV
    tile, slot = tl.program_id(0) % TILES, (tl.program_id(0) // TILES).to(tl.int64)
    s, h = tl.program_id(0) // TILES // H, slot % H
    r, ck, cv = tl.arange(0, C), tl.arange(0, BK), tile * BV + tl.arange(0, BV)

    g = log2_decay(LOG_DECAY, h)
    read, write, loss = _chunk_weights(g, scale, C, REVERSE)
    gap = r[:, None] - r[None, :] if REVERSE else r[None, :] - r[:, None]
    M = tl.where(gap >= 0, scale * tl.exp2(g * tl.maximum(gap, 0)), 0.0)

    span_lo, span_hi = s * span, tl.minimum((s + 1) * span, total)
    first, last = _documents_ending_by(CU, documents, span_lo), _documents_ending_by(CU, documents, span_hi - 1)
    for document in tl.range(first, last + 1, disable_licm=True):  # hoisted addresses would spill registers
        start, end = tl.load(CU + document), tl.load(CU + document + 1)
        lo, hi = tl.maximum(start, span_lo), tl.minimum(end, span_hi)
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

        for i in tl.range(tl.cdiv(hi - lo, C), num_stages=STAGES):  # a partial chunk comes last, where the state it leaves is not used
            t = hi - (i + 1) * C if REVERSE else lo + i * C
            real = t + r >= lo if REVERSE else t + r < hi
            t = t.to(tl.int64)
            q = load_tile(Q + t * q_token + h * q_head, r, q_token, real, ck, DK, SILU_Q)
            k = load_tile(K + t * k_token + h * k_head, r, k_token, real, ck, DK, SILU_K)
            v = load_tile(V + t * v_token + h * v_head, r, v_token, real, cv, DV, SILU_V)
            A = (tl.dot(k, tl.trans(q), input_precision=PRECISION) * M).to(v.dtype)
            o = tl.dot(S.to(q.dtype), tl.trans(q), input_precision=PRECISION) * read[None, :]
            # Left in flight at the end of the loop, this product would make ptxas serialise all of them.
            S = tl.dot(tl.trans((v * write[:, None]).to(v.dtype)), k, S + S * loss, input_precision=PRECISION)
            o = tl.trans(tl.dot(tl.trans(v), A, o, input_precision=PRECISION))
            if PRE is not None:
                o = _silu_backward(load_tile(PRE + t * o_token + h * o_head, r, o_token, real, cv, DV, False), o)
            out = O + t * o_token + h * o_head + (r[:, None] * o_token + cv[None, :])
            tl.store(out, o.to(O.dtype.element_ty), real[:, None] & (cv < DV)[None, :])


@triton.jit(do_not_specialize=SIZES, debug=True)
def check_kernel(LOG_DECAY, CU, total, documents, H: tl.constexpr):
    """Checks the values on the device, so that the host never waits for them."""
    for first in range(0, H, 1024):
        h = first + tl.arange(0, 1024)
        tl.device_assert(tl.load(LOG_DECAY + h, h < H, other=0.0) <= 0, "log_decay must be at most 0, and not NaN")
    valid = (tl.load(CU) == 0) & (tl.load(CU + documents) == total)
    for first in range(0, documents, 1024):
        n = first + tl.arange(0, 1024)
        rises = tl.load(CU + n, n < documents, other=0) <= tl.load(CU + n + 1, n < documents, other=0)
        tl.device_assert(valid & rises, "cu_seqlens must rise from 0 to the number of tokens")
