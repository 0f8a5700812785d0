"""A short causal depthwise convolution followed by SiLU, as an op that saves only its input for the backward pass.

The op also does what Gated DeltaNet and Mamba-2 do to each head next, which would otherwise take passes of its own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import resolve_backend
from ..delta.reference import inverse_length
from ..derivatives import define_op, refuse_differentiated_backward
from ..handover import Slot, take_slot
from .reference import Conv, apply_taps, earlier_taps_backward, taps_backward
from .silu_conv_parts import REACH, Part, parts_of


def silu_conv(
    x: Tensor,
    conv: Conv,
    bias: Tensor | None,
    widths: list[int],
    backend: str = "auto",
    *,
    unit_size: int | None = None,
    factors: Tensor | None = None,
) -> list[Tensor]:
    """Computes `silu(z)` for `z_t = bias + sum_i taps_i x_{t-i}` and four taps, within each document of x `[N, d]`.

    The result comes in parts of these `widths`, so that their gradients need not be copied into one tensor. Gradients
    flow to x, the taps, the bias, the earlier tokens and the factors.

    Args:
        unit_size: all parts but the last consist of heads of this size, and each head is normalised to a length of 1.
        factors: `[N, 1, H]` or `[N, 2, H]`. The last part consists of H heads, and is returned times each factor.
    """
    if len(conv.taps) != REACH + 1:
        raise ValueError(f"silu_conv takes {REACH + 1} taps, not {len(conv.taps)}. Pad fewer with zeros.")
    wide = torch.promote_types(x.dtype, torch.float32)
    conv = conv._replace(taps=conv.taps.to(wide))
    bias, factors = (None if given is None else given.to(wide) for given in (bias, factors))
    return _forward(x, bias, factors, *conv, widths, unit_size, resolve_backend(backend, x.device, x.dtype))


def _empty_results(x: Tensor, bias: Tensor | None, factors: Tensor | None, *others: Any) -> list[Tensor]:
    *_, widths, _unit_size, _backend = others
    copies = 1 if factors is None else factors.shape[1]
    return [x.new_empty(x.shape[0], width) for width in widths[:-1] + widths[-1:] * copies]


@define_op("silu_conv", fake=_empty_results)
def _forward(
    x: Tensor,
    bias: Tensor | None,
    factors: Tensor | None,
    taps: Tensor,
    earlier: Tensor | None,
    cu_seqlens: Tensor,
    documents: Tensor,
    places: Tensor,
    widths: list[int],
    unit_size: int | None,
    backend: str,
) -> list[Tensor]:
    conv, parts = Conv(taps, earlier, cu_seqlens, documents, places), parts_of(widths, unit_size, factors)
    if backend == "triton":
        from .silu_conv_triton import forward

        return forward(x, conv, bias, parts)
    ys = F.silu(_before_silu(x, conv, bias)).split(widths, 1)
    results = (result.flatten(1) for y, part in zip(ys, parts) for result in _after_silu(y, part))
    return [x.new_empty(result.shape).copy_(result) for result in results]


def _empty_gradients(
    dys: list[Tensor],
    x: Tensor,
    bias: Tensor | None,
    factors: Tensor | None,
    taps: Tensor,
    earlier: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    return [given.new_empty(given.shape) for given in (x, bias, factors, taps, earlier) if given is not None]


@define_op("silu_conv_backward", fake=_empty_gradients)
def _gradients(
    dys: list[Tensor],
    x: Tensor,
    bias: Tensor | None,
    factors: Tensor | None,
    taps: Tensor,
    earlier: Tensor | None,
    cu_seqlens: Tensor,
    documents: Tensor,
    places: Tensor,
    widths: list[int],
    unit_size: int | None,
    backend: str,
) -> list[Tensor]:
    """Returns the gradients of those among x, the bias, the factors, the taps and the earlier tokens that are given."""
    conv, parts = Conv(taps, earlier, cu_seqlens, documents, places), parts_of(widths, unit_size, factors)
    dx = x.new_empty(x.shape)
    others = _differentiate(dys, x, conv, bias, parts, backend, Slot(dx))
    return [gradient for gradient in (dx, *others) if gradient is not None]


def _differentiate(
    dys: list[Tensor], x: Tensor, conv: Conv, bias: Tensor | None, parts: list[Part], backend: str, dx: Slot
) -> tuple[Tensor | None, ...]:
    """Fills dx, and returns the gradients of the bias, the factors, the taps and the earlier tokens."""
    if backend == "triton":
        from .silu_conv_triton import backward

        dz, sums, d_factors = backward(dys, x, conv, bias, parts, dx)
        d_taps, d_bias = sums[: len(conv.taps)], None if bias is None else sums[-1].clone()
    else:
        dz, d_factors = _gradients_before_silu(dys, _before_silu(x, conv, bias), parts)
        wide_dx, d_taps = taps_backward(dz, x.to(dz.dtype), conv)
        dx.rows.copy_(wide_dx)
        d_bias = None if bias is None else dz.sum(0)
    if conv.earlier is None or dz is None:
        return d_bias, d_factors, d_taps, None
    d_earlier, from_earlier = earlier_taps_backward(dz, conv.earlier.to(conv.taps.dtype), conv)
    if backend != "triton":  # The kernel has counted the earlier tokens already.
        d_taps = d_taps + from_earlier
    return d_bias, d_factors, d_taps, d_earlier.to(conv.earlier.dtype).contiguous()


def _before_silu(x: Tensor, conv: Conv, bias: Tensor | None) -> Tensor:
    z = apply_taps(x, conv)
    return z if bias is None else z + bias


def _after_silu(y: Tensor, part: Part) -> list[Tensor]:
    """Returns a part's one or two results, as heads `[N, H, size]`."""
    y = _heads(y, part)
    if part.factors is not None:
        return [y * factor[..., None] for factor in part.factors.unbind(1)]
    return [y * inverse_length(y) if part.normalize else y]


