"""The steps of the fused sublayers in PyTorch. They define the Triton kernels, and round where those do.

A step fills the layouts that its `out` has. A value past its format's range saturates, and NaN stays NaN.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..baselines.rotary import turn
from ..lightning import passes
from ..lightning.settings import SLOPE_STEPS, SLOPE_ZERO
from ..short_conv import reference as short_conv
from .matrix import E4M3_MAX, E5M2_MAX, LEAST_SCALE, Matrix, peak


def measured_scale(x: Tensor) -> Tensor:
    """Returns the E4M3 scale that just holds x. It is NaN if any value is."""
    return (peak(x) / E4M3_MAX).clamp_(min=LEAST_SCALE)


def cast(
    x: Tensor,
    out: Matrix,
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
    if out.scale is not None:
        x = x / out.scale
        largest = torch.finfo((out.columns if out.rows is None else out.rows).dtype).max
        if saturated is not None:
            saturated += (x.abs() > largest).sum()
        x = x.clamp(-largest, largest)
    if out.rows is not None:
        out.rows.copy_(x)
    if out.columns is not None:
        out.columns.copy_(F.pad(x.T, (0, out.columns.shape[1] - len(x))))


def transpose(x: Matrix, saturated: Tensor | None = None) -> None:
    """Fills an FP8 matrix's columns from its rows. It adds to `saturated` how many have E5M2's largest magnitude."""
    x.columns.copy_(F.pad(x.rows.float().T, (0, x.columns.shape[1] - len(x.rows))))
    if saturated is not None:
        saturated += (x.rows.float().abs() == E5M2_MAX).sum()


def rescale(x: Tensor, *, row_factors: Tensor | None = None, column_factors: Tensor | None = None) -> Tensor:
    """Multiplies a matrix that is not in FP8 by the factors, in place."""
    if row_factors is not None:
        x *= row_factors[:, None]
    if column_factors is not None:
        x *= column_factors
    return x


def normalise(x: Tensor, eps: float, out: Matrix) -> Tensor:
    """Rounds `x / rms(x)`, and returns each row's `1 / rms(x)`."""
    n, inverse_rms = short_conv.normalised(x, eps)
    cast(n, out)
    return inverse_rms


def norm_backward(
    dn: Tensor, n: Matrix, inverse_rms: Tensor, d_residual: Tensor, rounded: Matrix | None, saturated: Tensor | None
) -> Tensor:
    """Returns the gradient of x, which reaches the loss through `n = x / rms(x)` and around it.

    The rounded n serves, so x is not kept: n enters only the part of dn along it, about `1 / sqrt(d)` of the whole.
    In FP8 it also fills `rounded` with that gradient.
    """
    dx = d_residual + _through_norm(dn.float(), _values(n), inverse_rms)
    if rounded is not None:
        cast(dx, rounded, saturated=saturated)
    return dx.to(dn.dtype)


def normalise_conv(x: Tensor, conv: short_conv.Conv, eps: float, unmixed: Tensor | None, out: Matrix) -> Tensor:
    """Rounds the convolution of `n = x / rms(x)`, and in FP8 n itself into `unmixed`. Returns each `1 / rms(x)`."""
    n, inverse_rms = short_conv.normalised(x, eps)
    if unmixed is not None:
        cast(n, out._replace(rows=unmixed))
    cast(short_conv.convolve(n, conv, eps), out)
    return inverse_rms


