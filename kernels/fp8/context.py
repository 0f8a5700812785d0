"""Holds what the FP8 sublayers of one model share: their backend, and the scale of their gradients."""

from typing import Any

import torch
from torch import Tensor

from . import reference
from .matrix import E4M3, E5M2, LEAST_SCALE, Fp8, empty, measured_scale, peak

TOP = 4.0  # the largest gradient at the top of the stack, in E5M2, which leaves the layers below 14,000 times as much


class Context:
    """Holds one gradient scale for a whole backward pass, which E5M2's range allows. It is measured at the start."""

    def __init__(self, backend: str, device: torch.device) -> None:
        self.steps: Any = reference
        if backend == "triton":
            from . import launcher

            self.steps = launcher
        self.gradient_scale = torch.ones((), device=device)
        self.saturated = torch.zeros((), dtype=torch.int64, device=device)  # gradient values that did not fit

    def measuring(self, x: Tensor) -> Tensor:
        """Returns x, whose gradient will then set the gradients' scale. Every sublayer must come before it."""
        return _Measure.apply(x, self.gradient_scale)

    def cast_gradient(self, dy: Tensor) -> Fp8:
        out = empty(dy.shape, E5M2, self.gradient_scale)
        self.steps.cast(dy, out, saturated=self.saturated)
        return out

    def cast(self, x: Tensor) -> Fp8:
        """Casts a weight, or an activation with no known bound, at the scale of its largest value."""
        out = empty(x.shape, E4M3, measured_scale(x))
        self.steps.cast(x, out)
        return out

    def with_columns(self, x: Fp8) -> Fp8:
        """Adds the column-major layout to a matrix that has only the row-major one."""
        out = empty(x.rows.shape, x.rows.dtype, x.scale, rows=False)
        self.steps.transpose(x.rows, out.columns)
        return out._replace(rows=x.rows)


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None]:
        # A power of two, so that the rounding does not depend on how the loss is weighted.
        ctx.scale.copy_((peak(dx) / TOP).clamp(min=LEAST_SCALE).log2().ceil().exp2())
        return dx, None
