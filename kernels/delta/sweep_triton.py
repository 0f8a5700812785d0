# mypy: allow-untyped-defs
"""The Triton kernels that take the delta rule's state through time. `launcher.py` calls them.

The tokens are cut into equal *spans*, and a chunk belongs to the span that holds its first token. So the work of a
program depends on neither the batch size nor the documents' lengths. Where a document crosses into the next span, its
state is *carried*:

    fold_kernel    each span's local state `own` and its transition M, for the document that leaves it
    carry_kernel   a scan over those, which gives the state that enters each span
    sweep_kernel   the outputs of one span, chunk by chunk, with the state in registers

X is v, or `beta v` if WEIGHTED. With REVERSE, time runs backward, X is do, and the state is the gradient dS. A program
holds BV columns of the state, transposed, so that it feeds each matmul from registers. In memory a state is [DK, DV].
With a decay per channel, Q, K, WRITING and DECAYS are those of `channel_prepare_triton.py`. Otherwise the last two are
None. `passes.py` has the formulas, and `tiles_triton.py` the names that all kernels share.
"""

import triton
import triton.language as tl

from ..lightning.sweep_triton import documents_ending_by
from ..relaunch import relaunched
from ..tiles_triton import SIZES, load_tile, store_tile
from .gates_triton import BETA, DECAY, DECAY_MINUS_1, ERASE, LOG2_DECAY, READ, ROWS, WHOLE, WRITE, load_gate

LOOKAHEAD = tl.constexpr(128)  # `_chunks_that_count` sums the decays of this many chunks at once.


