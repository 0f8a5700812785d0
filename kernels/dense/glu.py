"""A gated linear unit with its output projection. It saves the two halves for the backward pass, not their product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op, refuse_differentiated_backward, refuse_forward_mode


def glu(halves: Tensor, silu: bool) -> Tensor:
    """Computes `f(a) * b` for `[a, b]`, where f is SiLU or nothing."""
    a, b = halves.chunk(2, -1)
    return (F.silu(a) if silu else a) * b


def glu_linear(halves: Tensor, weight: Tensor, silu: bool, backend: str = "auto") -> Tensor:
    """Computes `glu(halves, silu) @ weight.T` for `[N, 2 F]`. The backward kernel recomputes the GLU's output."""
    refuse_forward_mode("glu_linear")
    return _GluLinear.apply(halves, weight, silu, resolve_backend(backend, halves.device, halves.dtype))


class _GluLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, halves: Tensor, weight: Tensor, silu: bool, backend: str) -> Tensor:
        ctx.save_for_backward(halves, weight)
        ctx.silu = silu
        ctx.backend = backend
        return glu(halves, silu) @ weight.T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        refuse_differentiated_backward("glu_linear")
        halves, weight = ctx.saved_tensors
        hidden = dy @ weight  # the product's gradient, which `glu_backward` replaces with the product
        d_halves = glu_backward(halves, hidden, ctx.silu, ctx.backend)
        d_weight = dy.T @ hidden
        return d_halves, d_weight, None, None


def _empty_gradient(halves: Tensor, *_: Any) -> Tensor:
    return halves.new_empty(halves.shape)


@define_op("glu_backward", fake=_empty_gradient, mutates=("hidden",))
def glu_backward(halves: Tensor, hidden: Tensor, silu: bool, backend: str) -> Tensor:
    """Returns the gradient of the halves. `hidden` comes in as the gradient of `f(a) * b`, and leaves as its value."""
    if backend == "triton":
        from .glu_triton import launch

        return launch(halves.contiguous(), hidden, silu)
    a, b = halves.chunk(2, -1)
    da = torch.ops.aten.silu_backward(hidden * b, a) if silu else hidden * b
    activated = F.silu(a) if silu else a
    d_halves = torch.cat([da, hidden * activated], -1)
    torch.mul(activated, b, out=hidden)
    return d_halves
