"""Gated DeltaNet's token mixer (arXiv 2412.06464), as Qwen3.5 computes it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.delta.step import delta_rule_step
from ...kernels.delta_rule import gated_delta_rule
from ..architecture import Architecture
from ..layout import Layout
from ..parts.gated_state import GatedState, Heads, Tokens


class GatedDeltaNet(GatedState):
    """Applies the gated delta rule to q and k of norm 1, with a scale of `1 / sqrt(K)`, then `norm(o) * gate` per head.

    Each head has two controls: `beta = sigmoid(first)`, and the second sets the decay.
    """

    CONTROLS = 2
    card_title = "A Gated DeltaNet language model"
    own_keys = (*GatedState.own_keys, "state_key_heads")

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

    def recur(self, tokens: Tokens, layout: Layout, S: Tensor | None, want_state: bool) -> tuple[Tensor, Tensor | None]:
        return gated_delta_rule(
            *self._inputs(tokens),
            scale=self.scale,
            initial_state=S,
            output_final_state=want_state,
            cu_seqlens=layout.cu_seqlens,
            backend=self.backend,
            normalize_qk=True,
            split=layout.split,
        )

    def recur_once(self, tokens: Tokens, S: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
        return delta_rule_step(
            *self._inputs(tokens), S, self.scale, self.backend, normalize_qk=True, overwrite=overwrite
        )

    def _inputs(self, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Returns q, k, v, the log decay and beta."""
        for_beta, for_decay = tokens.controls.chunk(2, -1)
        _, log_decay = self.steps(for_decay)
        return tokens.q, tokens.k, tokens.v, log_decay, for_beta.sigmoid().nan_to_num()

    def gated_norm(self, o: Tensor, gate: Tensor) -> Tensor:
        return F.rms_norm(o, o.shape[-1:], eps=self.norm.eps) * self.norm.weight * gate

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
