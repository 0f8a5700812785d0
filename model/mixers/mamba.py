"""Mamba's token mixer (arXiv 2312.00752): a convolution and a selective scan, in channels twice the model's width."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.selective_scan import MAX_STATES, selective_scan
from ...kernels.short_conv.silu_conv import silu_conv
from ..architecture import Architecture
from ..layers import linear, stacked_linear, widened
from ..layout import Layout
from ..mixer import OptimizerRole, State
from ..parts.gated_state import first_step_bias
from ..parts.short_conv import TAPS, conv_over, first_taps
from ..parts.sublayer import FusedMixer, Sublayer

EXPANSION = 2
STATES = 16  # N, by default


class Mamba(FusedMixer):
    """`h_t = exp(step_t A) h_{t-1} + step_t u_t B_t`, then `((h_t . C_t + skip u_t) * silu(x Wg)) Wo`.

    `u = silu(conv(x Wu))` chooses B, C and, through a low rank, each channel's step. `A = -exp(log_rate)`.
    Its state is h and the convolution's tail.
    """

    format_version = 3
    card_title = "A Mamba language model"
    card_tag = "mamba"
    own_keys = ("state_key_size",)

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        d = architecture.hidden_size
        channels = EXPANSION * d
        N = architecture.state_key_size or STATES
        rank = math.ceil(d / 16)
        self.backend = architecture.backend
        self.state_shape = channels, N
        self.control_widths = [rank, N, N]
        self.inputs = linear(d, channels)
        self.gate = linear(d, channels)
        self.controls = stacked_linear(channels, self.control_widths)
        self.step_up = linear(rank, channels)
        self.out = linear(channels, d)
        self.taps = nn.Parameter(torch.zeros(TAPS, channels))
        self.conv_bias = nn.Parameter(torch.zeros(channels))
        self.step_bias = nn.Parameter(torch.zeros(channels))
        self.log_rate = nn.Parameter(torch.zeros(channels, N))
        self.skip = nn.Parameter(torch.ones(channels))

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        h, tail = state or (None, None)
        inputs, gate = sublayer.project(self.inputs, self.gate)
        conv, tail = conv_over(inputs, self.taps, layout, tail, want_state)
        [u] = silu_conv(inputs, conv, self.conv_bias, [self.inputs.out_features], self.backend)
        y, h = self._scan(u, layout, h)
        gated = (y + self.skip * widened(u)) * F.silu(widened(gate))
        return sublayer.output(gated.to(gate.dtype), self.out), None if tail is None else (h, tail)

    def _scan(self, u: Tensor, layout: Layout, h: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns `h_t . C_t` for all tokens, and each document's last h."""
        low_rank, B, C = self.controls(u).split(self.control_widths, 1)
        step = F.softplus(widened(self.step_up(low_rank)) + self.step_bias)
        A = -widened(self.log_rate).exp()
        if h is not None and layout.is_one_token_each:
            h = h + (step[..., None] * A).expm1() * h + (step * u)[..., None] * B[:, None]
            return (h * C[:, None]).sum(2), h
        step = step.to(u.dtype)
        y, h = selective_scan(u[None], step[None], A, B[None], C[None], h, layout.cu_seqlens, self.backend)
        return y[0], h

    def prepare(self, layout: Layout) -> Layout:
        return layout._replace(places=layout.token_places())

    def empty_state(self, documents: int, device: torch.device) -> State:
        tail = torch.zeros(documents, TAPS - 1, self.inputs.out_features, dtype=self.taps.dtype, device=device)
        return torch.zeros(documents, *self.state_shape, device=device), tail

    def initial_values(self) -> dict[str, Tensor]:
        channels, N = self.state_shape
        rank = self.step_up.in_features
        return {
            "taps": first_taps(channels),
            "conv_bias": torch.zeros(channels),
            "step_up.weight": (2 * torch.rand(channels, rank) - 1) * rank**-0.5,
            "step_bias": first_step_bias(channels),
            "log_rate": torch.arange(1, N + 1).log().expand(channels, N),
            "skip": torch.ones(channels),
        }

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        return {"log_rate": OptimizerRole.UNDECAYED, "step_up.weight": OptimizerRole.DECAYED}

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        return True

    @classmethod
    def divides_width(cls, architecture: Architecture) -> bool:
        return False

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        N = architecture.state_key_size or STATES
        if N > MAX_STATES and resolve_backend(architecture.backend, device, dtype) == "triton":
            raise ValueError(
                f"The Triton kernels take up to {MAX_STATES} states in a channel, and this model has {N}. "
                "Lower model.state_key_size, or set model.backend=torch."
            )

    def flops_per_token(self, context: float) -> float:
        return 6 * math.prod(self.state_shape)

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        return f"Selective scan ({BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]})"
