# mypy: allow-untyped-defs
"""The Triton kernels around the head's matmul outside FP8, which make a pass over the logits unnecessary.

A softmax needs no exact maximum to subtract, only a shift that keeps its exponentials in range. The target's logit is
known before the matmul, so the matmul's epilogue stores the exponentials themselves. bf16 has the range of fp32, and
they stay unnormalised: each row's factor goes to the much smaller operands of the gradients' matmuls.
"""

import triton
import triton.language as tl

from ..relaunch import relaunched

HEADROOM = tl.constexpr(60.0)  # The shift is this much above the target's logit, so a row sums to exp(loss - 60).
LARGEST_SUM = tl.constexpr(2.0**86)  # This is a loss of about 120. A row with more is shifted by its true maximum.
LEAST_GROWTH = tl.constexpr(2.0**-20)  # The z-loss factor `1 + 2 z_loss logsumexp` is a divisor, so it must not be 0.
NO_TARGET = tl.constexpr(2.0**100)  # A row without a target gets this as its target's logit.


@triton.jit
def _logits(X, W, ids, real, D: tl.constexpr, BD: tl.constexpr):
    """Returns one token's logits for a vector of ids."""
    sums = tl.zeros([ids.shape[0], BD], tl.float32)
    for start in range(0, D, BD):
        c = start + tl.arange(0, BD)[None, :]
        w = tl.load(W + ids[:, None].to(tl.int64) * D + c, real[:, None] & (c < D), other=0.0)
        sums += w.to(tl.float32) * tl.load(X + c, c < D, other=0.0).to(tl.float32)
    return tl.sum(sums, 1)


@relaunched
@triton.jit
def target_logit_kernel(X, W, TARGETS, OUT, VOCAB: tl.constexpr, D: tl.constexpr, BD: tl.constexpr):
    """Computes one row's logit for its target. A row without a target gets one that makes its exponentials 0."""
    row = tl.program_id(0).to(tl.int64)
    ids = tl.load(TARGETS + row + tl.arange(0, 1))
    is_valid = (ids >= 0) & (ids < VOCAB)
    tl.store(OUT + row, tl.sum(tl.where(is_valid, _logits(X + row * D, W, ids, is_valid, D, BD), NO_TARGET)))


@triton.jit
def _shift_by_maximum(X, W, EXPONENTIALS, VOCAB: tl.constexpr, D: tl.constexpr, BV: tl.constexpr, BD: tl.constexpr):
    """Computes a row's exponentials again, slowly. Returns their sum and their shift."""
    peak = -float("inf")
    for first in range(0, VOCAB, BV):
        ids = first + tl.arange(0, BV)
        peak = tl.maximum(peak, tl.max(tl.where(ids < VOCAB, _logits(X, W, ids, ids < VOCAB, D, BD), -float("inf"))))
    mass = 0.0
    for first in range(0, VOCAB, BV):
        ids = first + tl.arange(0, BV)
        e = tl.exp(tl.where(ids < VOCAB, _logits(X, W, ids, ids < VOCAB, D, BD), -float("inf")) - peak)
        tl.store(EXPONENTIALS + ids, e.to(EXPONENTIALS.dtype.element_ty), ids < VOCAB)
        mass += tl.sum(e)
    tl.debug_barrier()  # Another thread overwrites the target's value next.
    return mass, peak


@relaunched
@triton.jit
def subtract_target_kernel(
    EXPONENTIALS, SUMS, X, W, TARGETS, TARGET_LOGITS, FACTORS, LOSSES, stride,
    TILES: tl.constexpr, BLOCK: tl.constexpr, VOCAB: tl.constexpr, D: tl.constexpr, BV: tl.constexpr, BD: tl.constexpr,
    IGNORE: tl.constexpr, Z_LOSS: tl.constexpr,
):  # fmt: skip
    """Computes one row's loss and factor, and subtracts `1 / factor` from its target's exponential."""
    row = tl.program_id(0).to(tl.int64)
    EXPONENTIALS += row * stride
    at = tl.arange(0, BLOCK)
    mass = tl.sum(tl.load(SUMS + row * TILES + at, at < TILES, other=0.0))
    target, target_logit = tl.load(TARGETS + row), tl.load(TARGET_LOGITS + row)
    shift = target_logit + HEADROOM
    if mass > LARGEST_SUM:
        mass, shift = _shift_by_maximum(X + row * D, W, EXPONENTIALS, VOCAB, D, BV, BD)
    is_valid = (target >= 0) & (target < VOCAB)
    mass = tl.where(is_valid, mass, 1.0)
    growth = 1 + 2 * Z_LOSS * (shift + tl.log(mass))
    growth = tl.where(tl.abs(growth) < LEAST_GROWTH, LEAST_GROWTH, growth)
    of_target = tl.exp(target_logit - shift)
    tl.store(EXPONENTIALS + target, (of_target - mass / growth).to(EXPONENTIALS.dtype.element_ty), is_valid)
    loss = tl.where(is_valid, shift - target_logit + tl.log(mass), float("nan"))
    tl.store(FACTORS + row, tl.where(is_valid, growth / mass, 0.0))
    tl.store(LOSSES + row, tl.where(target == IGNORE, 0.0, loss))
