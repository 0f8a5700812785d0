"""The last matmul of a sublayer, fused with the sum into the residual stream."""

from typing import Any

import torch
from torch import Tensor

from ..derivatives import refuse_differentiated_backward
from .context import Context, Weight
from .folding import with_gain
from .matrix import Matrix


def add_gated_output(
    residual: Tensor,
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    gate_up: Tensor | None = None,
    gain: Tensor | None = None,
    eps: float | None,
    context: Context,
) -> Tensor:
    """Computes `residual + (gain * y) W^T` for `y = norm(x) * sigmoid(gate)`, which cannot exceed `sqrt(d)`.

    If `eps` is None there is no norm, and FP8 takes a pass to find the largest value of x, which then bounds y.
    With `gate_up` `[d, rank]`, the gate is `gate gate_up^T`, which the kernels compute on chip and never store.
    """

    def folded() -> Tensor:
        return with_gain(weight, gain)

    return _GatedOutput.apply(residual, x, gate, gate_up, folded(), folded, eps, context)


def add_output(residual: Tensor, y: Tensor, weight: Tensor, *, context: Context) -> Tensor:
    """Computes `residual + y W^T` for a y that has no known bound. FP8 takes a pass to find its largest value."""
    return _Output.apply(residual, y, weight, context)


class _GatedOutput(torch.autograd.Function):
    """Does not save y. The gated norm's backward kernel computes it again, in the layout of the weight's gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        x: Tensor,
        gate: Tensor,
        gate_up: Tensor | None,
        weight: Tensor,
        rebuild: Weight,
        eps: float | None,
        context: Context,
    ) -> Tensor:
        y = context.activation(x.shape, x, bound=None if eps is None else x.shape[1] ** 0.5)
        inverse_rms = context.steps.gated_norm(x, gate, gate_up, eps, y)
        w = context.cast(weight)
        ctx.save_for_backward(x, gate, gate_up, inverse_rms, y.scale, *context.weight_to_save(w))
        ctx.rebuild = rebuild
        ctx.context = context
        return context.steps.add_matmul(y, w, residual)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        refuse_differentiated_backward("add_gated_output")
        x, gate, gate_up, inverse_rms, y_scale, *w = ctx.saved_tensors
        context = ctx.context
        steps = context.steps
        rounded = context.cast_gradient(d_out)
        dy = steps.matmul(rounded, context.saved_weight(Matrix(*w), ctx.rebuild).T, d_out.dtype)
        y = context.activation(x.shape, x, bound=1.0, transposed=True)._replace(scale=y_scale)
        dx, d_gate, d_gate_up = steps.gated_norm_backward(dy, x, gate, gate_up, inverse_rms, y)
        d_weight = steps.matmul(rounded.T, y.T, d_out.dtype, long_sum=True)
        return d_out, dx, d_gate, d_gate_up, d_weight, None, None, None


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, y: Tensor, weight: Tensor, context: Context) -> Tensor:
        operands = context.cast(y), context.cast(weight)
        transposes = (operand.T for operand in operands)
        ctx.save_for_backward(*(tensor for rows, _, scale in transposes for tensor in (rows, scale)))
        ctx.context = context
        return context.steps.add_matmul(*operands, residual)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        refuse_differentiated_backward("add_output")
        y_transposed, y_scale, w_transposed, w_scale = ctx.saved_tensors
        steps = ctx.context.steps
        rounded = ctx.context.cast_gradient(d_out)
        dy = steps.matmul(rounded, Matrix(w_transposed, None, w_scale), d_out.dtype)
        d_weight = steps.matmul(rounded.T, Matrix(y_transposed, None, y_scale), d_out.dtype, long_sum=True)
        return d_out, dy, d_weight, None
