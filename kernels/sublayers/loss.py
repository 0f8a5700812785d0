"""Computes the head and its cross-entropy in FP8, a slice of tokens at a time, as `dense/cross_entropy.py` does."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dense.cross_entropy import IGNORE, ROW_MULTIPLE, SLICE_BYTES
from ..derivatives import refuse_differentiated_backward
from .context import Fp8Context
from .matrix import E5M2, WIDTH_MULTIPLE, constant, empty

SOFTMAX_SCALE = 2.0**-15  # `softmax - one_hot` is within 1, so E5M2 holds it all, down to a probability of 5e-10
# Each matmul for the weight's gradient costs a pass over its fp32 sum, so one takes this many half-size slices.
SLICES_PER_GROUP = 6


def head_loss(x: Tensor, weight: Tensor, targets: Tensor, *, context: Fp8Context, z_loss: float = 0.0) -> Tensor:
    """Computes `linear_cross_entropy` in FP8. The scale has room for a `z_loss` of 0.01 up to a logsumexp of 37."""
    vocabulary = len(weight)
    if vocabulary % WIDTH_MULTIPLE:
        weight = F.pad(weight, (0, 0, 0, -vocabulary % WIDTH_MULTIPLE))
    total = _SummedLoss.apply(x, weight, targets.contiguous(), vocabulary, context, z_loss)
    return total / (targets != IGNORE).sum().clamp(min=1)


class _SummedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while a slice's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, vocabulary: int, context: Fp8Context, z_loss: float
    ) -> Tensor:
        steps = context.steps
        w = context.cast(weight)
        rows = max(1, SLICE_BYTES // (2 * len(weight) * x.element_size() * ROW_MULTIPLE)) * ROW_MULTIPLE
        scale = constant(SOFTMAX_SCALE, x.device)
        dx = x.new_empty(x.shape)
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
        ctx.save_for_backward(dx, d_weight)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple:
        refuse_differentiated_backward("head_loss")
        dx, d_weight = ctx.saved_tensors
        d_loss = d_loss.view(1)  # A 0-d factor would first be rounded to the dtype of dx.
        scaled_dx = torch.mul(dx, d_loss, out=torch.empty_like(dx))
        scaled_d_weight = torch.mul(d_weight, d_loss, out=torch.empty_like(d_weight, dtype=dx.dtype))
        return scaled_dx, scaled_d_weight, None, None, None, None
