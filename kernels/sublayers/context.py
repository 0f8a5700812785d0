"""Decides how the sublayers of one model store the operands of their matmuls: in the model's dtype, or in FP8."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..handover import peaks_of
from . import reference
from .matrix import E4M3, E5M2, LEAST_SCALE, Matrix, bounded_scale, empty, peak

TOP = 4.0  # The largest gradient above the last block becomes this in E5M2, which leaves 14,000-fold headroom.

Weight = Callable[[], Tensor]  # builds a matmul's weight from the parameters, for example by folding a norm's into it


class Context:
    """Keeps operands in the model's dtype, in which a matmul reads them as they are, also transposed."""

    is_fp8 = False
    saturated: Tensor | None = None  # counts the gradient values that did not fit their format

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.steps: Any = reference
        if backend == "triton":
            from . import launcher

            self.steps = launcher

    def activation(self, shape: Sequence[int], like: Tensor, bound: float | None, transposed: bool = False) -> Matrix:
        """Allocates an operand whose values cannot exceed `bound` or, if that is None, the largest one of `like`.

        If `transposed`, only its `T` will be read.
        """
        return Matrix(like.new_empty(shape))

    def gradient(self, shape: Sequence[int], like: Tensor) -> Matrix:
        """Allocates a gradient, which matmuls read both as it is and transposed."""
        return Matrix(like.new_empty(shape))

    def cast(self, x: Tensor) -> Matrix:
        """Makes an operand of a weight, or of an activation with no known bound."""
        return Matrix(x)

    def cast_gradient(self, dy: Tensor) -> Matrix:
        return Matrix(dy)

    def with_columns(self, x: Matrix) -> Matrix:
        """Makes the `T` of a row-major operand readable."""
        return x

    def weight_to_save(self, w: Matrix) -> Matrix:
        """Returns what the backward pass keeps of a weight. A copy would undo ZeRO-3's sharding, so this is nothing."""
        return Matrix(None)

    def saved_weight(self, saved: Matrix, weight: Weight) -> Matrix:
        """Returns the weight of which `weight_to_save` kept `saved`."""
        return Matrix(weight().detach())

    def measuring(self, x: Tensor) -> Tensor:
        """Marks x as the output of the last sublayer, and returns it."""
        return x


class Fp8Context(Context):
    """Rounds operands to FP8. E5M2's range lets all gradients share one scale, measured as the backward pass starts."""

    is_fp8 = True
    saturated: Tensor

    def __init__(self, backend: str, device: torch.device) -> None:
        super().__init__(backend)
        self.gradient_scale = torch.ones((), device=device)
        self.saturated = torch.zeros((), dtype=torch.int64, device=device)

    def activation(self, shape: Sequence[int], like: Tensor, bound: float | None, transposed: bool = False) -> Matrix:
        scale = self.steps.measured_scale(like) if bound is None else bounded_scale(bound, like.device)
        return empty(shape, E4M3, scale, rows=not transposed, columns=transposed)

    def gradient(self, shape: Sequence[int], like: Tensor) -> Matrix:
        return empty(shape, E5M2, self.gradient_scale)

    def cast(self, x: Tensor) -> Matrix:
        out = empty(x.shape, E4M3, self.steps.measured_scale(peaks_of(x)))
        self.steps.cast(x, out)
        return out

    def cast_gradient(self, dy: Tensor) -> Matrix:
        version, out = vars(dy).pop("rounded", (None, None))
        if version != dy._version:  # Autograd may have added another gradient to dy in place since `attach_rounded`.
            out = self.gradient(dy.shape, dy)
            self.steps.cast(dy, out, saturated=self.saturated)
        return out

    def with_columns(self, x: Matrix) -> Matrix:
        out = empty(x.rows.shape, x.rows.dtype, x.scale, rows=False)._replace(rows=x.rows)
        self.steps.transpose(out)
        return out

    def weight_to_save(self, w: Matrix) -> Matrix:
        return w._replace(rows=None)

    def saved_weight(self, saved: Matrix, weight: Weight) -> Matrix:
        return saved

    def measuring(self, x: Tensor) -> Tensor:
        return _Measure.apply(x, self.gradient_scale)


def attach_rounded(dy: Tensor, rounded: Matrix) -> None:
    """Sends a gradient's FP8 copy along with it through autograd, so that `cast_gradient` need not read it again."""
    vars(dy)["rounded"] = (dy._version, rounded)


class _Measure(torch.autograd.Function):
    """Passes x through, and sets the scale of all FP8 gradients from the gradient of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None]:
        # The scale is a power of two, so that the rounding does not depend on how the loss is weighted.
        ctx.scale.copy_((peak(dx) / TOP).clamp(min=LEAST_SCALE).log2().ceil().exp2())
        return dx, None
