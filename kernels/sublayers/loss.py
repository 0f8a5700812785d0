"""Computes the head and its cross-entropy, a slice of tokens at a time, as `dense/cross_entropy.py` does."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dense.cross_entropy import (
    IGNORE,
    ROW_MULTIPLE,
    SLICE_BYTES,
    SummedLoss,
    add_head_gradient,
    linear_cross_entropy,
    slice_rows,
)
from .context import Context
from .matrix import E5M2, WIDTH_MULTIPLE, Matrix, constant, empty

SOFTMAX_SCALE = 2.0**-15  # `softmax - one_hot` is within 1, so E5M2 holds it all, down to a probability of 5e-10
# Each matmul for the weight's gradient costs a pass over its fp32 sum, so one takes this many half-size slices.
SLICES_PER_GROUP = 6


def head_loss(x: Tensor, weight: Tensor, targets: Tensor, *, context: Context, z_loss: float = 0.0) -> Tensor:
    """Computes `linear_cross_entropy`. FP8's scale has room for a `z_loss` of 0.01 up to a logsumexp of 37."""
    if len(x) == 0:  # A descriptor cannot be empty.
        return linear_cross_entropy(x, weight, targets, "torch")
    vocabulary = len(weight)
    if vocabulary % WIDTH_MULTIPLE:
        weight = F.pad(weight, (0, 0, 0, -vocabulary % WIDTH_MULTIPLE))
    of_precision = _fp8_passes if context.is_fp8 else _passes
    passes = partial(of_precision, targets=targets.contiguous(), vocabulary=vocabulary, context=context, z_loss=z_loss)
    total = SummedLoss.apply(x, weight, passes, "head_loss")
    return total / (targets != IGNORE).sum().clamp(min=1)


def _passes(
    x: Tensor, weight: Tensor, dx: Tensor, targets: Tensor, vocabulary: int, context: Context, z_loss: float
) -> tuple[list[Tensor], Tensor]:
    """Fills dx, and returns each slice's losses and the weight's gradient.

    The logits' gradient comes as unnormalised exponentials and a factor for each token. The factors are applied to dx
    and to x, which are far smaller than the logits.
    """
    steps = context.steps
    rows = slice_rows(weight, "triton")
    losses = []
    d_weight = torch.zeros_like(weight, dtype=torch.float32)
    for x_slice, dx_slice, ids in zip(*(y.split(rows) for y in (x, dx, targets))):
        d_logits, factors, own = steps.factored_softmax_gradient(x_slice, weight, vocabulary, ids, IGNORE, z_loss)
        losses.append(own)
        steps.rescale(torch.mm(d_logits, weight, out=dx_slice), row_factors=factors)
        weighted = x_slice.new_empty(x_slice.shape)
        steps.cast(x_slice, Matrix(weighted), row_factors=factors)
        add_head_gradient(d_weight, d_logits, weighted)
        del d_logits  # This frees it before the next slice's is allocated.
    return losses, d_weight


def _fp8_passes(
    x: Tensor, weight: Tensor, dx: Tensor, targets: Tensor, vocabulary: int, context: Context, z_loss: float
) -> tuple[list[Tensor], Any]:
    """Fills dx, and returns each slice's losses and the weight's gradient. FP8's range needs a normalised softmax."""
    steps = context.steps
    w = context.cast(weight)
    rows = max(1, SLICE_BYTES // (2 * len(weight) * x.element_size() * ROW_MULTIPLE)) * ROW_MULTIPLE
    scale = constant(SOFTMAX_SCALE, x.device)
    losses = []
    d_weight = None
    for x_group, dx_group, target_group in zip(*(y.split(SLICES_PER_GROUP * rows) for y in (x, dx, targets))):
        rounded = context.cast(x_group)
        by_columns = empty((len(x_group), len(weight)), E5M2, scale, rows=False)
        for start in range(0, len(x_group), rows):
            own = slice(start, start + rows)
            x_slice, ids = rounded.of_rows(own.start, own.stop), target_group[own]
            d_logits = empty((len(ids), len(weight)), E5M2, scale, columns=False)
            d_logits = d_logits._replace(columns=by_columns.columns[:, own])
            losses.append(steps.softmax_gradient(x_slice, w, x.dtype, vocabulary, ids, IGNORE, d_logits, z_loss))
            steps.matmul(d_logits, w.T, x.dtype, long_sum=True, out=dx_group[own])
            del d_logits  # This frees it before the next slice's is allocated.
        part = steps.matmul(by_columns.T, rounded.T, torch.float32, long_sum=True)
        d_weight = part if d_weight is None else d_weight.add_(part)
        del by_columns, part
    return losses, d_weight
