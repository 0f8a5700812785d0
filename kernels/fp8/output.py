"""The last matmul of a sublayer, fused with the sum into the residual stream."""

from typing import Any

import torch
from torch import Tensor

from ..derivatives import refuse_differentiated_backward
from .context import Context
from .matrix import E4M3, Fp8, bounded_scale, empty


def add_gated_output(
    residual: Tensor, x: Tensor, gate: Tensor, weight: Tensor, *, eps: float, context: Context
) -> Tensor:
    """Computes `residual + (norm(x) * sigmoid(gate)) W^T`. The gated values cannot exceed `sqrt(d)`."""
    return _GatedOutput.apply(residual, x, gate, weight, eps, context)


def add_output(residual: Tensor, y: Tensor, weight: Tensor, *, context: Context) -> Tensor:
    """Returns `residual + y W^T` for a y that has no known bound, which costs a pass to find its largest value."""
    return _Output.apply(residual, y, weight, context)


class _GatedOutput(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, context: Context
    ) -> Tensor:
        N, d = x.shape
        y = empty((N, d), E4M3, bounded_scale(d**0.5, x.device), columns=False)
        inverse_rms = context.steps.normalise(x, gate, eps, y)
        w = context.cast(weight)
        ctx.save_for_backward(x, gate, inverse_rms, y.rows, y.scale, w.columns, w.scale)
        ctx.context = context
        return context.steps.add_matmul(y, w, residual)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        x, gate, inverse_rms, y_rows, y_scale, w_columns, w_scale = ctx.saved_tensors
        context = ctx.context
        y = context.with_columns(Fp8(y_rows, None, y_scale))
        dy, d_weight = _matmul_backward(d_out, y, Fp8(None, w_columns, w_scale), context)
        dx, d_gate = context.steps.gated_norm_backward(dy, x, gate, inverse_rms)
        return d_out, dx, d_gate, d_weight, None, None


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, y: Tensor, weight: Tensor, context: Context) -> Tensor:
        rounded = context.cast(y)
        w = context.cast(weight)
        ctx.save_for_backward(rounded.columns, rounded.scale, w.columns, w.scale)
        ctx.context = context
        return context.steps.add_matmul(rounded, w, residual)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        y_columns, y_scale, w_columns, w_scale = ctx.saved_tensors
        y = Fp8(None, y_columns, y_scale)
        dy, d_weight = _matmul_backward(d_out, y, Fp8(None, w_columns, w_scale), ctx.context)
        return d_out, dy, d_weight, None


def _matmul_backward(d_out: Tensor, y: Fp8, w: Fp8, context: Context) -> tuple[Tensor, Tensor]:
    """Returns the gradients of y and w in `y w^T`."""
    refuse_differentiated_backward("An FP8 matmul")
    rounded = context.cast_gradient(d_out)
    dy = context.steps.matmul(rounded, w.T, d_out.dtype)
    return dy, context.steps.matmul(rounded.T, y.T, d_out.dtype, long_sum=True)
