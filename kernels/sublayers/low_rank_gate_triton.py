# mypy: allow-untyped-defs
"""The Triton kernels of `y = x / rms(x) * sigmoid(gate up^T)` for a narrow gate. `reference.py` defines them.

X is [total, D], GATE is [total, R] and UP is [D, R]. A program takes BM rows in tiles of BN columns, and computes the
wide gate on chip. The norm needs a sum over whole rows, so each kernel makes a second pass, which reads from the cache.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched
from ..tiles_triton import sigmoid
from .tiles_triton import load_part, load_scale, round_and_store, store_part


@relaunched
@triton.jit(do_not_specialize=["total"])
def low_rank_gate_kernel(
    X, GATE, UP, SCALE, Y, INVERSE_RMS, total, gate_stride, eps,
    D: tl.constexpr, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Rounds `y / scale`, and stores each row's `1 / rms(x)`."""
    m = tl.program_id(0) * BM
    zero = tl.zeros_like(m)
    rows = m + tl.arange(0, BM)
    gate = load_part(GATE, gate_stride, m, zero, total, R, BM, BR)
    squares = tl.zeros([BM, BN], tl.float32)
    for n in tl.range(0, D, BN, num_stages=STAGES):
        x = load_part(X, D, m, n, total, D, BM, BN).to(tl.float32)
        squares += x * x
    inverse_rms = tl.rsqrt(tl.sum(squares, 1) * (1 / D) + eps)
    tl.store(INVERSE_RMS + rows, inverse_rms, rows < total)
    factors = inverse_rms[:, None] / load_scale(SCALE)
    for n in tl.range(0, D, BN, num_stages=STAGES):
        opening = sigmoid(tl.dot(gate, load_part(UP, R, zero + n, zero, D, R, BN, BR).T))
        y = load_part(X, D, m, n, total, D, BM, BN, "evict_first").to(tl.float32) * factors * opening
        store_part(Y, D, m, n, total, D, y.to(Y.dtype.element_ty), "evict_first")


@relaunched
@triton.jit(do_not_specialize=["total"])
def low_rank_gate_backward_kernel(
    DY, X, GATE, UP, INVERSE_RMS, DX, D_WIDE, D_GATE, Y_ROWS, Y_COLUMNS, SCALE, total, padded, gate_stride,
    D: tl.constexpr, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes the gradients of x, of the wide gate and of the narrow one, and rounds `y / scale` again.

    Between the two passes, DX holds the gradient of `x / rms(x)`.
    """
    m = tl.program_id(0) * BM
    zero = tl.zeros_like(m)
    rows = m + tl.arange(0, BM)
    inverse_rms = tl.load(INVERSE_RMS + rows, rows < total, other=0.0)[:, None]
    to_y = 1 / load_scale(SCALE)
    gate = load_part(GATE, gate_stride, m, zero, total, R, BM, BR)
    d_gate = tl.zeros([BM, BR], tl.float32)
    along = tl.zeros([BM], tl.float32)  # the sum of dy * y
    for n in tl.range(0, D, BN, num_stages=STAGES):
        up = load_part(UP, R, zero + n, zero, D, R, BN, BR)
        opening = sigmoid(tl.dot(gate, up.T))
        y = load_part(X, D, m, n, total, D, BM, BN).to(tl.float32) * inverse_rms * opening
        dy = load_part(DY, D, m, n, total, D, BM, BN, "evict_first").to(tl.float32)
        round_and_store(Y_ROWS, Y_COLUMNS, y * to_y, m, zero + n, total, padded, D, D, padded)
        store_part(DX, D, m, n, total, D, (dy * opening).to(DX.dtype.element_ty))
        along += tl.sum(dy * y, 1)
        d_wide = (dy * y * (1 - opening)).to(up.dtype)
        store_part(D_WIDE, D, m, n, total, D, d_wide, "evict_first")
        d_gate = tl.dot(d_wide, up, d_gate)
    store_part(D_GATE, R, m, zero, total, R, d_gate.to(D_GATE.dtype.element_ty))

    tl.debug_barrier()  # Other threads wrote the values of DX that this one reads.
    of_x = along[:, None] * (1 / D) * inverse_rms
    for i in tl.range(tl.cdiv(D, BN), num_stages=STAGES):
        n = (tl.cdiv(D, BN) - 1 - i) * BN  # The last tiles are the likeliest to be in the cache still.
        x = load_part(X, D, m, n, total, D, BM, BN, "evict_first").to(tl.float32)
        dn = load_part(DX, D, m, n, total, D, BM, BN).to(tl.float32)
        store_part(DX, D, m, n, total, D, ((dn - x * of_x) * inverse_rms).to(DX.dtype.element_ty), "evict_first")
