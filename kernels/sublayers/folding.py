"""Folds a norm's gain into the weight of the matmul after it."""

from typing import Any

import torch
from torch import Tensor


def with_gain(weight: Tensor, gain: Tensor | None) -> Tensor:
    """Returns `weight * gain` for a weight `[outputs, d]` and a gain `[d]`, or the weight itself without a gain."""
    return weight if gain is None else _Fold.apply(weight, gain)


class _Fold(torch.autograd.Function):
    """Sums the gain's gradient with a matmul, because PyTorch is slow to sum the columns of a tall matrix."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gain: Tensor) -> Tensor:
        ctx.save_for_backward(weight, gain)
        return weight * gain

    @staticmethod
    def backward(ctx: Any, d_folded: Tensor) -> tuple[Tensor, Tensor]:
        weight, gain = ctx.saved_tensors
        return d_folded * gain, weight.new_ones(len(weight)) @ (d_folded * weight)
