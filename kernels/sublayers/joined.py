"""Holds the gradients of a projection's results side by side, as the one operand of its backward matmuls."""

from torch import Tensor

from ..handover import Slot
from .context import Context
from .matrix import Matrix


class JoinedGradient:
    """Lives as long as a projection's autograd node, and holds memory only during the backward pass.

    The op that reads a result may write its gradient straight into a slot here, which saves a pass over it.

    Args:
        x: the projection's input.
        bounds: the columns of each result.
    """

    def __init__(self, x: Tensor, bounds: list[tuple[int, int]], context: Context) -> None:
        self._like = x.new_empty(len(x), 0)
        self._bounds = bounds
        self._context = context
        self._matrix: Matrix | None = None
        self.opened: set[int] = set()  # the results whose slots are filled

    def part(self, index: int) -> Matrix:
        """Returns the columns of one result."""
        if self._matrix is None:
            self._matrix = self._context.gradient((len(self._like), self._bounds[-1][1]), self._like)
        return self._matrix.of_columns(*self._bounds[index])

    def open_slot(self, index: int) -> Slot:
        self.opened.add(index)
        part = self.part(index)
        return Slot(part.rows, part.scale)

    def add(self, index: int, d_result: Tensor | None, slope: Tensor | None = None) -> None:
        """Completes a result's columns with the gradient that autograd brought, and with SiLU's stored `slope`."""
        part, context = self.part(index), self._context
        if index in self.opened:
            if d_result is None:
                if part.columns is not None:
                    context.steps.transpose(part, context.saturated)
                return
            # Other ops have read the result too.
            d_result = d_result + (part.rows if part.scale is None else part.rows.to(d_result.dtype) * part.scale)
        context.steps.cast(d_result, part, slope=slope, saturated=context.saturated)

    def take(self) -> Matrix:
        """Returns the whole operand and forgets it, so that the next backward pass starts anew."""
        matrix, self._matrix, self.opened = self._matrix, None, set()
        assert matrix is not None
        return matrix
