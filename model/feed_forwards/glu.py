"""The gated linear unit (arXiv 2002.05202)."""

from torch import Tensor

from ..architecture import Architecture
from ..layers import linear, stacked_linear
from ..layout import Layout
from ..parts.sublayer import FusedFeedForward, Sublayer


class Glu(FusedFeedForward):
    """`(f(x W1) * (x W2)) W3`. TransNormerLLM's SGLU has no activation f, and LLaMA's SwiGLU has SiLU."""

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        self.silu = architecture.glu_activation == "silu"
        self.backend = architecture.backend
        self.up = stacked_linear(architecture.hidden_size, [architecture.intermediate_size] * 2)
        self.down = linear(architecture.intermediate_size, architecture.hidden_size)

    def forward_fused(self, sublayer: Sublayer, layout: Layout) -> tuple[Tensor, None]:
        return sublayer.glu(self.up, self.down, self.silu, self.backend), None

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        return True

    @classmethod
    def gains_from_compiling(cls, architecture: Architecture) -> bool:
        return False
