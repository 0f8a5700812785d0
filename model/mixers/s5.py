"""S5's token mixer (arXiv 2208.04933): one linear system with a complex diagonal, the same at every token."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..architecture import Architecture
from ..layers import Constant, cos_sin, linear, start_with_std, widened
from ..layout import Layout
from ..mixer import State
from ..parts.channel_scan import ChannelScan, at_ends
from ..parts.gated_state import FIRST_STEPS

HARMONICS = 16  # the first eigenvalues are -1/2 + i pi n, for n below this, again and again (arXiv 2206.11893)


class S5(ChannelScan):
    """`h_t = a h_{t-1} + (a - 1) / lambda B x_t` with `a = exp(step lambda)`, in d / 2 complex channels.

    Then `y = gelu(Re(C h) + skip x)`, and `(y * sigmoid(y Wg)) Wo`.

    Seen from a frame that turns with a, h only decays. So the scan is real, over `g_t = h_t exp(-i t angle(a))`, and g
    is the state. What is learned of the step and of lambda are offsets from their initial values, since bf16 could not
    hold an angle that is taken a thousand times.
    """

    format_version = 3
    card_title = "An S5 language model"
    card_tag = "state-space-model"

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture)
        d = architecture.hidden_size
        P = math.ceil(d / 2)
        self.write = linear(d, 2 * P)  # B: all real parts, and then all imaginary ones
        self.read = linear(2 * P, d)  # C
        self.gate = linear(d, d)
        self.out = linear(d, d)
        start_with_std(self.write, d**-0.5)
        start_with_std(self.read, d**-0.5)
        least, most = FIRST_STEPS
        self.first_steps = Constant([least * (most / least) ** (p / P) for p in range(P)])
        self.first_frequencies = Constant([math.pi * (p % HARMONICS) for p in range(P)])
        self.step_offset = nn.Parameter(torch.zeros(P))  # added to the logarithm of the step
        self.rate_offset = nn.Parameter(torch.zeros(P))  # added to the logarithm of the rate
        self.frequency_offset = nn.Parameter(torch.zeros(P))
        self.skip = nn.Parameter(torch.ones(d))

    def mix(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        start = None if state is None else state[0]
        written = self.write(x)
        dtype, written = written.dtype, widened(written)
        decay, turns, gain = self._discretised(written.dtype)
        cos, sin = cos_sin(layout.positions, turns).unbind(1)

        b = _times(_times(written, *gain), cos, -sin)
        g = self.scan(decay.repeat(2), b, layout, start)
        h = _times(g, cos, sin)

        y = F.gelu(self.read(h.to(dtype)) + self.skip * x)
        return self.out(y * self.gate(y).sigmoid()), (at_ends(g, layout, start),) if want_state else None

    def _discretised(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """Returns `|a|`, its angle in turns and in fp64, and both parts of `(a - 1) / lambda`."""
        step = self.first_steps() * self.step_offset.double().exp()
        real = -0.5 * self.rate_offset.double().exp()
        imaginary = self.first_frequencies() + self.frequency_offset.double()
        decay, angle = (step * real).exp(), step * imaginary
        a_minus_1 = torch.cat([decay * angle.cos() - 1, decay * angle.sin()])
        squared = real**2 + imaginary**2
        gain_real, gain_imaginary = _times(a_minus_1, real / squared, -imaginary / squared).to(dtype).chunk(2)
        return decay.to(dtype), angle / math.tau, (gain_real, gain_imaginary)

    def empty_state(self, documents: int, device: torch.device) -> State:
        return (torch.zeros(documents, self.write.out_features, device=device),)

    def initial_values(self) -> dict[str, Tensor]:
        offsets = dict.fromkeys(("step_offset", "rate_offset", "frequency_offset"), torch.zeros_like(self.step_offset))
        return offsets | {"skip": torch.ones_like(self.skip)}

    @classmethod
    def divides_width(cls, architecture: Architecture) -> bool:
        return False

    def flops_per_token(self, context: float) -> float:
        return 11 * self.write.out_features


def _times(z: Tensor, real: Tensor, imaginary: Tensor) -> Tensor:
    """Multiplies the complex z, `[..., 2 P]` with its real parts first, by a factor in two parts `[..., P]`."""
    x, y = z.chunk(2, -1)
    return torch.cat([x * real - y * imaginary, x * imaginary + y * real], -1)
