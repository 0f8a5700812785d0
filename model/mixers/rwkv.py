"""RWKV-4's time mixing (arXiv 2305.13048): in each channel, a softmax-weighted mean of the values so far."""

import math

import torch
from torch import Tensor, nn

from ..architecture import Architecture
from ..layers import linear, widened
from ..layout import Layout
from ..mixer import OptimizerRole, State
from ..parts.channel_scan import ChannelScan, at_ends, previous

SOFTNESS = 4  # of the running maximum. Its scan sums exp(k / SOFTNESS), which has to stay within fp32,
LARGEST_KEY = 280  # so keys are cut off here
NO_PEAK = -1000.0  # the maximum of no keys


class Rwkv(ChannelScan):
    """`(sigmoid(r) * mean(v)) Wo`. Token t weighs an earlier j by `exp(k_j - (t - 1 - j) w)`, itself by `exp(k_t + u)`.

    k, v and r are each linear in a learned blend of `x_t` and `x_{t-1}`. `w = exp(log_rate)`, and u is the bonus.

    The weights would overflow, so both of the mean's sums are kept in units of `exp(peak)`, where the peak is a soft
    maximum of the exponents. The mean does not depend on it, so it has no gradient.
    Its state is the two sums, the peak and the last x.
    """

    format_version = 3
    card_title = "A language model with RWKV-4's time mixing"
    card_tag = "rwkv"

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture)
        d = architecture.hidden_size
        self.layer, self.layers = layer, architecture.num_hidden_layers
        self.key = linear(d, d)
        self.value = linear(d, d)
        self.receptance = linear(d, d)
        self.out = linear(d, d)
        self.blends = nn.Parameter(torch.zeros(3, d))  # the share of x_t in the inputs of k, v and r
        self.log_rate = nn.Parameter(torch.zeros(d))
        self.bonus = nn.Parameter(torch.zeros(d))

    def mix(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        numerator, denominator, peak, last_x = state or (None, None, None, None)
        before = previous(x, layout, last_x)
        layers = self.key, self.value, self.receptance
        k, v, r = (layer(before + blend * (x - before)) for layer, blend in zip(layers, self.blends.unbind()))
        k = widened(k).clamp(-LARGEST_KEY, LARGEST_KEY)
        w = widened(self.log_rate).exp()

        peaks, old_peaks = self._peaks(k.detach(), w.detach(), layout, state)
        a = (old_peaks - peaks - w).exp()
        weight = (k - peaks).exp()
        numerators = self.scan(a, weight * v, layout, numerator)
        denominators = self.scan(a, weight, layout, denominator)

        own = k + self.bonus
        top = torch.maximum(old_peaks, own.detach())
        past, present = (old_peaks - top).exp(), (own - top).exp()
        total = past * previous(denominators, layout, denominator) + present
        mean = past / total * previous(numerators, layout, numerator) + present / total * v
        mixed = self.out((widened(r).sigmoid() * mean).to(r.dtype))
        if not want_state:
            return mixed, None
        series = zip((numerators, denominators, peaks, x), (numerator, denominator, peak, last_x))
        return mixed, tuple(at_ends(values, layout, start) for values, start in series)

    def _peaks(self, k: Tensor, w: Tensor, layout: Layout, state: State | None) -> tuple[Tensor, Tensor]:
        """Returns the peak after and before each token. It is at least each `k_j - (t - j) w`, and not much more."""
        if state is None:
            first = k.new_full((len(layout.cu_seqlens) - 1, len(w)), NO_PEAK)
        else:
            _, denominator, peak, _ = state
            first = torch.where(denominator > 0, peak.detach(), NO_PEAK)
        sums = self.scan((-w / SOFTNESS).exp(), (k / SOFTNESS).exp(), layout, (first / SOFTNESS).exp())
        peaks = SOFTNESS * sums.log()
        return peaks, previous(peaks, layout, first)

    def empty_state(self, documents: int, device: torch.device) -> State:
        shape = documents, self.out.in_features
        last_x = torch.zeros(shape, dtype=self.blends.dtype, device=device)
        return *(torch.zeros(shape, device=device) for _ in range(3)), last_x

    def initial_values(self) -> dict[str, Tensor]:
        """Follows the paper: later channels forget faster and blend less, and deeper layers remember longer."""
        channels = torch.arange(self.out.in_features, dtype=torch.float32)
        place = channels / len(channels)
        depth = self.layer / max(1, self.layers - 1)
        blend = place ** (1 - self.layer / self.layers)
        return {
            "blends": torch.stack([blend, blend + 0.3 * depth, blend.sqrt()]),
            "log_rate": -5 + 8 * place ** (0.7 + 1.3 * depth),
            "bonus": math.log(0.3) + 0.5 * ((channels + 1) % 3 - 1),
        }

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        return {"blends": OptimizerRole.UNDECAYED}

    @classmethod
    def divides_width(cls, architecture: Architecture) -> bool:
        return False

    def flops_per_token(self, context: float) -> float:
        return 6 * self.out.in_features
