"""The whole feed-forward sublayer: its norm, its GLU and its sum with the residual stream.

In FP8, each row of the up-projection is divided by its L2 length, which moves into the down-projection. By
Cauchy-Schwarz both factors are then bounded by `sqrt(d)`, and their product by d. The lengths count as constants: the
function is the same, so its gradient is exact. After a convolution a factor is `sum_i (w * taps_i) . n_{t-i}`, so a row
w counts as long as `sum_i |w * taps_i|`.
"""

from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..derivatives import refuse_differentiated_backward
from ..short_conv.reference import Conv
from .context import Context, Weight
from .folding import with_gain
from .matrix import E4M3, LEAST_SCALE, Matrix, bounded_scale, empty
from .normed import Normed, conv_arguments, normalise, normalise_backward, with_bounded_conv

LEAST_LENGTH = 2.0**-20  # This stands in for the length of a row of zeros.
MATMUL_MULTIPLE = 8  # cuBLAS's fast bf16 kernels need widths that are multiples of this.


class _Options(NamedTuple):
    up: Weight
    down: Weight
    silu: bool
    eps: float
    context: Context


def add_gated_unit(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    gain: Tensor | None = None,
    eps: float,
    silu: bool,
    recompute: bool,
    context: Context,
    conv: Conv | None = None,
) -> Tensor:
    """Computes `x + (f(a) * b) down^T`, where `[a, b] = (gain * norm(x)) up^T`, and f is SiLU or the identity.

    `conv` follows the norm. The backward pass needs the factors `[a, b]`, and with `recompute` computes them again.
    """
    options = _Options(lambda: with_gain(up, gain), lambda: down, silu, eps, context)
    conv, bounded_up = with_bounded_conv(conv, options.up, context)
    folded = bounded_up()
    keeps_factors = torch.is_grad_enabled() and not recompute
    N, d = x.shape
    with torch.no_grad():
        normed = normalise(x, conv, eps, context)
        lengths, w_up, w_down = _operands(folded, down, conv, context)
        factors = context.activation((N, len(up)), x, d**0.5) if keeps_factors else None
        hidden = context.activation((N, len(up) // 2), x, d)
        context.steps.glu_matmul(normed.matrix, w_up, silu, lengths, factors, hidden)

    saved_up = w_up if context.is_fp8 and recompute else context.weight_to_save(w_up)
    saved = (*normed, *saved_up, *context.weight_to_save(w_down), lengths, None if factors is None else factors.rows)
    x = _Keep.apply(options, saved, x, down, folded, *conv_arguments(conv))
    return _AddMatmul.apply(x, hidden, w_down, context)


def _operands(up: Tensor, down: Tensor, conv: Conv | None, context: Context) -> tuple[Tensor | None, Matrix, Matrix]:
    """Returns the lengths that FP8 moves from the up-projection into the down-projection, and both as operands."""
    if not context.is_fp8:
        return None, context.cast(up), context.cast(down)
    lengths = row_lengths(up, conv).clamp_(min=LEAST_LENGTH)
    up8 = empty(up.shape, E4M3, bounded_scale(1.0, up.device))
    context.steps.cast(up, up8, row_factors=lengths.reciprocal())
    both_lengths = _both_lengths(lengths)
    scale = context.steps.measured_scale(down) * both_lengths.amax()
    down8 = empty(down.shape, E4M3, scale.clamp_(min=LEAST_SCALE))
    context.steps.cast(down, down8, column_factors=both_lengths)
    return lengths, up8, down8


def row_lengths(up: Tensor, conv: Conv | None) -> Tensor:
    """Returns a bound on each row's factor, divided by `sqrt(d)`. No weight of the row is larger."""
    if conv is None:
        return torch.linalg.vector_norm(up, dim=1, dtype=torch.float32)
    squares = F.pad(conv.taps.square(), (0, 0, 0, -len(conv.taps) % MATMUL_MULTIPLE)).to(up.dtype)
    return (up.square() @ squares.T).float().sqrt().sum(1)


def _both_lengths(lengths: Tensor) -> Tensor:
    """Returns the product of the lengths of each hidden channel's two rows."""
    of_a, of_b = lengths.chunk(2)
    return of_a * of_b


class _Keep(torch.autograd.Function):
    """Passes x through, and implements the backward pass of the whole sublayer.

    It comes before the last matmul, because activation checkpointing recomputes only up to the last saved tensor.
    """

    @staticmethod
    def forward(ctx: Any, options: _Options, saved: tuple, x: Tensor, down: Tensor, up: Tensor, *conv: Any) -> Tensor:
        ctx.save_for_backward(*saved, *conv)
        ctx.options = options
        ctx.width = down.shape[1]
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        refuse_differentiated_backward("add_gated_unit")
        options = ctx.options
        silu, context = options.silu, options.context
        steps = context.steps
        saved = iter(ctx.saved_tensors)
        normed = Normed(*islice(saved, len(Normed._fields)))
        up, down = (context.saved_weight(Matrix(*islice(saved, 3)), weight) for weight in (options.up, options.down))
        lengths, factor_rows, *conv = saved
        N, d = d_out.shape

        factors = normed.matrix._replace(rows=factor_rows)  # They have the bound of the input, and so its scale.
        if factor_rows is None:
            factors = context.activation((N, 2 * ctx.width), d_out, d**0.5)
            steps.glu_matmul(normed.matrix, up, silu, lengths, factors, None)
        dy = context.cast_gradient(d_out)
        hidden = context.activation((N, ctx.width), d_out, d, transposed=True)
        d_factors = context.gradient((N, 2 * ctx.width), d_out)
        steps.glu_backward_matmul(dy, down.T, silu, lengths, factors, hidden, d_factors, context.saturated)
        del factors
        d_down = steps.matmul(dy.T, hidden.T, d_out.dtype, long_sum=True)
        del dy, hidden

        dn = steps.matmul(d_factors, up.T, d_out.dtype)
        dx, d_conv, n = normalise_backward(dn, normed, Conv(*conv) if conv else None, d_out, options.eps, context)
        del dn
        d_up = steps.matmul(d_factors.T, n.T, d_out.dtype, long_sum=True)
        if lengths is not None:
            d_up = steps.rescale(d_up, row_factors=lengths.reciprocal())
            d_down = steps.rescale(d_down, column_factors=_both_lengths(lengths))
        return None, None, dx, d_down, d_up, *d_conv


class _AddMatmul(torch.autograd.Function):
    """Runs the last matmul. Its backward pass hands the gradient to `_Keep` unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, hidden: Matrix, down: Matrix, context: Context) -> Tensor:
        return context.steps.add_matmul(hidden, down, x)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        return d_out, None, None, None
