"""Gated DeltaNet's token mixer (arXiv 2412.06464), as Qwen3.5 computes it."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.delta.forget_gate import ForgetGate
from ...kernels.delta.step import delta_rule_step
from ...kernels.delta_rule import gated_delta_rule
from ...kernels.short_conv.silu_conv import silu_conv
from ..architecture import Architecture
from ..layout import Layout
from ..parts.gated_state import GatedState, Heads, Outputs, Tokens


class GatedDeltaNet(GatedState):
    """Applies the gated delta rule to q and k of norm 1, with a scale of `1 / sqrt(K)`, then `norm(o) * gate` per head.

    Each head has two controls: `beta = sigmoid(first)`, and the second sets the decay.
    """

    CONTROLS = 2
    GATE_FIRST = False
    card_title = "A Gated DeltaNet language model"
    own_keys: ClassVar[tuple[str, ...]] = (*GatedState.own_keys, "state_key_heads")

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture, layer)
        self.norm = nn.RMSNorm(self.heads.value_size, architecture.norm_eps)
        self.scale = self.heads.key_size**-0.5

    @classmethod
    def heads_of(cls, architecture: Architecture) -> Heads:
        count = architecture.state_heads or architecture.num_attention_heads
        return Heads(
            value_heads=count,
            key_heads=architecture.state_key_heads or count,
            key_size=architecture.state_key_size or architecture.head_size,
            value_size=architecture.state_value_size or architecture.head_size,
        )

    def recur(self, tokens: Tokens, layout: Layout, S: Tensor | None, want_state: bool) -> Outputs:
        qkv = self._convolve(tokens, on_v=tokens.strength[:, None])
        q, k, v, log_decay, beta = (x[None] for x in (*qkv, tokens.log_decay, tokens.strength))
        o, S = gated_delta_rule(
            *(q, k, v, log_decay, beta),
            scale=self.scale,
            initial_state=S,
            output_final_state=want_state,
            cu_seqlens=layout.cu_seqlens,
            backend=self.backend,
            v_is_weighted=True,
            gate=self.forget_gate(),
            split=layout.split,
        )
        return Outputs(o, S)

    def recur_once(self, tokens: Tokens, S: Tensor, overwrite: bool) -> Outputs:
        q, k, v, log_decay, beta = (x[:, None] for x in (*self._convolve(tokens), tokens.log_decay, tokens.strength))
        o, S = delta_rule_step(
            q, k, v, log_decay, beta, S, self.scale, self.backend, gate=self.forget_gate(), overwrite=overwrite
        )
        return Outputs(o, S)

    def forget_gate(self) -> ForgetGate | None:
        """Returns the gate whose logits `Tokens.log_decay` holds, or None if that holds the log decays themselves."""
        return None

    def _convolve(self, tokens: Tokens, on_v: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q and k `[N, G, K]` of norm 1, and v `[N, H, V]`, times the factors `on_v` if they are given."""
        H, G, K, V = self.heads
        q, k, v = silu_conv(tokens.qkv, tokens.conv, None, self.heads.widths, self.backend, unit_size=K, factors=on_v)
        return q.view(-1, G, K), k.view(-1, G, K), v.view(-1, H, V)

    @classmethod
    def check(cls, architecture: Architecture, layers: list[int]) -> None:
        heads = cls.heads_of(architecture)
        if heads.value_heads % heads.key_heads:
            raise ValueError(
                f"model.state_key_heads={heads.key_heads} must divide the {heads.value_heads} heads of a delta layer, "
                "which model.state_heads sets."
            )

    def flops_per_token(self, context: float) -> float:
        H, _, K, V = self.heads
        return 6 * H * K * V  # a key reads the state and writes it, and a query reads it

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        return f"Gated delta rule ({BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]})"
