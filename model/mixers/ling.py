"""The token mixer of Ling 2.6: Lightning Attention with scaled queries, a weighted norm and a gate of full rank."""

from torch import Tensor, nn

from ..architecture import Architecture
from ..layers import linear, stacked_linear
from ..parts.sublayer import Sublayer
from .linear import LinearAttention


class LingAttention(LinearAttention):
    """`(weight * norm(attention(q / sqrt(K), k, v)) * sigmoid(x Wg)) Wo`, where `q, k, v = silu(x Wqkv)`."""

    format_version = 4
    card_title = "A Lightning Attention language model"
    own_keys = tuple(key for key in LinearAttention.own_keys if key != "gate_rank")

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture, layer)
        # The norm cancels the scale of q, except beside its epsilon. Scaling that instead costs no work.
        self.norm = nn.RMSNorm(architecture.hidden_size, architecture.norm_eps * self.head_size)

    def _add_projections(self, architecture: Architecture) -> None:
        d = architecture.hidden_size
        self.qkv = stacked_linear(d, [d, d, d])
        self.gate = linear(d, d)
        self.out = linear(d, d)

    def _first_layers(self) -> list[nn.Linear]:
        return [self.qkv, self.gate] if self.decay.step is None else [self.qkv, self.decay.step, self.gate]

    def _gate(self, sublayer: Sublayer, o: Tensor, gate: Tensor) -> Tensor:
        return sublayer.gated_output(o.view(gate.shape), gate, self.norm, self.out)
