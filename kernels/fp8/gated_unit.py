"""Runs the whole feed-forward sublayer in FP8: its norm, its GLU and its sum with the residual stream.

Each row of the up-projection is divided by its L2 length, which moves into the down-projection. By Cauchy-Schwarz
both factors are then bounded by `sqrt(d)`, and their product by d. The lengths count as constants: the function is the
same, so its gradient is exact.

After a convolution a factor is `sum_i (w * taps_i) . n_{t-i}`, so a row w counts as long as `sum_i |w * taps_i|`.
"""

from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..derivatives import refuse_differentiated_backward
from ..short_conv.reference import Conv
from .context import Context
from .matrix import E4M3, E5M2, LEAST_SCALE, Fp8, bounded_scale, empty, measured_scale
from .normed import Normed, conv_arguments, normalise, normalise_backward, with_unit_taps

LEAST_LENGTH = 2.0**-20  # for a row of zeros
MATMUL_MULTIPLE = 8  # of a bf16 matmul's width, for cuBLAS's fast kernels


class _Options(NamedTuple):
    silu: bool
    eps: float
    context: Context


class _Kept(NamedTuple):
    """What the backward pass needs beside the input. It has either `up_rows`, or the first matmul's two results."""

    lengths: Tensor
    up_columns: Tensor
    down_columns: Tensor
    down_scale: Tensor
    up_rows: Tensor | None
    factor_rows: Tensor | None
    hidden_rows: Tensor | None


def add_gated_unit(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    eps: float,
    silu: bool,
    recompute: bool,
    context: Context,
    conv: Conv | None = None,
) -> Tensor:
    """Computes `x + (f(a) * b) down^T`, where `[a, b] = norm(x) up^T`, and f is SiLU or nothing.

    `recompute`: the backward pass runs the first matmul again, and only `norm(x)` is kept. `conv` follows the norm.
    """
    options = _Options(silu, eps, context)
    if conv is not None:
        conv, up = with_unit_taps(conv, up)
    with torch.no_grad():
        normed = normalise(x, conv, eps, context)
        lengths = _lengths(up, conv).clamp_(min=LEAST_LENGTH)
        up8, down8 = _cast_weights(up, down, lengths, context)
        factors, hidden = _first_matmul(normed.matrix, up8, lengths, options)

    first_matmul = (up8.rows, None, None) if recompute else (None, factors.rows, hidden.rows)
    del factors
    kept = _Kept(lengths, up8.columns, down8.columns, down8.scale, *first_matmul)
    x = _Keep.apply(x, up, down, options, normed, kept, *conv_arguments(conv))
    return _AddMatmul.apply(x, hidden, down8, context)


def _lengths(up: Tensor, conv: Conv | None) -> Tensor:
    """Returns a bound on each row's factor, divided by `sqrt(d)`. No weight of the row is larger."""
    if conv is None:
        return torch.linalg.vector_norm(up, dim=1, dtype=torch.float32)
    squares = F.pad(conv.taps.square(), (0, 0, 0, -len(conv.taps) % MATMUL_MULTIPLE)).to(up.dtype)
    return (up.square() @ squares.T).float().sqrt().sum(1)


def _cast_weights(up: Tensor, down: Tensor, lengths: Tensor, context: Context) -> tuple[Fp8, Fp8]:
    up8 = empty(up.shape, E4M3, bounded_scale(1.0, up.device))
    context.steps.cast(up, up8, row_factors=lengths.reciprocal())
    both_lengths = _both_lengths(lengths)
    down8 = empty(down.shape, E4M3, (measured_scale(down) * both_lengths.amax()).clamp_(min=LEAST_SCALE))
    context.steps.cast(down, down8, column_factors=both_lengths)
    return up8, down8


def _first_matmul(n: Fp8, up: Fp8, lengths: Tensor, options: _Options) -> tuple[Fp8, Fp8]:
    """Returns the factors `[a, b]`, and the hidden values."""
    N, d = n.rows.shape
    width = len(lengths) // 2
    factors = empty((N, 2 * width), E4M3, n.scale, columns=False)
    hidden = empty((N, width), E4M3, bounded_scale(d, lengths.device), columns=False)
    options.context.steps.glu_matmul(n, up, lengths[:width] if options.silu else None, factors, hidden)
    return factors, hidden


def _both_lengths(lengths: Tensor) -> Tensor:
    """Returns the product of the lengths of each hidden channel's two rows."""
    of_a, of_b = lengths.chunk(2)
    return of_a * of_b


class _Keep(torch.autograd.Function):
    """Passes x through, and implements the backward pass of the whole sublayer.

    It comes before the last matmul, because activation checkpointing recomputes only up to the last saved tensor.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, down: Tensor, options: _Options, normed: Normed, kept: _Kept, *conv: Any
    ) -> Tensor:
        ctx.save_for_backward(*normed, *kept, *conv)
        ctx.options = options
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        refuse_differentiated_backward("add_gated_unit")
        saved = iter(ctx.saved_tensors)
        normed = Normed(*islice(saved, len(Normed._fields)))
        kept = _Kept(*islice(saved, len(_Kept._fields)))
        conv = tuple(saved)
        silu, eps, context = ctx.options
        lengths = kept.lengths
        steps = context.steps
        N, d = d_out.shape
        width = len(lengths) // 2
        n = normed.matrix
        up = Fp8(kept.up_rows, kept.up_columns, bounded_scale(1.0, d_out.device))
        down = Fp8(None, kept.down_columns, kept.down_scale)
        if kept.factor_rows is None:
            factors, hidden = _first_matmul(n, up, lengths, ctx.options)
        else:
            factors = Fp8(kept.factor_rows, None, n.scale)
            hidden = Fp8(kept.hidden_rows, None, bounded_scale(d, d_out.device))

        dy = context.cast_gradient(d_out)
        d_down = steps.matmul(dy.T, context.with_columns(hidden).T, d_out.dtype, long_sum=True)
        del hidden
        d_factors = empty((N, 2 * width), E5M2, context.gradient_scale)
        steps.glu_backward_matmul(dy, down.T, lengths[:width] if silu else None, factors, d_factors, context.saturated)
        del dy, factors
        d_up = steps.matmul(d_factors.T, context.with_columns(n).T, d_out.dtype, long_sum=True)
        dn = steps.matmul(d_factors, up.T, d_out.dtype)
        del d_factors

        dx, d_conv = normalise_backward(dn, normed, Conv(*conv) if conv else None, d_out, eps, context)
        d_up = steps.rescale(d_up, row_factors=lengths.reciprocal())
        d_down = steps.rescale(d_down, column_factors=_both_lengths(lengths))
        return dx, d_up, d_down, None, None, None, *d_conv


class _AddMatmul(torch.autograd.Function):
    """Runs the last matmul. Its backward pass hands the gradient to `_Keep` unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, hidden: Fp8, down: Fp8, context: Context) -> Tensor:
        return context.steps.add_matmul(hidden, down, x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        return d_out, None, None, None
