"""A short causal depthwise convolution followed by SiLU, as an op that saves only its input for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op
from .reference import Conv, apply_taps, earlier_taps_backward, taps_backward


def silu_conv(x: Tensor, conv: Conv, bias: Tensor | None, widths: list[int], backend: str = "auto") -> list[Tensor]:
    """Computes `silu(z)` for `z_t = bias + sum_i taps_i x_{t-i}`, within each document of x `[N, d]`.

    The result comes as tensors of these `widths`, so that their gradients need not be copied into one. Gradients flow
    to x, the taps, the bias and the earlier tokens.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    conv = conv._replace(taps=conv.taps.to(wide))
    bias = None if bias is None else bias.to(wide)
    return _forward(x, bias, *conv, widths, resolve_backend(backend, x.device, x.dtype))


def _empty_results(x: Tensor, *others: Any) -> list[Tensor]:
    *_, widths, _backend = others
    return [x.new_empty(x.shape[0], width) for width in widths]


@define_op("silu_conv", fake=_empty_results)
def _forward(
    x: Tensor,
    bias: Tensor | None,
    taps: Tensor,
    earlier: Tensor | None,
    cu_seqlens: Tensor,
    documents: Tensor,
    places: Tensor,
    widths: list[int],
    backend: str,
) -> list[Tensor]:
    conv = Conv(taps, earlier, cu_seqlens, documents, places)
    if backend == "triton":
        from .silu_conv_triton import forward

        return forward(x, conv, bias, widths)
    y = F.silu(_before_silu(x, conv, bias))
    return [x.new_empty(part.shape).copy_(part) for part in y.split(widths, 1)]


def _empty_gradients(
    dys: list[Tensor], x: Tensor, bias: Tensor | None, taps: Tensor, earlier: Tensor | None, *_: Any
) -> list[Tensor]:
    d_earlier = [] if earlier is None else [earlier.new_empty(earlier.shape)]
    return [x.new_empty(x.shape), taps.new_empty(x.shape[1]), taps.new_empty(taps.shape), *d_earlier]


@define_op("silu_conv_backward", fake=_empty_gradients)
def _gradients(
    dys: list[Tensor],
    x: Tensor,
    bias: Tensor | None,
    taps: Tensor,
    earlier: Tensor | None,
    cu_seqlens: Tensor,
    documents: Tensor,
    places: Tensor,
    backend: str,
) -> list[Tensor]:
    """Returns the gradients of x, the bias, the taps and, if there are any, the earlier tokens."""
    conv = Conv(taps, earlier, cu_seqlens, documents, places)
    if backend == "triton":
        from .silu_conv_triton import backward

        dz, dx, d_bias, d_taps = backward(dys, x, conv, bias)
    else:
        dz = torch.ops.aten.silu_backward(torch.cat(dys, 1).to(taps.dtype), _before_silu(x, conv, bias))
        dx, d_taps = taps_backward(dz, x.to(taps.dtype), conv)
        dx = dx.to(x.dtype).contiguous()
        d_bias = dz.sum(0)
    if earlier is None:
        return [dx, d_bias, d_taps]
    d_earlier, from_earlier = earlier_taps_backward(dz, earlier.to(taps.dtype), conv)
    return [dx, d_bias, d_taps + from_earlier, d_earlier.to(earlier.dtype).contiguous()]


def _before_silu(x: Tensor, conv: Conv, bias: Tensor | None) -> Tensor:
    z = apply_taps(x, conv)
    return z if bias is None else z + bias


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    *tensors, _widths, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, dys: list[Tensor]) -> tuple:
    x, bias, *conv = ctx.saved_tensors
    dx, d_bias, d_taps, *d_earlier = _gradients(dys, x, bias, *conv, ctx.backend)
    return dx, None if bias is None else d_bias, d_taps, d_earlier[0] if d_earlier else None, *[None] * 5


_forward.register_autograd(_backward, setup_context=_save)
