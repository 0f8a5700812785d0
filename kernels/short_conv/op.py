"""The norm with its short convolution, as an op that saves only its input for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op
from .reference import Conv, convolve, earlier_backward, norm_conv_backward, normalised


def norm_conv(x: Tensor, conv: Conv, eps: float, backend: str = "auto") -> Tensor:
    """Computes `y_t = sum_i taps_i n_{t-i}` for `n = x / rms(x)`, within each document of x `[N, d]`.

    Gradients flow to x, the taps and the earlier tokens.
    """
    conv = conv._replace(taps=conv.taps.to(torch.promote_types(x.dtype, torch.float32)))
    y, _ = _forward(x, *conv, eps, resolve_backend(backend, x.device, x.dtype))
    return y


def _empty_results(x: Tensor, taps: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), taps.new_empty(x.shape[0])


@define_op("norm_conv", fake=_empty_results)
def _forward(
    x: Tensor,
    taps: Tensor,
    earlier: Tensor | None,
    cu_seqlens: Tensor,
    documents: Tensor,
    places: Tensor,
    eps: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Returns y, and each row's `1 / rms(x)`."""
    conv = Conv(taps, earlier, cu_seqlens, documents, places)
    y = x.new_empty(x.shape)
    if backend == "triton":
        from .norm_conv_triton import forward

        return y, forward(x, conv, eps, y)
    n, inverse_rms = normalised(x, eps)
    return y.copy_(convolve(n, conv, eps)), inverse_rms


def _empty_gradients(dy: Tensor, x: Tensor, rms: Tensor, taps: Tensor, earlier: Tensor | None, *_: Any) -> list[Tensor]:
    return [given.new_empty(given.shape) for given in (x, taps, earlier) if given is not None]


@define_op("norm_conv_backward", fake=_empty_gradients)
def _gradients(
    dy: Tensor,
    x: Tensor,
    inverse_rms: Tensor,
    taps: Tensor,
    earlier: Tensor | None,
    cu_seqlens: Tensor,
    documents: Tensor,
    places: Tensor,
    eps: float,
    backend: str,
) -> list[Tensor]:
    """Returns the gradients of x, the taps and, if there are any, the earlier tokens."""
    conv = Conv(taps, earlier, cu_seqlens, documents, places)
    if backend == "triton":
        from .norm_conv_triton import backward

        dx, d_taps = backward(dy, x, inverse_rms, conv)
    else:
        dx, d_taps = norm_conv_backward(dy, x * inverse_rms[:, None], inverse_rms, conv)
    dx = dx.to(x.dtype).contiguous()
    if earlier is None:
        return [dx, d_taps]
    d_earlier, from_earlier = earlier_backward(dy, conv, eps)
    return [dx, d_taps + from_earlier, d_earlier.contiguous()]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, *conv, ctx.eps, ctx.backend = inputs
    ctx.save_for_backward(x, output[1], *conv)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple:
    dx, d_taps, *d_earlier = _gradients(dy, *ctx.saved_tensors, ctx.eps, ctx.backend)
    return dx, d_taps, d_earlier[0] if d_earlier else None, None, None, None, None, None


_forward.register_autograd(_backward, setup_context=_save)