@relaunched
@triton.jit(do_not_specialize=SIZES)
def fold_kernel(
    Q, K, WRITING, X, GATES, DECAYS, W, P, CU, INITIAL, CARRY, TRANSITIONS, CROSSED,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, x_token: tl.constexpr, x_head,
    total, span, documents,
    H: tl.constexpr, G: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    REVERSE: tl.constexpr, WEIGHTED: tl.constexpr, HORIZON: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes the state that would leave span s if none entered it, and writes it to the next span's CARRY.

    Unless TRANSITIONS is None, DK further columns start as I and read values of zero, so they end as the span's M.
    CROSSED then says whether M is needed. Chunks whose part has decayed below 2^-HORIZON are not read.
    """
    OWN_TILES: tl.constexpr = (DV + BV - 1) // BV
    TILES: tl.constexpr = OWN_TILES if TRANSITIONS is None else OWN_TILES + (DK + BV - 1) // BV
    tile = tl.program_id(0) % TILES
    slot = (tl.program_id(0) // TILES).to(tl.int64)
    s = tl.program_id(0) // TILES // H
    h = slot % H
    ck = tl.arange(0, BK)
    cv = tile * BV + tl.arange(0, BV)
    cm = cv - OWN_TILES * BV  # These are the same columns, counted within M.

    edge = tl.minimum((s if REVERSE else s + 1) * span, total)
    document = tl.minimum(documents_ending_by(CU, documents, edge), documents - 1)
    start, end = tl.load(CU + document), tl.load(CU + document + 1)
    first, last, enters, leaves = _chunks_in_span(start, end, s, span, C, REVERSE)
    block = (start // C + document).to(tl.int64) * H + h  # This indexes the document's first chunk.
    count = _chunks_that_count(GATES + block * (ROWS * C), first, last, H, C, REVERSE, HORIZON)
    is_whole = count == last - first
    crossed = enters & leaves & is_whole
    if TRANSITIONS is not None:
        tl.store(CROSSED + slot, crossed.to(tl.int32), tile == 0)

    if leaves & (crossed | (tile < OWN_TILES)):
        S = tl.where(cm[:, None] == ck[None, :], 1.0, 0.0)
        if INITIAL is not None:
            initial = INITIAL + (document.to(tl.int64) * H + h) * (DK * DV)
            S += _load_state(initial, ck, cv, DK, DV, wanted=is_whole & ~enters)
        S = _pass_chunks(
            S, Q=Q + h // (H // G) * q_head, K=K + h // (H // G) * k_head, X=X + h * x_head,
            WRITING=WRITING, DECAYS=DECAYS,
            GATES=GATES, W=W, P=P, O=None, U=None, STATES=None, q_token=q_token, k_token=k_token, x_token=x_token,
            start=start, end=end, block=block, first=first if REVERSE else last - count, count=count, cv=cv,
            H=H, DK=DK, DV=DV, BK=BK, C=C, REVERSE=REVERSE, WEIGHTED=WEIGHTED, PRECISION=PRECISION, STAGES=STAGES,
        )  # fmt: skip
        _store_state(CARRY + (slot - H if REVERSE else slot + H) * (DK * DV), ck, cv, DK, DV, S)
        if TRANSITIONS is not None:
            _store_state(TRANSITIONS + slot * (DK * DK), ck, tl.where(cm >= 0, cm, DK), DK, DK, S)


@relaunched
@triton.jit(do_not_specialize=SIZES)
def carry_kernel(
    CARRY, TRANSITIONS, CROSSED, spans,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, SLICE: tl.constexpr,
    REVERSE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes `CARRY[s + 1] += M[s] CARRY[s]`, or in reverse `CARRY[s - 1] += M[s]^T CARRY[s]`, for each s in turn."""
    h = tl.program_id(0).to(tl.int64)
    ck = tl.arange(0, BK)
    cv = tl.program_id(1) * BV + tl.arange(0, BV)
    for i in tl.range(1, spans - 1, num_stages=1):  # No document both enters and leaves the first span or the last.
        slot = (spans - 1 - i if REVERSE else i) * H + h
        if tl.load(CROSSED + slot) != 0:
            following = CARRY + (slot - H if REVERSE else slot + H) * (DK * DV)
            S = _load_state(following, ck, cv, DK, DV, wanted=True)
            for first in tl.range(0, DK, SLICE, num_stages=1):
                inner = first + tl.arange(0, SLICE)
                at = inner[:, None] * DK + ck[None, :] if REVERSE else ck[None, :] * DK + inner[:, None]
                M = tl.load(TRANSITIONS + slot * (DK * DK) + at, (inner < DK)[:, None] & (ck < DK)[None, :], other=0.0)
                entering = _load_state(CARRY + slot * (DK * DV), inner, cv, DK, DV, wanted=True)
                S = tl.dot(entering, M, S, input_precision=PRECISION)
            _store_state(following, ck, cv, DK, DV, S)
        tl.debug_barrier()  # Other threads of this program read that state next.


@relaunched
@triton.jit(do_not_specialize=SIZES)
def sweep_kernel(
    Q, K, WRITING, X, GATES, DECAYS, W, P, CU, INITIAL, CARRY, O, U, STATES, FINAL,
    q_token: tl.constexpr, q_head, k_token: tl.constexpr, k_head, x_token: tl.constexpr, x_head,
    total, span, documents,
    H: tl.constexpr, G: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    REVERSE: tl.constexpr, WEIGHTED: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Advances one head's state through one span, and fills each of the following results that is not None.

    O        the outputs
    U        U, or in reverse dR
    STATES   the transposed state that enters each chunk
    FINAL    the state that leaves each document that has tokens
    """
    TILES: tl.constexpr = (DV + BV - 1) // BV
    slot = (tl.program_id(0) // TILES).to(tl.int64)
    s = tl.program_id(0) // TILES // H
    h = slot % H
    ck = tl.arange(0, BK)
    cv = tl.program_id(0) % TILES * BV + tl.arange(0, BV)

    first_document = documents_ending_by(CU, documents, s * span)
    last_document = documents_ending_by(CU, documents, tl.minimum((s + 1) * span, total) - 1)
    # Addresses that were hoisted out of this loop would spill from the registers.
    for document in tl.range(first_document, last_document + 1, disable_licm=True):
        start, end = tl.load(CU + document), tl.load(CU + document + 1)
        first, last, enters, leaves = _chunks_in_span(start, end, s, span, C, REVERSE)
        own = (tl.cast(document, tl.int64) * H + h) * (DK * DV)
        state = CARRY + slot * (DK * DV)
        if INITIAL is not None:
            if not enters:
                state = INITIAL + own
            enters = True
        S = tl.zeros([BV, BK], tl.float32)
        if enters:
            S = _load_state(state, ck, cv, DK, DV, wanted=True)
        S = _pass_chunks(
            S, Q=Q + h // (H // G) * q_head, K=K + h // (H // G) * k_head, X=X + h * x_head,
            WRITING=WRITING, DECAYS=DECAYS,
            GATES=GATES, W=W, P=P, O=O, U=U, STATES=STATES, q_token=q_token, k_token=k_token, x_token=x_token,
            start=start, end=end, block=(start // C + document).to(tl.int64) * H + h,
            first=first, count=last - first, cv=cv,
            H=H, DK=DK, DV=DV, BK=BK, C=C, REVERSE=REVERSE, WEIGHTED=WEIGHTED, PRECISION=PRECISION, STAGES=STAGES,
        )  # fmt: skip
        if FINAL is not None:  # noqa: SIM102 (Triton decides the outer condition when it compiles.)
            if (first < last) & ~leaves:
                _store_state(FINAL + own, ck, cv, DK, DV, S)


@triton.jit
def _pass_chunks(
    S, Q, K, WRITING, X, GATES, DECAYS, W, P, O, U, STATES,
    q_token: tl.constexpr, k_token: tl.constexpr, x_token: tl.constexpr,
    start, end, block, first, count, cv,
    H: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, C: tl.constexpr,
    REVERSE: tl.constexpr, WEIGHTED: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Advances S over `count` chunks of a document, from its `first` on. `block` is `slot * H + h` of its chunk 0."""
    r = tl.arange(0, C)
    ck = tl.arange(0, BK)
    square = r[:, None] * C + r[None, :]
    for step in tl.range(count, num_stages=STAGES):
        i = first + (count - 1 - step if REVERSE else step)
        real = start + i * C + r < end
        t = (start + i * C).to(tl.int64)
        here = block + i.to(tl.int64) * H
        rows = (t * H + block % H) * DV  # This is the chunk's offset in O and U.
        gates = GATES + here * (ROWS * C)
        k = load_tile(K + t * k_token, r, k_token, real, ck, DK)
        x = tl.trans(load_tile(X + t * x_token, r, x_token, real, cv, DV))
        w = tl.load(W + here * (C * C) + square)
        if REVERSE or O is not None:
            q = load_tile(Q + t * q_token, r, q_token, real, ck, DK)
            p = tl.load(P + here * (C * C) + square)

        # Each gate is read only where it is used. Held through the whole step, they would make registers spill.
        entering = S.to(k.dtype)
        if STATES is not None:
            store_tile(STATES + here * (DK * DV), cv, DK, cv < DV, ck, DK, entering)
        if DECAYS is not None:
            writing = load_tile(WRITING + (t * H + block % H) * DK, r, H * DK, real, ck, DK)
            decays = DECAYS + here * (2 * DK)
            if REVERSE:
                du = tl.dot(entering, tl.trans(writing), input_precision=PRECISION)
                du = tl.dot(x, p, du, input_precision=PRECISION)
                u = tl.dot(du.to(k.dtype), w, du, input_precision=PRECISION)
                S = tl.dot(x, q, _decayed_by_channel(S, decays, DK, k.dtype), input_precision=PRECISION)
                S = tl.dot(u.to(k.dtype), k, S, input_precision=PRECISION)
            else:
                R = x.to(tl.float32) if WEIGHTED else x * load_gate(gates, BETA, C)[None, :]
                R = tl.dot(entering, tl.trans(k), R, input_precision=PRECISION)
                u = tl.dot(R.to(k.dtype), tl.trans(w), R, input_precision=PRECISION)
                S = _decayed_by_channel(S, decays, DK, k.dtype)
                S = tl.dot(u.to(k.dtype), writing, S, input_precision=PRECISION)
        elif REVERSE:
            found = tl.dot(entering, tl.trans(k), input_precision=PRECISION)
            du = tl.dot(x, p, found * load_gate(gates, WRITE, C)[None, :], input_precision=PRECISION)
            u = tl.dot(du.to(k.dtype), w, du, input_precision=PRECISION)
            read = x * load_gate(gates, READ, C)[None, :]
            S = tl.dot(read.to(k.dtype), q, _decayed(S, gates, C, k.dtype), input_precision=PRECISION)
            erased = u * -(load_gate(gates, BETA, C) * load_gate(gates, ERASE, C))[None, :]
            S = tl.dot(erased.to(k.dtype), k, S, input_precision=PRECISION)
        else:
            found = tl.dot(entering, tl.trans(k), input_precision=PRECISION)
            if WEIGHTED:
                R = x - found * (load_gate(gates, ERASE, C) * load_gate(gates, BETA, C))[None, :]
            else:
                R = (x - found * load_gate(gates, ERASE, C)[None, :]) * load_gate(gates, BETA, C)[None, :]
            u = tl.dot(R.to(k.dtype), tl.trans(w), R, input_precision=PRECISION)
            written = u * load_gate(gates, WRITE, C)[None, :]
            S = tl.dot(written.to(k.dtype), k, _decayed(S, gates, C, k.dtype), input_precision=PRECISION)
        if O is not None:
            o = tl.dot(entering, tl.trans(q), input_precision=PRECISION)
            if DECAYS is None:
                o *= load_gate(gates, READ, C)[None, :]
            o = tl.dot(u.to(k.dtype), tl.trans(p), o, input_precision=PRECISION)
            store_tile(O + rows, r, H * DV, real, cv, DV, tl.trans(o))
        if U is not None:
            store_tile(U + rows, r, H * DV, real, cv, DV, tl.trans(u))
    return S


@triton.jit
def _decayed(S, GATES, C: tl.constexpr, OPERAND: tl.constexpr):
    return _times_decay(S, tl.load(GATES + WHOLE * C + DECAY), tl.load(GATES + WHOLE * C + DECAY_MINUS_1), OPERAND)


@triton.jit
def _decayed_by_channel(S, DECAYS, DK: tl.constexpr, OPERAND: tl.constexpr):
    ck = tl.arange(0, S.shape[1])
    decay, decay_minus_1 = tl.load(DECAYS + ck, ck < DK, other=0.0), tl.load(DECAYS + DK + ck, ck < DK, other=0.0)
    return _times_decay(S, decay[None, :], decay_minus_1[None, :], OPERAND)


@triton.jit
def _times_decay(S, decay, decay_minus_1, OPERAND: tl.constexpr):
    """Computes `c_last S`. A rounded decay near 1 would drift over many chunks, which matters except in bf16."""
    if tl.bfloat16 == OPERAND:
        return S * decay
    else:
        is_slow = decay > 0.5
        return S * tl.where(is_slow, 1.0, decay) + S * tl.where(is_slow, decay_minus_1, 0.0)


@triton.jit
def _chunks_in_span(start, end, s, span, C: tl.constexpr, REVERSE: tl.constexpr):
    """Returns a document's chunks `first` to `last` in span s, and whether its state enters and leaves the span."""
    first = tl.cdiv(tl.maximum(s * span - start, 0), C)
    last = tl.maximum(tl.cdiv(tl.maximum(tl.minimum((s + 1) * span, end) - start, 0), C), first)
    has_earlier = (first > 0) & (first < last)
    has_later = (last < tl.cdiv(end - start, C)) & (first < last)
    return first, last, has_later if REVERSE else has_earlier, has_earlier if REVERSE else has_later


@triton.jit
def _chunks_that_count(
    GATES, first, last, H: tl.constexpr, C: tl.constexpr, REVERSE: tl.constexpr, HORIZON: tl.constexpr
):
    """Counts the last chunks before the state leaves the span, whose part has not decayed below 2^-HORIZON by then.

    Erasing only shrinks the state, so the decay alone bounds what the chunks before those contribute.
    """
    count = 0
    passed = 0.0
    for skipped in range(0, last - first, LOOKAHEAD):
        n = skipped + tl.arange(0, LOOKAHEAD)
        exists = n < last - first
        i = (first + n if REVERSE else last - 1 - n).to(tl.int64)
        g = tl.load(GATES + i * (H * ROWS * C) + (WHOLE * C + LOG2_DECAY), exists, other=0.0)
        count += tl.sum((exists & (passed + tl.cumsum(g, 0) - g > -HORIZON)).to(tl.int32))
        passed += tl.sum(g)
    return count


@triton.jit
def _load_state(STATE, ck, cv, DK: tl.constexpr, DV: tl.constexpr, wanted):
    """Returns the transpose of some rows and columns of a state, and zeros outside it or if it is not wanted."""
    inside = (cv < DV)[:, None] & (ck < DK)[None, :]
    return tl.load(STATE + (ck[None, :] * DV + cv[:, None]), inside & wanted, other=0.0)


@triton.jit
def _store_state(STATE, ck, cv, DK: tl.constexpr, DV: tl.constexpr, S):
    tl.store(STATE + (ck[None, :] * DV + cv[:, None]), S, (cv < DV)[:, None] & (ck < DK)[None, :])
