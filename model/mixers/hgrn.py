"""HGRN's token mixer in its real-valued form (arXiv 2311.04823): a gated linear recurrence in each channel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..architecture import Architecture
from ..layers import Constant, linear, stacked_linear, widened
from ..layout import Layout
from ..mixer import State
from ..parts.channel_scan import ChannelScan, at_ends
from ..parts.sublayer import FusedMixer, Sublayer


class Hgrn(ChannelScan, FusedMixer):
    """`h_t = f_t h_{t-1} + (1 - f_t) c_t`, then `(norm(h) * sigmoid(x Wg)) Wo`.

    The forget gate f has a learned lower bound in each channel. Layer l of L keeps it between l / L and (l + 1) / L,
    so it rises with depth whatever is learned.
    """

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture)
        d = architecture.hidden_size
        layers = architecture.num_hidden_layers
        self.gates = stacked_linear(d, [d, d, d])
        self.out = linear(d, d)
        self.norm = nn.RMSNorm(d, architecture.norm_eps, elementwise_affine=False)
        self.band = Constant([layer / layers, 1 / layers])  # the bound's least value, and its range
        self.bound = nn.Parameter(torch.zeros(d))

    def initial_values(self) -> dict[str, Tensor]:
        return {"bound": torch.zeros_like(self.bound)}

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        start = None if state is None else state[0]
        [projected] = sublayer.project(self.gates)
        forget, candidate, gate = widened(projected).chunk(3, -1)
        lowest, width = self.band().to(forget.dtype)
        update = (1 - lowest - width * self.bound.to(forget.dtype).sigmoid()) * (-forget).sigmoid()  # 1 - f
        h = self.scan(1 - update, update * F.silu(candidate), layout, start)
        mixed = sublayer.gated_output(h, gate, self.norm, self.out)
        return mixed, (at_ends(h, layout, start),) if want_state else None

    def empty_state(self, documents: int, device: torch.device) -> State:
        return (torch.zeros(documents, self.out.in_features, device=device),)

    def flops_per_token(self, context: float) -> float:
        return 2 * self.out.in_features