def _gradients_before_silu(dys: list[Tensor], z: Tensor, parts: list[Part]) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of z and of the factors, from those of the results."""
    d_parts, d_factors = [], None
    for part, y, dy in zip(parts, F.silu(z).split([part.width for part in parts], 1), dys):
        y, dy = _heads(y, part), _heads(dy.to(z.dtype), part)
        if part.factors is not None:
            d_copies = torch.stack([_heads(d.to(z.dtype), part) for d in dys[len(parts) - 1 :]], 1)
            d_factors = (d_copies * y[:, None]).sum(3)
            dy = (d_copies * part.factors[..., None]).sum(1)
        if part.normalize:
            factor = inverse_length(y)
            unit = y * factor
            dy = factor * (dy - unit * (unit * dy).sum(-1, keepdim=True))
        d_parts.append(dy.flatten(1))
    return torch.ops.aten.silu_backward(torch.cat(d_parts, 1), z), d_factors


def _heads(y: Tensor, part: Part) -> Tensor:
    return y.unflatten(1, (-1, part.head_size or part.width))


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-3])
    ctx.options = _, _, backend = inputs[-3:]
    ctx.open_slot = take_slot(inputs[0]) if backend == "triton" else None


def _backward(ctx: Any, dys: list[Tensor]) -> tuple:
    x, bias, factors, *conv = saved = ctx.saved_tensors
    if ctx.open_slot is None:
        gradients = iter(_gradients(dys, *saved, *ctx.options))
        return *(None if given is None else next(gradients) for given in saved[:5]), *[None] * 6
    refuse_differentiated_backward("silu_conv")
    widths, unit_size, backend = ctx.options
    parts = parts_of(widths, unit_size, factors)
    return None, *_differentiate(dys, x, Conv(*conv), bias, parts, backend, ctx.open_slot()), *[None] * 6


_forward.register_autograd(_backward, setup_context=_save)
