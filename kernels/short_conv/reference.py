"""`y_t = sum_i taps_i n_{t-i}`, where `n = x / rms(x)`, in PyTorch. It defines the Triton kernels.

Results are in fp32, or in fp64 for such inputs.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Conv(NamedTuple):
    """A convolution of each channel, and where the documents of its `N` tokens start."""

    taps: Tensor  # [K, d]: tap i weighs the token i places back
    earlier: Tensor | None  # [documents, K - 1, d]: the x before each document's first, the newest last. None is zeros
    cu_seqlens: Tensor
    documents: Tensor  # int32 [N]: each token's document
    places: Tensor  # int32 [N]: how many of these tokens come before it in that document


def normalised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Computes `x / rms(x)`, and each row's `1 / rms(x)`."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    inverse_rms = (x.square().mean(-1) + eps).rsqrt()
    return x * inverse_rms[..., None], inverse_rms


def convolve(n: Tensor, conv: Conv, eps: float) -> Tensor:
    """Convolves the normalised tokens."""
    return apply_taps(n, conv if conv.earlier is None else conv._replace(earlier=normalised(conv.earlier, eps)[0]))


def norm_conv_backward(dy: Tensor, n: Tensor, inverse_rms: Tensor, conv: Conv) -> tuple[Tensor, Tensor]:
    """Returns the gradient of x, and that of the taps but for what `conv.earlier` adds."""
    dn, d_taps = taps_backward(dy, n, conv)
    return _through_norm(dn, n, inverse_rms), d_taps


def earlier_backward(dy: Tensor, conv: Conv, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the gradient of `conv.earlier`, and what it adds to that of the taps."""
    assert conv.earlier is not None
    n, inverse_rms = normalised(conv.earlier, eps)
    dn, d_taps = earlier_taps_backward(dy, n, conv)
    return _through_norm(dn, n, inverse_rms).to(conv.earlier.dtype), d_taps


def apply_taps(n: Tensor, conv: Conv) -> Tensor:
    """Applies the convolution to n and `conv.earlier` as they are, without a norm."""
    K = len(conv.taps)
    earlier = conv.earlier
    y = conv.taps[0] * n
    for i in range(1, K):
        outside = 0 if earlier is None else earlier[conv.documents, (K - 1 + conv.places - i).clamp(max=K - 2)]
        y += conv.taps[i] * torch.where(conv.places[:, None] >= i, n.roll(i, 0), outside)
    return y


def taps_backward(dy: Tensor, n: Tensor, conv: Conv) -> tuple[Tensor, Tensor]:
    """Returns the gradients of n and the taps for `apply_taps`, without the part from the earlier tokens."""
    dn = torch.zeros_like(n)
    d_taps = torch.empty_like(conv.taps)
    for i in range(len(conv.taps)):
        later = torch.where(conv.places[:, None] >= i, dy, 0).roll(-i, 0)  # dy_{t+i}, if it is of the same document
        dn += conv.taps[i] * later
        d_taps[i] = (later * n).sum(0)
    return dn, d_taps


def earlier_taps_backward(dy: Tensor, n: Tensor, conv: Conv) -> tuple[Tensor, Tensor]:
    """Returns the gradient of the earlier tokens n, and their part of the taps'. They are too few to need a kernel."""
    reach = len(conv.taps) - 1
    tokens = conv.cu_seqlens[:-1, None] + torch.arange(reach, device=dy.device)
    exists = tokens < conv.cu_seqlens[1:, None]
    opening = torch.where(exists[..., None], dy[tokens.clamp(max=len(dy) - 1)], 0)  # dy of each document's first tokens
    dn = torch.zeros_like(n)
    d_taps = []
    for i in range(1, reach + 1):  # tap i joins the first i tokens to the last i earlier ones
        dn[:, -i:] += conv.taps[i] * opening[:, :i]
        d_taps.append((opening[:, :i] * n[:, -i:]).sum((0, 1)))
    return dn, F.pad(torch.stack(d_taps), (0, 0, 1, 0))


def _through_norm(dn: Tensor, n: Tensor, inverse_rms: Tensor) -> Tensor:
    return (dn - n * (n * dn).mean(-1, keepdim=True)) * inverse_rms[..., None]
