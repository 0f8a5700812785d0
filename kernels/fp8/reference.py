"""The steps of the FP8 sublayers in PyTorch. They define the Triton kernels, and round where those do.

A step fills the layouts that its `out` has. A value past its format's range saturates, and NaN stays NaN.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..short_conv import reference as short_conv
from .matrix import SLOPE_STEPS, SLOPE_ZERO, Fp8


def cast(
    x: Tensor,
    out: Fp8,
    *,
    slope: Tensor | None = None,
    row_factors: Tensor | None = None,
    column_factors: Tensor | None = None,
    saturated: Tensor | None = None,
) -> None:
    """Rounds x, times SiLU's stored `slope` and the factors. It adds to `saturated` how many values did not fit."""
    x = x.float()
    if slope is not None:
        x = x * ((slope.float() - SLOPE_ZERO) / SLOPE_STEPS)
    if row_factors is not None:
        x = x * row_factors[:, None]
    if column_factors is not None:
        x = x * column_factors
    x = x / out.scale
    largest = torch.finfo((out.columns if out.rows is None else out.rows).dtype).max
    if saturated is not None:
        saturated += (x.abs() > largest).sum()
    x = x.clamp(-largest, largest)
    if out.rows is not None:
        out.rows.copy_(x)
    if out.columns is not None:
        out.columns.copy_(F.pad(x.T, (0, out.columns.shape[1] - len(x))))


def transpose(rows: Tensor, columns: Tensor) -> None:
    """Copies a matrix from one layout to the other."""
    columns.copy_(F.pad(rows.float().T, (0, columns.shape[1] - len(rows))))


def rescale(x: Tensor, *, row_factors: Tensor | None = None, column_factors: Tensor | None = None) -> Tensor:
    """Multiplies a matrix that is not in FP8 by the factors, in place."""
    if row_factors is not None:
        x *= row_factors[:, None]
    if column_factors is not None:
        x *= column_factors
    return x


def normalise(x: Tensor, gate: Tensor | None, eps: float, out: Fp8) -> Tensor:
    """Rounds `x / rms(x)`, times `sigmoid(gate)` if there is one. Returns each row's `1 / rms(x)`."""
    inverse_rms = (x.float().square().mean(-1) + eps).rsqrt()
    n = x.float() * inverse_rms[:, None]
    cast(n if gate is None else n * gate.float().sigmoid(), out)
    return inverse_rms


def norm_backward(dn: Tensor, n: Fp8, inverse_rms: Tensor, d_residual: Tensor) -> Tensor:
    """Returns the gradient of x, which reaches the loss through `n = x / rms(x)` and around it.

    The rounded n serves, so x is not kept: n enters only the part of dn along it, about `1 / sqrt(d)` of the whole.
    """
    return (d_residual + _through_norm(dn.float(), _values(n), inverse_rms)).to(dn.dtype)


def normalise_conv(x: Tensor, conv: short_conv.Conv, eps: float, n: Fp8, out: Fp8) -> Tensor:
    """Rounds `n = x / rms(x)` and, at the same scale, its convolution. Returns each row's `1 / rms(x)`."""
    exact, inverse_rms = short_conv.normalised(x, eps)
    cast(exact, n)
    cast(short_conv.convolve(exact, conv, eps), out)
    return inverse_rms


def norm_conv_backward(
    dy: Tensor, n: Fp8, inverse_rms: Tensor, conv: short_conv.Conv, d_residual: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the taps for `normalise_conv`, without the part from `conv.earlier`."""
    dx, d_taps = short_conv.norm_conv_backward(dy, _values(n), inverse_rms, conv)
    return (d_residual + dx).to(dy.dtype), d_taps


def gated_norm_backward(dy: Tensor, x: Tensor, gate: Tensor, inverse_rms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the gate, for `y = x / rms(x) * sigmoid(gate)`."""
    n = x.float() * inverse_rms[:, None]
    opening = gate.float().sigmoid()
    dn = dy.float() * opening
    return _through_norm(dn, n, inverse_rms).to(x.dtype), (dn * n * (1 - opening)).to(gate.dtype)


def matmul(a: Fp8, b: Fp8, dtype: torch.dtype, *, long_sum: bool = False) -> Tensor:
    """Computes `a b^T`. A `long_sum`, over tokens or the vocabulary, must accumulate in full precision."""
    return (a.rows.float() @ b.rows.float().T * (a.scale * b.scale)).to(dtype)


def add_matmul(a: Fp8, b: Fp8, residual: Tensor) -> Tensor:
    """Returns `residual + a b^T`."""
    return (residual + matmul(a, b, torch.float32)).to(residual.dtype)


def silu_matmul(a: Fp8, b: Fp8, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Computes `silu(a b^T)`, and its slope in one byte."""
    z = matmul(a, b, torch.float32)
    return F.silu(z).to(dtype), (_silu_slope(z) * SLOPE_STEPS + (SLOPE_ZERO + 0.5)).to(torch.uint8)


def glu_matmul(n: Fp8, up: Fp8, lengths: Tensor | None, factors: Fp8, hidden: Fp8) -> None:
    """Rounds `factors = [a, b] = n up^T`, and `hidden = a b` or, given a's `lengths`, `a sigmoid(lengths a) b`."""
    both = matmul(n, up, torch.float32)
    a, b = both.chunk(2, 1)
    cast(both, factors)
    cast(a * b if lengths is None else a * (lengths * a).sigmoid() * b, hidden)


def glu_backward_matmul(dy: Fp8, down: Fp8, lengths: Tensor | None, factors: Fp8, out: Fp8, saturated: Tensor) -> None:
    """Rounds the gradient of `glu_matmul`'s factors, where that of its hidden values is `dy down^T`."""
    dh = matmul(dy, down, torch.float32)
    a, b = _values(factors).chunk(2, 1)
    if lengths is None:
        gradients = [dh * b, dh * a]
    else:
        gradients = [dh * b * _silu_slope(lengths * a), dh * a * (lengths * a).sigmoid()]
    cast(torch.cat(gradients, 1), out, saturated=saturated)


def softmax_gradient(
    logits: Tensor, vocabulary: int, targets: Tensor, ignore: int, out: Fp8, z_loss: float = 0.0
) -> Tensor:
    """Rounds `(1 + 2 z_loss logsumexp) softmax - one_hot`, and returns each row's loss. Padding columns are 0."""
    log_p = logits[:, :vocabulary].float().log_softmax(-1)
    counted = (targets != ignore)[:, None].float()
    growth = 1 + 2 * z_loss * logits[:, :vocabulary].float().logsumexp(-1, keepdim=True) if z_loss else 1
    gradient = (log_p.exp() * (counted * growth)).scatter_add_(1, targets.clamp(min=0)[:, None], -counted)
    cast(F.pad(gradient, (0, logits.shape[1] - vocabulary)), out)
    return F.nll_loss(log_p, targets, ignore_index=ignore, reduction="none")


def _values(x: Fp8) -> Tensor:
    return x.rows.float() * x.scale


def _through_norm(dn: Tensor, n: Tensor, inverse_rms: Tensor) -> Tensor:
    return (dn - n * (n * dn).mean(-1, keepdim=True)) * inverse_rms[:, None]


def _silu_slope(z: Tensor) -> Tensor:
    return z.sigmoid() * (1 + z * (1 - z.sigmoid()))
