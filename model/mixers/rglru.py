"""Griffin's recurrent block (arXiv 2402.19427): a convolution, and a real-gated linear recurrent unit."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.short_conv.reference import apply_taps
from ..architecture import Architecture
from ..layers import linear, widened
from ..layout import Layout
from ..mixer import OptimizerRole, State
from ..parts.channel_scan import ChannelScan, at_ends, previous
from ..parts.short_conv import TAPS, conv_over, first_taps
from ..parts.sublayer import FusedMixer, Sublayer

POWER = 8  # the paper's c
FIRST_DECAYS = (0.9, 0.999)  # with r = 1, each channel's is drawn evenly between these


class RgLru(ChannelScan, FusedMixer):
    """`h_t = a_t h_{t-1} + sqrt(1 - a_t^2) i_t u_t` for `u = conv(x Wu)`, then `(h * gelu(x Wg)) Wo`.

    `a = exp(-8 r softplus(rate))`. The gates i and r are sigmoids of u, through a matrix for each head.
    A document's first token has 1 in place of the root, so that h has its full size from the start.
    Its state is h, the convolution's tail, and a 1 once the document has begun.
    """

    format_version = 3
    card_title = "A Griffin language model"
    card_tag = "griffin"

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture)
        d = architecture.hidden_size
        self.head_size = size = architecture.head_size
        self.inputs = linear(d, d)
        self.gate = linear(d, d)
        self.out = linear(d, d)
        self.taps = nn.Parameter(torch.zeros(TAPS, d))
        self.conv_bias = nn.Parameter(torch.zeros(d))
        self.controls = nn.Parameter(torch.zeros(d // size, size, 2 * size))  # of each head: to i, and to r
        self.control_bias = nn.Parameter(torch.zeros(d // size, 2 * size))
        self.rate = nn.Parameter(torch.zeros(d))

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        start, tail, begun = state or (None, None, None)
        inputs, gate = sublayer.project(self.inputs, self.gate)
        conv, tail = conv_over(inputs, widened(self.taps), layout, tail, want_state)
        u = apply_taps(inputs, conv) + self.conv_bias
        i, r = self._controls(u)

        log_a = -POWER * r * F.softplus(widened(self.rate))
        root = (-(2 * log_a).expm1()).clamp(min=1e-12).sqrt()  # at 0 it has no derivative
        ones = torch.ones_like(u[:, :1])
        is_first = previous(ones, layout, begun) == 0
        h = self.scan(log_a.exp(), torch.where(is_first, 1, root) * i * u, layout, start)

        gated = h * F.gelu(widened(gate), approximate="tanh")
        mixed = sublayer.output(gated.to(gate.dtype), self.out)
        return mixed, None if tail is None else (at_ends(h, layout, start), tail, at_ends(ones, layout, begun))

    def _controls(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the input gate i and the recurrence gate r."""
        heads = u.to(self.controls.dtype).unflatten(1, (-1, self.head_size))
        logits = widened(torch.einsum("nhi,hio->nho", heads, self.controls)) + self.control_bias
        i, r = logits.sigmoid().chunk(2, 2)
        return i.flatten(1), r.flatten(1)

    def empty_state(self, documents: int, device: torch.device) -> State:
        d = self.out.in_features
        tail = torch.zeros(documents, TAPS - 1, d, dtype=self.taps.dtype, device=device)
        return torch.zeros(documents, d, device=device), tail, torch.zeros(documents, 1, device=device)

    def initial_values(self) -> dict[str, Tensor]:
        d = self.out.in_features
        decays = torch.empty(d, dtype=torch.float32).uniform_(*FIRST_DECAYS)
        return {
            "taps": first_taps(d),
            "conv_bias": torch.zeros(d),
            "controls": torch.randn(self.controls.shape) * self.head_size**-0.5,
            "control_bias": torch.zeros(self.control_bias.shape),
            "rate": (-decays.log() / POWER).expm1().log(),  # the inverse of softplus
        }

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        return {"control_bias": OptimizerRole.UNDECAYED}

    def flops_per_token(self, context: float) -> float:
        return (4 * self.head_size + 2) * self.out.in_features
