"""The experts' passes in FP8, with the scales of the dense GLU, which `sublayers/gated_unit.py` explains."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..short_conv.reference import Conv
from ..sublayers.gated_unit import LEAST_LENGTH, row_lengths
from ..sublayers.matrix import E4M3, E5M2, LEAST_SCALE, Matrix, bounded_scale, empty, peak
from ..sublayers.reference import measured_scale
from .passes import Operands, Passes, weight_factors


class Fp8Passes(Passes):
    """Takes tokens whose values cannot exceed `sqrt(d)`, after the convolution `conv` if there is one."""

    def __init__(self, backend: str, silu: bool, conv: Conv | None, saturated: Tensor) -> None:
        super().__init__(backend, silu)
        self._conv = conv
        self.saturated = saturated

    def operands(self, up: Tensor, down: Tensor) -> Operands:
        lengths = row_lengths(up.flatten(0, 1), self._conv).clamp_(min=LEAST_LENGTH).view(up.shape[:2])
        up_factors, down_factors = weight_factors(lengths)
        assert down_factors is not None
        up8 = _empty_weights(up, bounded_scale(1.0, up.device))
        down8 = _empty_weights(down, (measured_scale(down) * down_factors.amax()).clamp_(min=LEAST_SCALE))
        self.steps.cast_weights(up, up8, up_factors, None)
        self.steps.cast_weights(down, down8, None, down_factors)
        return Operands(up8, down8, lengths)

    def _activation(self, shape: Sequence[int], n: Matrix, scale: Any, transposed: bool = False) -> Matrix:
        return empty(shape, E4M3, scale, rows=not transposed, columns=transposed)

    def _gradient(self, shape: Sequence[int], dy: Matrix) -> Matrix:
        return empty(shape, E5M2, dy.scale)

    def _hidden_scale(self, n: Matrix, weights: Tensor | None = None) -> Tensor:
        scale = bounded_scale(n.rows.shape[1], n.rows.device)
        return scale if weights is None else (scale * peak(weights)).clamp_(min=LEAST_SCALE)

    def _transposed(self, w: Matrix) -> Matrix:
        return w.T


def _empty_weights(w: Tensor, scale: Tensor) -> Matrix:
    return Matrix(torch.empty_like(w, dtype=E4M3), w.new_empty(w.mT.shape, dtype=E4M3), scale)
