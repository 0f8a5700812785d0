"""The forward and backward pass of a set of experts, each of which is a GLU.

With the experts' weights `up` `[E, 2 width, d]` and `down` `[E, d, width]`, a token n that chose the experts e_k gets

    y = sum_k weights_k (f(a_k) * b_k) down[e_k]^T,  where  [a_k, b_k] = n up[e_k]^T

The backward pass needs only the *factors* `[a, b]` of each row. It takes the gradient of a routing weight from the
hidden values, so nothing of the size `[rows, d]` is kept. No step uses an atomic sum of floats, so results repeat.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..sublayers.matrix import Matrix
from .plan import TILES, Plan, empty_plan
from .reference import TorchSteps


class Operands(NamedTuple):
    """The experts' weights as matmuls take them. In FP8, `lengths` have moved from the rows of `up` into `down`."""

    up: Matrix
    down: Matrix
    lengths: Tensor | None = None


class Passes:
    """Runs the passes in the dtype of the tensors. `fp8.py` has a subclass that rounds the operands."""

    saturated: Tensor | None = None

    def __init__(self, backend: str, silu: bool) -> None:
        self.silu = silu
        self._tile = TILES[backend]
        self.steps = steps_of(backend)

    def plan(self, chosen: Tensor, experts: int, count: int | None = None) -> Plan:
        plan = empty_plan(chosen, experts, self._tile, count)
        self.steps.arrange(chosen, plan)
        return plan

    def operands(self, up: Tensor, down: Tensor) -> Operands:
        return Operands(Matrix(up), Matrix(down))

    def first_matmul(self, n: Matrix, operands: Operands, plan: Plan) -> tuple[Matrix, Matrix]:
        """Returns the factors and the hidden values of each row, for the tokens n `[N, d]`."""
        rows, width, d = len(plan.choices), operands.down.rows.shape[2], n.rows.shape[1]
        gathered = self._activation((rows, d), n, n.scale)
        self.steps.gather(n.rows, plan, gathered)
        factors = self._activation((rows, 2 * width), n, n.scale)
        hidden = self._activation((rows, width), n, self._hidden_scale(n))
        self.steps.glu_matmul(gathered, operands.up, plan, self.silu, operands.lengths, factors, hidden)
        return factors, hidden

    def second_matmul(
        self, hidden: Matrix, down: Matrix, plan: Plan, weights: Tensor, base: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Returns `base + y`."""
        return self.steps.combine(self.steps.matmul(hidden, down, plan, dtype), plan.slots, weights, base)

    def backward(
        self,
        dy: Matrix,
        n: Matrix,
        operands: Operands,
        plan: Plan,
        weights: Tensor,
        factors: Matrix,
        dn_base: Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the gradients of n, with `dn_base` added, of `up`, of `down` and of the routing `weights`."""
        steps, lengths = self.steps, operands.lengths
        rows, width, d = len(plan.choices), factors.rows.shape[1] // 2, n.rows.shape[1]
        up_factors, down_factors = weight_factors(lengths)

        dy_rows = self._gradient((rows, d), dy)
        steps.gather(dy.rows, plan, dy_rows)
        hidden = self._activation((rows, width), n, self._hidden_scale(n, weights), transposed=True)
        d_factors = self._gradient((rows, 2 * width), dy)
        row_weights = weights.flatten()[plan.choices]  # Any weight will do for padding, whose dy and factors are 0.
        d_row_weights = steps.glu_backward_matmul(
            dy_rows, self._transposed(operands.down), plan, self.silu, lengths, row_weights, factors, hidden,
            d_factors, self.saturated,
        )  # fmt: skip
        d_down = steps.weight_gradient(dy_rows, hidden, plan, dtype, None, down_factors)
        del dy_rows, hidden

        n_rows = self._activation((rows, d), n, n.scale, transposed=True)
        steps.gather(n.rows, plan, n_rows)
        d_up = steps.weight_gradient(d_factors, n_rows, plan, dtype, up_factors, None)
        del n_rows
        dn_rows = steps.matmul(d_factors, self._transposed(operands.up), plan, dtype)
        del d_factors
        dn = steps.combine(dn_rows, plan.slots, None, dn_base)
        return dn, d_up, d_down, d_row_weights[plan.slots].masked_fill_(plan.slots < 0, 0)

    def _activation(self, shape: Sequence[int], n: Matrix, scale: Any, transposed: bool = False) -> Matrix:
        """Allocates an operand. If `transposed`, only its `T` will be read."""
        return Matrix(n.rows.new_empty(shape))

    def _gradient(self, shape: Sequence[int], dy: Matrix) -> Matrix:
        return Matrix(dy.rows.new_empty(shape))

    def _hidden_scale(self, n: Matrix, weights: Tensor | None = None) -> Tensor | None:
        """Returns the FP8 scale of the hidden values, or of their product with the routing weights."""
        return None

    def _transposed(self, w: Matrix) -> Matrix:
        if self._tile == 1:  # PyTorch multiplies a transposed view as it is.
            return Matrix(w.rows.mT)
        out = Matrix(None, w.rows.new_empty(w.rows.mT.shape))
        self.steps.cast_weights(w.rows, out, None, None)
        return Matrix(out.columns)


def steps_of(backend: str) -> Any:
    if backend == "triton":
        from .launcher import TritonSteps

        return TritonSteps()
    return TorchSteps()


def weight_factors(lengths: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Returns the factors by which FP8 multiplies the rows of `up` and the columns of `down`."""
    if lengths is None:
        return None, None
    of_a, of_b = lengths.chunk(2, 1)
    return lengths.reciprocal(), of_a * of_b
