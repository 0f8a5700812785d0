"""A causal convolution as long as its input, by FFT. It is an op because `torch.compile` has no complex numbers."""

from typing import Any

import torch
from torch import Tensor
from torch.fft import irfft, rfft

from .backend import NAMESPACE


@torch.library.custom_op(f"{NAMESPACE}::long_convolution", mutates_args=())
def long_convolution(x: Tensor, kernel: Tensor, reverse: bool = False) -> Tensor:
    """`y_t = sum_k kernel_k x_{t-k}`, or `x_{t+k}` with `reverse`. x is `[B, T, D]`, the kernel `[B or 1, T, D]`."""
    length, wide = x.shape[1], torch.promote_types(x.dtype, torch.float32)
    size = 1 << (2 * length - 1).bit_length()  # enough that nothing wraps round
    signal, response = (rfft(y.to(wide), size, 1) for y in (x, kernel))
    return irfft(signal * (response.conj() if reverse else response), size, 1)[:, :length].to(x.dtype).contiguous()


@long_convolution.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.reverse = inputs[2]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
    x, kernel = ctx.saved_tensors
    later, earlier = (x, dy) if ctx.reverse else (dy, x)
    d_kernel = long_convolution(later.to(kernel.dtype), earlier, True).sum_to_size(kernel.shape)
    return long_convolution(dy, kernel, not ctx.reverse), d_kernel, None


long_convolution.register_autograd(_backward, setup_context=_save)
