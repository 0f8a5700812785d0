"""A matrix in FP8, and the ways to choose its scale."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gpu import tile_count

E4M3 = torch.float8_e4m3fn  # of weights and activations
E5M2 = torch.float8_e5m2  # of gradients
E4M3_MAX = 448.0
E5M2_MAX = 57344.0
SUM_MULTIPLE = 16  # of the axis that a matmul sums over
WIDTH_MULTIPLE = 2 * SUM_MULTIPLE  # of a layer's width, which the kernels take in two halves
LEAST_SCALE = 2.0**-60  # for a matrix of zeros. The product of two scales must not underflow
SLOPE_STEPS = 200  # SiLU's derivative, from -0.1 to 1.1, is kept in one byte as `slope * SLOPE_STEPS + SLOPE_ZERO`
SLOPE_ZERO = 25


class Fp8(NamedTuple):
    """The matrix `scale * rows`.

    FP8 matmuls need the summed axis contiguous in both operands, so a matrix is stored by rows, by columns or both.
    """

    rows: Any  # [M, K] or None
    columns: Any  # [K, M], padded with zeros to SUM_MULTIPLE, or None
    scale: Tensor  # fp32, with no dimensions

    @property
    def T(self) -> "Fp8":
        return Fp8(self.columns, self.rows, self.scale)

    def of_columns(self, start: int, stop: int) -> "Fp8":
        """Returns a view of some columns of a matrix that has both layouts."""
        return Fp8(self.rows[:, start:stop], self.columns[start:stop], self.scale)

    def of_rows(self, start: int, stop: int) -> "Fp8":
        """Returns a view of some rows, in the row-major layout alone."""
        return Fp8(self.rows[start:stop], None, self.scale)


def empty(shape: Sequence[int], dtype: torch.dtype, scale: Tensor, rows: bool = True, columns: bool = True) -> Fp8:
    """Allocates a matrix `[M, K]` in the layouts that are wanted."""
    M, K = shape
    return Fp8(
        scale.new_empty((M, K), dtype=dtype) if rows else None,
        scale.new_empty((K, tile_count(M, SUM_MULTIPLE) * SUM_MULTIPLE), dtype=dtype) if columns else None,
        scale,
    )


def bounded_scale(bound: float, device: torch.device) -> Tensor:
    """Returns the E4M3 scale of values that are known not to exceed `bound`."""
    return constant(bound / E4M3_MAX, device)


def measured_scale(x: Tensor) -> Tensor:
    """Returns the E4M3 scale that just holds x."""
    return (peak(x) / E4M3_MAX).clamp_(min=LEAST_SCALE)


def peak(x: Tensor) -> Tensor:
    """Returns the largest magnitude, in fp32. It is NaN if any value is."""
    return torch.linalg.vector_norm(x.detach(), torch.inf, dtype=torch.float32)


@functools.cache
def constant(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)
