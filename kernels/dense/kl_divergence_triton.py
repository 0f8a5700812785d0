# mypy: allow-untyped-defs
"""The Triton kernel that turns a row of a student's and a teacher's logits into their losses and the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2

MAX_BLOCK = 8192  # logits of each model that a program holds at a time
LOGITS_PER_WARP = 512


@triton.jit
def kl_divergence_kernel(
    STUDENT, TEACHER, TARGETS, LOSSES, label_weight, VOCAB: tl.constexpr, TEACHER_VOCAB: tl.constexpr,
    BLOCK: tl.constexpr, IGNORE: tl.constexpr,
):  # fmt: skip
    """Computes `KL(p || q)` and `-log q[target]` for `q = softmax(s)` and `p = softmax(t)`, where t may be shorter.

    `KL = sum(p (t - s)) - logsumexp(t) + logsumexp(s)`, so one pass gives both. The second pass stores the gradient,
    `s <- q - (1 - label_weight) p - label_weight one_hot(target)`.
    """
    row = tl.program_id(0).to(tl.int64)
    S = STUDENT + row * VOCAB
    T = TEACHER + row * TEACHER_VOCAB
    target = tl.load(TARGETS + row)
    columns = tl.arange(0, BLOCK)
    s_peak = -float("inf")
    t_peak = -float("inf")
    s_mass = 0.0  # the sum of exp(s - s_peak) so far
    t_mass = 0.0
    gap = 0.0  # the sum of exp(t - t_peak) (t - s) so far
    for first in range(0, VOCAB, BLOCK):
        at = first + columns
        s = tl.load(S + at, at < VOCAB, -float("inf"), eviction_policy="evict_last").to(tl.float32)
        t = tl.load(T + at, at < TEACHER_VOCAB, -float("inf"), eviction_policy="evict_last").to(tl.float32)
        s_higher = tl.maximum(s_peak, tl.max(s))
        s_mass = s_mass * tl.exp(s_peak - s_higher) + tl.sum(tl.exp(s - s_higher))
        s_peak = s_higher
        t_higher = tl.maximum(t_peak, tl.max(t))
        shrink = tl.exp(t_peak - t_higher)
        masses = tl.exp(t - t_higher)
        t_mass = t_mass * shrink + tl.sum(masses)
        gap = gap * shrink + tl.sum(masses * (tl.where(at < TEACHER_VOCAB, t, 0.0) - tl.where(at < VOCAB, s, 0.0)))
        t_peak = t_higher
    s_total = s_peak + tl.log(s_mass)
    t_total = t_peak + tl.log(t_mass)
    chosen = tl.load(S + target, (target >= 0) & (target < VOCAB), other=float("nan")).to(tl.float32)
    tl.store(LOSSES + 2 * row, tl.where(target == IGNORE, 0.0, gap / t_mass + (s_total - t_total)))
    tl.store(LOSSES + 2 * row + 1, tl.where(target == IGNORE, 0.0, s_total - chosen))
    tl.debug_barrier()  # the target's logit is read before any thread overwrites it
    hot = target.to(tl.int32)
    for first in range(0, VOCAB, BLOCK):
        at = first + columns
        s = tl.load(S + at, at < VOCAB, eviction_policy="evict_first").to(tl.float32)
        t = tl.load(T + at, at < TEACHER_VOCAB, -float("inf"), eviction_policy="evict_first").to(tl.float32)
        wanted = (1 - label_weight) * tl.exp(t - t_total) + tl.where(at == hot, label_weight, 0.0)
        gradient = tl.where(target == IGNORE, 0.0, tl.exp(s - s_total) - wanted)
        tl.store(S + at, gradient.to(STUDENT.dtype.element_ty), at < VOCAB)


def launch(logits: Tensor, teacher_logits: Tensor, targets: Tensor, ignore: int, label_weight: float) -> Tensor:
    """Returns each row's KL and cross-entropy, which are 0 where the target is `ignore`. It overwrites the logits."""
    rows, vocab = logits.shape
    losses = logits.new_empty((rows, 2), dtype=torch.float32)
    block = min(next_power_of_2(vocab), MAX_BLOCK)
    with on_device_of(logits):
        kl_divergence_kernel[(rows,)](
            STUDENT=logits, TEACHER=teacher_logits, TARGETS=targets, LOSSES=losses, label_weight=float(label_weight),
            VOCAB=vocab, TEACHER_VOCAB=teacher_logits.shape[1], BLOCK=block, IGNORE=ignore,
            num_warps=max(1, block // LOGITS_PER_WARP),
        )  # fmt: skip
    return losses
