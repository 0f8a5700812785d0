"""The input of a sublayer's first matmul: the norm of the residual stream, or a short convolution of that norm.

FP8 relies on no value of it exceeding `sqrt(d)`. For a convolution, the taps' absolute sum must be 1 in each channel.
"""

from typing import NamedTuple

from torch import Tensor

from ..short_conv.reference import Conv, earlier_backward
from .context import Context, Weight, attach_rounded
from .matrix import Matrix

LEAST_SUM = 2.0**-20  # This stands in for the sum of a channel whose taps are zeros.


class Normed(NamedTuple):
    """A sublayer's normalised input, with all that the backward pass needs."""

    rows: Tensor
    scale: Tensor | None
    inverse_rms: Tensor
    unmixed: Tensor | None  # with a convolution: in FP8 the norm before it, at the same scale, and otherwise x

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.rows, None, self.scale)


def with_bounded_conv(conv: Conv | None, weight: Weight, context: Context) -> tuple[Conv | None, Weight]:
    """In FP8, divides each channel's taps by their absolute sum, and multiplies its column of the weight by that.

    The sums count as constants: the function is the same, so its gradient is exact.
    """
    if conv is None or not context.is_fp8:
        return conv, weight
    unscaled = weight()
    sums = conv.taps.detach().abs().sum(0).clamp(min=LEAST_SUM).to(unscaled.dtype)
    return conv._replace(taps=conv.taps / sums), lambda: unscaled * sums


def conv_arguments(conv: Conv | None) -> tuple[Tensor | None, ...]:
    """Unpacks a convolution into arguments of an `autograd.Function`. The first two have gradients."""
    return () if conv is None else tuple(conv)


def normalise(x: Tensor, conv: Conv | None, eps: float, context: Context) -> Normed:
    bound = x.shape[1] ** 0.5
    out = context.activation(x.shape, x, bound)
    if conv is None:
        return Normed(out.rows, out.scale, context.steps.normalise(x, eps, out), unmixed=None)
    unmixed = context.activation(x.shape, x, bound).rows if context.is_fp8 else None
    inverse_rms = context.steps.normalise_conv(x, conv, eps, unmixed, out)
    return Normed(out.rows, out.scale, inverse_rms, x if unmixed is None else unmixed)


def normalise_backward(
    dn: Tensor, normed: Normed, conv: Conv | None, d_residual: Tensor, eps: float, context: Context
) -> tuple[Tensor, tuple[Tensor | None, ...], Matrix]:
    """Returns the gradient of x with `d_residual` added, those of `conv_arguments(conv)`, and the normalised input.

    The input's `T` is readable, for the weight's gradient. In FP8, the gradient of x carries its own rounded copy.
    """
    steps = context.steps
    n = normed.matrix
    rounded = context.gradient(dn.shape, dn) if context.is_fp8 else None
    d_conv: tuple[Tensor | None, ...] = ()
    if conv is None:
        dx = steps.norm_backward(dn, n, normed.inverse_rms, d_residual, rounded, context.saturated)
    else:
        unmixed = n._replace(rows=normed.unmixed)
        dx, d_taps = steps.norm_conv_backward(
            dn, unmixed, normed.inverse_rms, conv, d_residual, rounded, context.saturated
        )
        d_earlier = None
        if conv.earlier is not None:
            d_earlier, from_earlier = earlier_backward(dn, conv, eps)
            d_taps = d_taps + from_earlier
        d_conv = (d_taps, d_earlier, None, None, None)
    if rounded is not None:
        attach_rounded(dx, rounded)
    return dx, d_conv, context.with_columns(n)
