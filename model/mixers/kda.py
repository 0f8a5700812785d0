"""Kimi Delta Attention (KDA, arXiv 2510.26692), as Kimi Linear and Ling 3.0 compute it."""

import torch
from torch import Tensor, nn

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.delta.forget_gate import ForgetGate
from ..architecture import Architecture
from ..layers import linear, widened
from ..mixer import OptimizerRole
from ..parts.gated_state import first_step_bias
from ..parts.sublayer import Sublayer
from .delta import GatedDeltaNet


class KimiDeltaAttention(GatedDeltaNet):
    """Gated DeltaNet with a decay for each channel of the keys, and with a sigmoid as its output gate.

    The decays are a `ForgetGate` of the logits `x Wf`, and each head's one control is the logit of its beta. With
    `kda_rank`, `Wf` and the output gate's matrix are each the product of two narrow ones.
    """

    CONTROLS = 1
    SIGMOID_GATE = True
    format_version = 4
    card_title = "A Kimi Delta Attention language model"
    own_keys = (*GatedDeltaNet.own_keys, "kda_floor", "kda_rank")

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture, layer)
        d, rank = architecture.hidden_size, architecture.kda_rank
        H, _, K, V = self.heads
        self.floor = architecture.kda_floor
        self.step_bias = nn.Parameter(torch.zeros(H * K))
        self.decay = linear(d, rank or H * K)
        self.decay_up = self.gate_up = None
        if rank is not None:
            self.gate, self.gate_up, self.decay_up = linear(d, rank), linear(rank, H * V), linear(rank, H * K)

    def project(self, sublayer: Sublayer) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        qkv, gate, logits, controls = sublayer.project(self.qkv, self.gate, self.decay, self.controls)
        if self.gate_up is not None and self.decay_up is not None:
            gate, logits = self.gate_up(gate), self.decay_up(logits)
        # The op refuses NaN as beta. One from an earlier layer reaches the loss through v, and so skips the update.
        return qkv, gate, logits.unflatten(1, (self.heads.value_heads, -1)), widened(controls).sigmoid().nan_to_num()

    def forget_gate(self) -> ForgetGate:
        return ForgetGate(self.log_rate, self.step_bias.view(self.heads.value_heads, -1), self.floor)

    def initial_values(self) -> dict[str, Tensor]:
        H, _, K, _ = self.heads
        values = super().initial_values() | {"step_bias": first_step_bias(H * K)}
        # Under a floor the rate multiplies the bias, and Mamba-2's rates of up to 16 would saturate the sigmoid.
        return values if self.floor is None else values | {"log_rate": torch.zeros(H)}

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        narrow = () if self.decay_up is None else ("decay", "decay_up", "gate", "gate_up")
        return super().optimizer_roles() | {f"{name}.weight": OptimizerRole.DECAYED for name in narrow}

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        return f"Delta rule with a decay per channel ({BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]})"
