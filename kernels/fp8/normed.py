"""A sublayer's input in FP8: the norm of the residual stream, or a short convolution of that.

No value of it exceeds `sqrt(d)`. For a convolution, that requires taps whose absolute sum is 1 in each channel.
"""

from typing import NamedTuple

from torch import Tensor

from ..short_conv.reference import Conv, earlier_backward
from .context import Context
from .matrix import E4M3, Fp8, bounded_scale, empty

LEAST_SUM = 2.0**-20  # for a channel whose taps are zeros


class Normed(NamedTuple):
    """A sublayer's normalised input, with all that the backward pass needs."""

    rows: Tensor  # the input, in E4M3
    inverse_rms: Tensor
    unmixed_rows: Tensor | None  # with a convolution: the norm before it, in E4M3

    @property
    def matrix(self) -> Fp8:
        return _bounded(self.rows)


def with_unit_taps(conv: Conv, weight: Tensor) -> tuple[Conv, Tensor]:
    """Divides each channel's taps by their absolute sum, and multiplies its column of the next matrix by that.

    The sums count as constants: the function is the same, so its gradient is exact.
    """
    sums = conv.taps.detach().abs().sum(0).clamp(min=LEAST_SUM).to(weight.dtype)
    return conv._replace(taps=conv.taps / sums), weight * sums


def conv_arguments(conv: Conv | None) -> tuple[Tensor | None, ...]:
    """Unpacks a convolution into arguments of an `autograd.Function`. The first two have gradients."""
    return () if conv is None else tuple(conv)


def normalise(x: Tensor, conv: Conv | None, eps: float, context: Context) -> Normed:
    out = _room(x)
    if conv is None:
        return Normed(out.rows, context.steps.normalise(x, None, eps, out), unmixed_rows=None)
    unmixed = _room(x)
    return Normed(out.rows, context.steps.normalise_conv(x, conv, eps, unmixed, out), unmixed.rows)


def normalise_backward(
    dy: Tensor, normed: Normed, conv: Conv | None, d_residual: Tensor, eps: float, context: Context
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """Returns the gradient of x, with `d_residual` added, and those of `conv_arguments(conv)`."""
    steps = context.steps
    if conv is None or normed.unmixed_rows is None:
        return steps.norm_backward(dy, normed.matrix, normed.inverse_rms, d_residual), ()
    dx, d_taps = steps.norm_conv_backward(dy, _bounded(normed.unmixed_rows), normed.inverse_rms, conv, d_residual)
    d_earlier = None
    if conv.earlier is not None:
        d_earlier, from_earlier = earlier_backward(dy, conv, eps)
        d_taps = d_taps + from_earlier
    return dx, (d_taps, d_earlier, None, None, None)


def _room(x: Tensor) -> Fp8:
    return empty(x.shape, E4M3, bounded_scale(x.shape[1] ** 0.5, x.device), columns=False)


def _bounded(rows: Tensor) -> Fp8:
    return Fp8(rows, None, bounded_scale(rows.shape[1] ** 0.5, rows.device))
