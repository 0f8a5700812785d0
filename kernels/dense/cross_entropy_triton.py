# mypy: allow-untyped-defs
"""The Triton kernel that turns a row of logits into its loss and, in place, its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2

MAX_BLOCK = 16384  # logits that a program holds at a time
LOGITS_PER_WARP = 1024


@triton.jit
def cross_entropy_kernel(
    LOGITS, TARGETS, LOSSES, VOCAB: tl.constexpr, BLOCK: tl.constexpr, IGNORE: tl.constexpr, GRADIENT: tl.constexpr,
    Z_LOSS: tl.constexpr,
):  # fmt: skip
    """Computes `loss = logsumexp(x) - x[target]`, `x <- (1 + 2 Z_LOSS logsumexp(x)) softmax(x) - one_hot(target)`.

    The second pass reads from cache.
    """
    row = tl.program_id(0).to(tl.int64)
    X = LOGITS + row * VOCAB
    target = tl.load(TARGETS + row)
    columns = tl.arange(0, BLOCK)
    peak = -float("inf")
    mass = 0.0  # the sum of exp(x - peak) so far
    for first in range(0, VOCAB, BLOCK):
        x = tl.load(X + first + columns, first + columns < VOCAB, -float("inf"), eviction_policy="evict_last")
        x = x.to(tl.float32)
        higher = tl.maximum(peak, tl.max(x))
        mass = mass * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
        peak = higher
    log_total = peak + tl.log(mass)
    chosen = tl.load(X + target, (target >= 0) & (target < VOCAB), other=float("nan")).to(tl.float32)
    tl.store(LOSSES + row, tl.where(target == IGNORE, 0.0, log_total - chosen))
    if GRADIENT:
        tl.debug_barrier()  # the target's logit is read before any thread overwrites it
        hot = target.to(tl.int32)
        for first in range(0, VOCAB, BLOCK):
            at = first + columns
            x = tl.load(X + at, at < VOCAB, eviction_policy="evict_first").to(tl.float32)
            p = tl.exp(x - log_total)
            if Z_LOSS != 0:
                p *= 1 + 2 * Z_LOSS * log_total
            gradient = tl.where(target == IGNORE, 0.0, p - (at == hot))
            tl.store(X + at, gradient.to(LOGITS.dtype.element_ty), at < VOCAB)


def launch(logits: Tensor, targets: Tensor, ignore: int, with_gradient: bool, z_loss: float = 0.0) -> Tensor:
    """Returns each row's loss, which is 0 where the target is `ignore`. `with_gradient` overwrites the logits."""
    rows, vocab = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    block = min(next_power_of_2(vocab), MAX_BLOCK)
    with on_device_of(logits):
        cross_entropy_kernel[(rows,)](
            LOGITS=logits, TARGETS=targets, LOSSES=losses, IGNORE=ignore, GRADIENT=with_gradient, Z_LOSS=z_loss,
            VOCAB=vocab, BLOCK=block, num_warps=max(1, block // LOGITS_PER_WARP),
        )  # fmt: skip
    return losses
