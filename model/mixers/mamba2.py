"""Mamba-2's token mixer (arXiv 2405.21060), as Lightning Attention with a decay per token."""

import torch
from torch import Tensor, nn

from ...kernels.attention import lightning_attention
from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.lightning.step import attention_step
from ...kernels.short_conv.silu_conv import silu_conv
from ..architecture import Architecture
from ..layout import Layout
from ..parts.gated_state import GatedState, Heads, Outputs, Tokens

EXPANSION = 2  # by default, the values are this much wider than the model


class Mamba2(GatedState):
    """`o = attention(q, k, step v) + skip v`, and then `norm(o * gate)` over all heads, which share one q and one k.

    In the paper q, k, v, the step and `skip` are C, B, x, Delta and D. Each head's one control sets its step.
    """

    CONTROLS = 1
    GATE_FIRST = True
    card_title = "A Mamba-2 language model"
    card_tag = "mamba2"

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture, layer)
        self.norm = nn.RMSNorm(self.out.in_features, architecture.norm_eps)
        self.conv_bias = nn.Parameter(torch.zeros(self.qkv.out_features))
        self.skip = nn.Parameter(torch.ones(self.heads.value_heads))

    @classmethod
    def heads_of(cls, architecture: Architecture) -> Heads:
        return Heads(
            value_heads=architecture.state_heads or EXPANSION * architecture.num_attention_heads,
            key_heads=1,
            key_size=architecture.state_key_size or architecture.head_size,
            value_size=architecture.state_value_size or architecture.head_size,
        )

    def initial_values(self) -> dict[str, Tensor]:
        own = {"conv_bias": torch.zeros(self.qkv.out_features), "skip": torch.ones(self.heads.value_heads)}
        return super().initial_values() | own

    def recur(self, tokens: Tokens, layout: Layout, S: Tensor | None, want_state: bool) -> Outputs:
        *qkv, shortcut = self._convolve(tokens)
        q, k, v, log_decay = (x[None] for x in (*qkv, tokens.log_decay))
        o, S = lightning_attention(
            q,
            k,
            v,
            log_decay,
            initial_state=S,
            output_final_state=want_state,
            cu_seqlens=layout.cu_seqlens,
            backend=self.backend,
            split=layout.split,
        )
        return Outputs(o, S, shortcut)

    def recur_once(self, tokens: Tokens, S: Tensor, overwrite: bool) -> Outputs:
        *qkv, shortcut = self._convolve(tokens)
        q, k, v, log_decay = (x[:, None] for x in (*qkv, tokens.log_decay))
        o, S = attention_step(q, k, v, log_decay, S, backend=self.backend, overwrite=overwrite)
        return Outputs(o, S, shortcut)

    def _convolve(self, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns q and k `[N, H, K]`, `step v` `[N, H, V]` and `skip v` `[N, H V]`."""
        H, _, _, V = self.heads
        qkv, conv, _, step = tokens
        if qkv.dtype == torch.float16:  # The outputs outgrow its range.
            qkv = qkv.float()
        factors = torch.stack([step, self.skip.to(step.dtype).expand_as(step)], 1)
        q, k, v, shortcut = silu_conv(qkv, conv, self.conv_bias, self.heads.widths, self.backend, factors=factors)
        return q[:, None].expand(-1, H, -1), k[:, None].expand(-1, H, -1), v.view(-1, H, V), shortcut

    def flops_per_token(self, context: float) -> float:
        H, _, K, V = self.heads
        return 4 * H * K * V

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        backend = BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]
        return f"Lightning Attention-2 with a decay per token ({backend})"
