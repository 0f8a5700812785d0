"""An operand of a matmul, and the ways to choose its scale in FP8."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gpu import tile_count

E4M3 = torch.float8_e4m3fn  # the format of weights and activations
E5M2 = torch.float8_e5m2  # the format of gradients
E4M3_MAX = 448.0
E5M2_MAX = 57344.0
SUM_MULTIPLE = 16  # The axis that an FP8 matmul sums over must be a multiple of this.
WIDTH_MULTIPLE = 2 * SUM_MULTIPLE  # A layer's width must be a multiple of this, as the kernels take it in two halves.
LEAST_SCALE = 2.0**-60  # This is the scale of a matrix of zeros. The product of two scales must not underflow.


class Matrix(NamedTuple):
    """An operand of a matmul: `rows` in the model's dtype, or `scale * rows` in FP8.

    FP8 matmuls need the summed axis contiguous in both operands, so FP8 is stored by rows, by columns or both.
    """

    rows: Any  # [M, K] or None
    columns: Any = None  # [K, M], padded with zeros to SUM_MULTIPLE, or None
    scale: Any = None  # an fp32 scalar in FP8, and None otherwise

    @property
    def T(self) -> "Matrix":
        return Matrix(self.rows.T) if self.scale is None else Matrix(self.columns, self.rows, self.scale)

    def of_columns(self, start: int, stop: int) -> "Matrix":
        """Returns a view of the columns from `start` to `stop`."""
        return Matrix(self.rows[:, start:stop], None if self.columns is None else self.columns[start:stop], self.scale)

    def of_rows(self, start: int, stop: int) -> "Matrix":
        """Returns a view of the rows from `start` to `stop`. It has no column-major layout."""
        return Matrix(self.rows[start:stop], None, self.scale)


def empty(shape: Sequence[int], dtype: torch.dtype, scale: Tensor, rows: bool = True, columns: bool = True) -> Matrix:
    """Allocates an FP8 matrix `[M, K]` in the layouts that are wanted."""
    M, K = shape
    return Matrix(
        scale.new_empty((M, K), dtype=dtype) if rows else None,
        scale.new_empty((K, tile_count(M, SUM_MULTIPLE) * SUM_MULTIPLE), dtype=dtype) if columns else None,
        scale,
    )


def bounded_scale(bound: float, device: torch.device) -> Tensor:
    """Returns the E4M3 scale of values that are known not to exceed `bound`."""
    return constant(bound / E4M3_MAX, device)


def peak(x: Tensor) -> Tensor:
    """Returns the largest magnitude, in fp32. It is NaN if any value is."""
    return torch.linalg.vector_norm(x.detach(), torch.inf, dtype=torch.float32)


@functools.cache
def constant(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)
