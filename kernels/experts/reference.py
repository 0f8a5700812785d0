"""The steps of the experts' passes in PyTorch. They define the Triton kernels, and round where those do.

An operand is a `Matrix` over a plan's rows, and a step fills the layouts that its result has. A weight is a `Matrix`
with one more axis in front, for the expert. Unlike the kernels, these steps make the host wait for the plan's bounds.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..sublayers.matrix import E5M2_MAX, Matrix
from .plan import Plan


class TorchSteps:
    def arrange(self, chosen: Tensor, plan: Plan) -> None:
        """Fills a plan for the experts `[N, K]` that the tokens chose, where -1 is no choice."""
        if chosen.is_meta:
            return
        experts, tile = len(plan.bounds) - 1, len(plan.choices) // len(plan.tile_experts)
        ordered, order = chosen.flatten().long().sort(stable=True)
        order, ordered = order[ordered >= 0], ordered[ordered >= 0]
        counts = ordered.bincount(minlength=experts)
        plan.bounds.copy_(F.pad((counts + -counts % tile).cumsum(0), (1, 0)))
        padding_before = plan.bounds[:-1] - (counts.cumsum(0) - counts)
        rows = torch.arange(len(order), device=chosen.device) + padding_before[ordered]
        plan.slots.fill_(-1).view(-1)[order] = rows.int()
        plan.choices.fill_(-1)[rows] = order.int()
        plan.tile_experts[rows // tile] = ordered.int()

    def gather(self, x: Tensor, plan: Plan, out: Matrix) -> None:
        """Copies the row of x `[N, d]` that belongs to each row's token. Padding gets zeros."""
        tokens = plan.choices.long() // plan.slots.shape[1]
        rows = _widened(x)[tokens].masked_fill(tokens[:, None] < 0, 0)
        _fill(out._replace(scale=None), slice(0, len(rows)), rows)

    def combine(self, y: Tensor, slots: Tensor, weights: Tensor | None, base: Tensor | None) -> Tensor:
        """Returns `base + sum_k weights[:, k] y[slots[:, k]]`. Weights of None are ones, and such a base is zeros."""
        parts = _widened(y[slots.long()])
        if weights is not None:
            parts = parts * weights[..., None]
        total = parts.masked_fill(slots[..., None] < 0, 0).sum(1)
        return (total if base is None else base + total).to(y.dtype)

    def cast_weights(self, w: Tensor, out: Matrix, row_factors: Tensor | None, column_factors: Tensor | None) -> None:
        """Rounds each expert's matrix times its factors. The `columns` of `out` are each expert's transpose."""
        w = _rounded(_rescaled(_widened(w), row_factors, column_factors), out)
        if out.rows is not None:
            out.rows.copy_(w)
        if out.columns is not None:
            out.columns.copy_(w.mT)

    def matmul(self, a: Matrix, w: Matrix, plan: Plan, dtype: torch.dtype) -> Tensor:
        """Returns `a w[expert]^T`."""
        out = a.rows.new_empty((len(a.rows), w.rows.shape[1]), dtype=dtype)
        for expert, rows in _spans(plan):
            out[rows] = _product(a.rows[rows], a.scale, w.rows[expert], w.scale)
        return out

    def glu_matmul(
        self, n: Matrix, up: Matrix, plan: Plan, silu: bool, lengths: Tensor | None, factors: Matrix, hidden: Matrix
    ) -> None:
        """Rounds `factors = [a, b] = n up[expert]^T` and `hidden = a b`, with `silu` times `sigmoid(lengths a)`.

        `lengths` `[E, 2 width]` are those of the rows of `up` before FP8 normalised them, and None is 1.
        """
        for expert, rows in _spans(plan):
            both = _product(n.rows[rows], n.scale, up.rows[expert], up.scale)
            a, b = both.chunk(2, 1)
            _fill(factors, rows, both)
            _fill(hidden, rows, a * _before_silu(a, lengths, expert).sigmoid() * b if silu else a * b)

    def glu_backward_matmul(
        self,
        dy: Matrix,
        down: Matrix,
        plan: Plan,
        silu: bool,
        lengths: Tensor | None,
        weights: Tensor,
        factors: Matrix,
        hidden: Matrix,
        out: Matrix,
        saturated: Tensor | None,
    ) -> Tensor:
        """Rounds the factors' gradient from `weights * dy down[expert]^T`, and fills `hidden` with `weights * hidden`.

        `weights` has the routing weight of each row, and the result is their gradient. It adds to `saturated` how many
        values did not fit E5M2.
        """
        d_weights = torch.empty_like(weights)
        for expert, rows in _spans(plan):
            dh = _product(dy.rows[rows], dy.scale, down.rows[expert], down.scale)
            a, b = (_widened(factors.rows[rows]) * (1 if factors.scale is None else factors.scale)).chunk(2, 1)
            z = _before_silu(a, lengths, expert)
            activated, slope = (a * z.sigmoid(), z.sigmoid() * (1 + z * (1 - z.sigmoid()))) if silu else (a, 1)
            d_weights[rows] = (dh * activated * b).sum(1)
            _fill(hidden, rows, activated * b * weights[rows, None])
            d_factors = torch.cat([dh * b * slope, dh * activated], 1) * weights[rows, None]
            _fill(out, rows, d_factors)
            if saturated is not None:
                saturated += (d_factors.abs() > E5M2_MAX * out.scale).sum()
        return d_weights

    def weight_gradient(
        self,
        a: Matrix,
        b: Matrix,
        plan: Plan,
        dtype: torch.dtype,
        row_factors: Tensor | None,
        column_factors: Tensor | None,
    ) -> Tensor:
        """Returns `a^T b` over each expert's rows, times its factors. It is zeros for an expert without rows."""
        left, right = a.T.rows, b.T.rows
        shape = (len(plan.bounds) - 1, len(left), len(right))
        out = left.new_zeros(shape, dtype=torch.promote_types(dtype, torch.float32))
        for expert, rows in _spans(plan):
            out[expert] = _product(left[:, rows], a.scale, right[:, rows], b.scale)
        return _rescaled(out, row_factors, column_factors).to(dtype)


def _spans(plan: Plan) -> Iterator[tuple[int, slice]]:
    """Yields each expert that has rows, with those rows."""
    for expert, (start, stop) in enumerate(pairwise([] if plan.bounds.is_meta else plan.bounds.tolist())):
        if stop > start:
            yield expert, slice(start, stop)


def _product(a: Tensor, a_scale: Tensor | None, b: Tensor, b_scale: Tensor | None) -> Tensor:
    if a_scale is None or b_scale is None:
        return _widened(a @ b.T)
    return a.float() @ b.float().T * (a_scale * b_scale)


def _fill(out: Matrix, rows: slice, x: Tensor) -> None:
    x = _rounded(x, out)
    if out.rows is not None:
        out.rows[rows] = x
    if out.columns is not None:
        out.columns[:, rows] = x.T


def _rounded(x: Tensor, out: Matrix) -> Tensor:
    """Converts x to the format of `out`. In FP8, a value past the format's range saturates."""
    dtype = (out.columns if out.rows is None else out.rows).dtype
    if out.scale is not None:
        x = (x / out.scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype)


def _rescaled(w: Tensor, row_factors: Tensor | None, column_factors: Tensor | None) -> Tensor:
    if row_factors is not None:
        w = w * row_factors[:, :, None]
    return w if column_factors is None else w * column_factors[:, None, :]


def _before_silu(a: Tensor, lengths: Tensor | None, expert: int) -> Tensor:
    return a if lengths is None else a * lengths[expert, : a.shape[1]]


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()