def norm_conv_backward(
    dy: Tensor,
    unmixed: Matrix,
    inverse_rms: Tensor,
    conv: short_conv.Conv,
    d_residual: Tensor,
    rounded: Matrix | None,
    saturated: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and the taps for `normalise_conv`, without the part from `conv.earlier`.

    `unmixed` is x, or in FP8 the rounded `x / rms(x)`. In FP8 it also fills `rounded` with the gradient of x.
    """
    n = unmixed.rows * inverse_rms[:, None] if unmixed.scale is None else _values(unmixed)
    dx, d_taps = short_conv.norm_conv_backward(dy, n, inverse_rms, conv)
    dx += d_residual
    if rounded is not None:
        cast(dx, rounded, saturated=saturated)
    return dx.to(dy.dtype), d_taps


def gated_norm(x: Tensor, gate: Tensor, gate_up: Tensor | None, eps: float | None, out: Matrix) -> Tensor | None:
    """Rounds `y = x / rms(x) * sigmoid(gate gate_up^T)`, and returns each row's `1 / rms(x)`.

    A `gate_up` of None is the identity. If `eps` is None there is no norm, and the result is None.
    """
    n, inverse_rms = (x, None) if eps is None else short_conv.normalised(x, eps)
    cast(n * _whole_gate(gate, gate_up).sigmoid(), out)
    return inverse_rms


def gated_norm_backward(
    dy: Tensor, x: Tensor, gate: Tensor, gate_up: Tensor | None, inverse_rms: Tensor | None, y: Matrix
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of x, `gate` and `gate_up` for `gated_norm`, and fills y with its result again."""
    n = x.float() if inverse_rms is None else x * inverse_rms[:, None]
    opening = _whole_gate(gate, gate_up).sigmoid()
    cast(n * opening, y)
    dn = dy * opening
    dx = (dn if inverse_rms is None else _through_norm(dn, n, inverse_rms)).to(x.dtype)
    d_whole = (dn * n * (1 - opening)).to(gate.dtype)
    return (dx, d_whole, None) if gate_up is None else (dx, d_whole @ gate_up, d_whole.T @ gate)


def matmul(a: Matrix, b: Matrix, dtype: torch.dtype, *, long_sum: bool = False, out: Tensor | None = None) -> Tensor:
    """Computes `a b^T`. A `long_sum`, over tokens or the vocabulary, must accumulate in full precision."""
    product = a.rows.float() @ b.rows.float().T
    if a.scale is not None:
        product *= a.scale * b.scale
    return product.to(dtype) if out is None else out.copy_(product)


def add_matmul(a: Matrix, b: Matrix, residual: Tensor) -> Tensor:
    """Returns `residual + a b^T`."""
    return (residual + matmul(a, b, torch.float32)).to(residual.dtype)


def silu_matmul(a: Matrix, b: Matrix, dtype: torch.dtype, want_slope: bool) -> tuple[Tensor, Tensor | None]:
    """Computes `silu(a b^T)`, and if it is wanted SiLU's derivative there, in one byte."""
    z = matmul(a, b, torch.float32)
    slope = (_silu_slope(z) * SLOPE_STEPS + (SLOPE_ZERO + 0.5)).to(torch.uint8) if want_slope else None
    return F.silu(z).to(dtype), slope


def glu_matmul(
    n: Matrix, up: Matrix, silu: bool, lengths: Tensor | None, factors: Matrix | None, hidden: Matrix | None
) -> None:
    """Rounds `factors = [a, b] = n up^T` and `hidden = a b`, which with `silu` is `a sigmoid(lengths a) b`.

    Either result may be None. `lengths` are those of the rows of `up` before FP8 normalised them, and None is 1.
    """
    both = matmul(n, up, torch.float32)
    a, b = both.chunk(2, 1)
    if factors is not None:
        cast(both, factors)
    if hidden is not None:
        cast(a * _before_silu(a, lengths).sigmoid() * b if silu else a * b, hidden)


def glu_backward_matmul(
    dy: Matrix,
    down: Matrix,
    silu: bool,
    lengths: Tensor | None,
    factors: Matrix,
    hidden: Matrix,
    out: Matrix,
    saturated: Tensor | None,
) -> None:
    """Rounds the gradient of `glu_matmul`'s factors from `dy down^T`, that of `hidden`, and fills `hidden` again."""
    dh = matmul(dy, down, torch.float32)
    a, b = _values(factors).chunk(2, 1)
    z = _before_silu(a, lengths)
    activated, slope = (a * z.sigmoid(), _silu_slope(z)) if silu else (a, 1)
    cast(activated * b, hidden)
    cast(torch.cat([dh * b * slope, dh * activated], 1), out, saturated=saturated)


def attention_backward(
    qkv: Tensor,
    log_decay: Tensor,
    cu_seqlens: Tensor,
    carry: Tensor,
    do: Tensor,
    slope: Tensor,
    out: Matrix,
    saturated: Tensor | None,
) -> None:
    """Rounds the gradient of Lightning Attention's input `[N, 3 H, D]`, times SiLU's stored `slope`."""
    d_qkv, *_ = passes.backward([qkv], log_decay, None, cu_seqlens, carry, do, None, 1.0, "torch", silu=False)
    cast(d_qkv.flatten(1), out, slope=slope, saturated=saturated)


def rotation_backward(dq: Tensor, dk: Tensor, waves: Tensor, out: Matrix, saturated: Tensor | None) -> None:
    """Rounds the gradients of q and k before their rotary embeddings, side by side."""
    both = torch.cat([dq, dk], 1).float()
    turn(both, both, waves, -1, "torch")
    cast(both.flatten(1), out, saturated=saturated)


def softmax_gradient(
    x: Matrix, w: Matrix, dtype: torch.dtype, vocabulary: int, targets: Tensor, ignore: int, out: Matrix, z_loss: float
) -> Tensor:
    """Rounds `(1 + 2 z_loss logsumexp) softmax - one_hot` of the logits `x w^T`, and returns each row's loss.

    The logits are first rounded to `dtype`. The columns past the vocabulary are padding, and get zeros.
    """
    logits = matmul(x, w, dtype)
    log_p = logits[:, :vocabulary].float().log_softmax(-1)
    counted = (targets != ignore)[:, None].float()
    growth = 1 + 2 * z_loss * logits[:, :vocabulary].float().logsumexp(-1, keepdim=True) if z_loss else 1
    gradient = (log_p.exp() * (counted * growth)).scatter_add_(1, targets.clamp(min=0)[:, None], -counted)
    cast(F.pad(gradient, (0, logits.shape[1] - vocabulary)), out)
    return F.nll_loss(log_p, targets, ignore_index=ignore, reduction="none")


def factored_softmax_gradient(
    x: Tensor, w: Tensor, vocabulary: int, targets: Tensor, ignore: int, z_loss: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `softmax_gradient` as a matrix in the dtype of x and a factor for each row, and then each row's loss.

    The logits are not rounded, and only the product of a row and its factor is defined.
    """
    out = x.new_empty((len(x), len(w)))
    losses = softmax_gradient(Matrix(x), Matrix(w), torch.float32, vocabulary, targets, ignore, Matrix(out), z_loss)
    return out, torch.ones_like(losses), losses


def _values(x: Matrix) -> Tensor:
    return x.rows.float() if x.scale is None else x.rows.float() * x.scale


def _whole_gate(gate: Tensor, gate_up: Tensor | None) -> Tensor:
    return gate.float() if gate_up is None else gate.float() @ gate_up.float().T


def _before_silu(a: Tensor, lengths: Tensor | None) -> Tensor:
    return a if lengths is None else a * lengths[: a.shape[1]]


def _through_norm(dn: Tensor, n: Tensor, inverse_rms: Tensor) -> Tensor:
    return (dn - n * (n * dn).mean(-1, keepdim=True)) * inverse_rms[:, None]


def _silu_slope(z: Tensor) -> Tensor:
    return z.sigmoid() * (1 + z * (1 - z.sigmoid()))
