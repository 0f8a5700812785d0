"""A causal convolution as long as its input, by FFT. It is an op because `torch.compile` has no complex numbers."""

from typing import Any

import torch
from torch import Tensor
from torch.fft import irfft, rfft

from ..derivatives import define_op
from ..gpu import next_power_of_2


def _empty_output(x: Tensor, kernel: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@define_op("long_convolution", fake=_empty_output)
def long_convolution(x: Tensor, kernel: Tensor) -> Tensor:
    """Computes `y_t = sum_k kernel_k x_{t-k}`. x is `[B, T, D]`, and the kernel `[B or 1, T, D]`."""
    response = _spectrum(kernel)
    return _signal(_spectrum(x) * response, like=x)


def _empty_gradients(x: Tensor, kernel: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), kernel.new_empty(kernel.shape)


@define_op("long_convolution_backward", fake=_empty_gradients)
def long_convolution_backward(x: Tensor, kernel: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the kernel. They share the FFT of dy, and rows are summed before an inverse."""
    signal = _spectrum(x)
    response = _spectrum(kernel)
    upstream = _spectrum(dy)
    d_kernel = _signal((upstream * signal.conj()).sum_to_size(response.shape), like=kernel)
    dx = _signal(upstream * response.conj(), like=x)
    return dx, d_kernel


def _spectrum(x: Tensor) -> Tensor:
    """Returns the FFT `[B, D, frequencies]`, padded so that nothing wraps round. One copy transposes and widens x."""
    B, T, D = x.shape
    padded = x.new_empty((B, D, next_power_of_2(2 * T)), dtype=torch.promote_types(x.dtype, torch.float32))
    padded[..., :T] = x.mT
    padded[..., T:] = 0
    return rfft(padded)


def _signal(spectrum: Tensor, like: Tensor) -> Tensor:
    """Inverts `_spectrum`. It divides by the length while it transposes, which spares `irfft` a pass."""
    whole = irfft(spectrum, norm="forward")
    return torch.div(whole[..., : like.shape[1]].mT, whole.shape[-1], out=like.new_empty(like.shape))


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    x, kernel = ctx.saved_tensors
    return long_convolution_backward(x, kernel, dy)


long_convolution.register_autograd(_backward, setup_context=_save)
