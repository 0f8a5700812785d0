"""TNN's token mixer (arXiv 2305.04749): a gated causal Toeplitz convolution."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.recurrence.convolution import long_convolution
from ..architecture import Architecture
from ..layers import linear, stacked_linear
from ..layout import Layout, extend_history
from ..mixer import State, Use
from ..parts.sublayer import FusedMixer, Sublayer

DECAY = 0.99  # per token
ENCODER_WIDTH = 32
REACH = 2048  # tokens in a slot. An earlier one's weight is under 2e-9, which fp32 cannot add


class Tnn(FusedMixer):
    """`(u * (t conv v)) Wo`, where `u, v = silu(x Wuv)` and `t_k = encoder(k) DECAY^k` in each channel.

    Its state is all v so far, `[documents, 1, positions, channels]`, so it grows with the length. A slot has
    the last `REACH` of them, the newest first.
    """

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        d = architecture.hidden_size
        channels = math.ceil(d / 12) * 16  # about 4 d / 3: as many weights as attention has
        self.uv = stacked_linear(d, [channels, channels])
        self.out = linear(channels, d)
        self.encoder = nn.Sequential(linear(2, ENCODER_WIDTH))
        for width in (ENCODER_WIDTH, channels):
            norm = nn.RMSNorm(ENCODER_WIDTH, architecture.norm_eps, elementwise_affine=False)
            self.encoder.extend([norm, nn.ReLU(), linear(ENCODER_WIDTH, width)])

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        [uv] = sublayer.project(self.uv)
        u, v = F.silu(uv).chunk(2, -1)
        if layout.in_slots and state is not None:
            recent = torch.cat([v[:, None], state[0][:, :-1]], 1)
            convolved = (recent * self._taps(recent)).sum(1).to(v.dtype)
            return sublayer.output(u * convolved, self.out), (recent,)
        if layout.equal and state is None and not want_state:
            rows = v.unflatten(0, (-1, layout.longest))
            return sublayer.output(u * self._convolve(rows).flatten(0, 1), self.out), None
        history = extend_history(state, (v[:, None],), layout)
        convolved = self._convolve(history[0][:, 0])[layout.token_documents(), layout.positions]
        return sublayer.output(u * convolved, self.out), history if want_state else None

    def _convolve(self, v: Tensor) -> Tensor:
        """Returns `t conv v`, for rows `[B, T, channels]`."""
        return long_convolution(v, self._taps(v)[None])

    def _taps(self, v: Tensor) -> Tensor:
        """Returns the convolution's kernel t for such rows, `[T, channels]`."""
        distance = torch.arange(v.shape[1], device=v.device)[:, None].to(torch.promote_types(v.dtype, torch.float32))
        features = torch.cat([distance.log1p(), torch.ones_like(distance)], 1)  # the one serves as a bias
        return self.encoder(features.to(v.dtype)) * (distance * math.log(DECAY)).exp()

    def empty_slots(self, rows: int, capacity: int, device: torch.device) -> State:
        shape = (rows, min(capacity, REACH), self.out.in_features)
        return (torch.zeros(shape, dtype=self.out.weight.dtype, device=device),)

    def fill_slot(self, slot: State, state: State | None, length: int) -> None:
        recent = slot[0].zero_()
        if state is not None:
            count = min(length, recent.shape[1])
            recent[:, :count] = state[0][:, 0, length - count : length].flip(1)

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        return True

    @classmethod
    def check_use(cls, architecture: Architecture, use: Use) -> None:
        if use.packed:
            raise ValueError(
                "TNN convolves whole rows, and cannot keep packed documents apart. Set data.reset_documents=false."
            )

    def flops_per_token(self, context: float) -> float:
        return 0  # FFTs do not count as matmul FLOPs.

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        return "Toeplitz convolution (PyTorch's FFT)"
