"""Short causal convolutions of each channel: that of `model.short_conv`, and the parts of a mixer's own."""

import torch
from torch import Tensor, nn

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.short_conv.op import norm_conv
from ...kernels.short_conv.reference import Conv
from ...kernels.tails import last_tokens, only, tails_from_earlier_ranks
from ..architecture import Architecture
from ..layout import Layout
from ..mixer import to_documents

TAPS = 4  # of a convolution within a mixer


class ShortConv(nn.Module):
    """`n_t + sum_i taps_i n_{t-i}` for `n = x / rms(x)`, where i counts from 0 and stops at the document's start.

    Its state is a tail: each document's last values of x, `[documents, taps - 1, d]`.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.reach = architecture.short_conv - 1
        self.width = architecture.hidden_size
        self.eps = architecture.norm_eps
        self.backend = architecture.backend
        self.initial_std = (3 * architecture.short_conv) ** -0.5  # that of PyTorch's own convolutions
        self.taps = nn.Parameter(torch.zeros(architecture.short_conv, architecture.hidden_size))

    def forward(
        self, x: Tensor, norm_weight: Tensor | None, layout: Layout, tail: Tensor | None, want_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the sublayer's input, from the residual stream `[N, d]`, and the next tail if it is wanted."""
        conv, tail = self.prepare(x, layout, tail, want_state)
        if norm_weight is not None:
            conv = conv._replace(taps=conv.taps * norm_weight)
        return norm_conv(x, conv, self.eps, self.backend), tail

    def prepare(self, x: Tensor, layout: Layout, tail: Tensor | None, want_state: bool) -> tuple[Conv, Tensor | None]:
        """Returns the convolution as the kernels take it, and the next tail if it is wanted."""
        taps = self.taps.to(torch.promote_types(x.dtype, torch.float32))
        return conv_over(x, torch.cat([1 + taps[:1], taps[1:]]), layout, tail, want_state)

    def empty_tail(self, documents: int, device: torch.device) -> Tensor:
        return torch.zeros(documents, self.reach, self.width, dtype=self.taps.dtype, device=device)

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        return f"Short convolution ({BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]})"


def first_taps(channels: int) -> Tensor:
    """Returns random `[TAPS, channels]` at PyTorch's usual scale. Tap i weighs the token i places back."""
    return torch.randn(TAPS, channels) * (3 * TAPS) ** -0.5


def conv_over(
    x: Tensor, taps: Tensor, layout: Layout, tail: Tensor | None, want_state: bool
) -> tuple[Conv, Tensor | None]:
    """Describes a convolution of x `[N, d]` after `tail` or earlier ranks, and returns the next tail if wanted."""
    reach = len(taps) - 1
    if layout.split is not None:
        (tail,) = to_documents((tails_from_earlier_ranks(x, reach, layout.split),), layout)
    documents, places = layout.token_places()
    conv = Conv(taps, tail, layout.cu_seqlens, documents, places)
    return conv, _next_tail(x, layout, tail, reach) if want_state else None


def _next_tail(x: Tensor, layout: Layout, tail: Tensor | None, reach: int) -> Tensor:
    if tail is not None and layout.is_one_token_each:
        return torch.cat([tail[:, 1:], x[:, None]], 1)
    own = last_tokens(x, starts=layout.cu_seqlens[:-1], ends=layout.cu_seqlens[1:], size=reach)
    if tail is None:
        return own
    # A document with fewer tokens than that keeps the end of its old tail.
    kept = torch.arange(reach, device=x.device) + layout.cu_seqlens.diff()[:, None]
    places = kept.clamp(max=reach - 1)[..., None].expand_as(tail)  # take_along_dim would compile for each count
    return own + only(kept < reach, tail.gather(1, places))
