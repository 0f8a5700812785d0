"""Mamba-2's token mixer (arXiv 2405.21060), as Lightning Attention with a decay per token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.attention import lightning_attention
from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.lightning.step import attention_step
from ..architecture import Architecture
from ..layout import Layout
from ..parts.gated_state import GatedState, Heads, Tokens

EXPANSION = 2  # by default, the values are this much wider than the model


class Mamba2(GatedState):
    """`o = attention(q, k, step v) + skip v`, and then `norm(o * gate)` over all heads, which share one q and one k.

    In the paper q, k, v, the step and `skip` are C, B, x, Delta and D. Each head's one control sets its step.
    """

    CONTROLS = 1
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

    def recur(self, tokens: Tokens, layout: Layout, S: Tensor | None, want_state: bool) -> tuple[Tensor, Tensor | None]:
        o, S = lightning_attention(
            *self._inputs(tokens),
            initial_state=S,
            output_final_state=want_state,
            cu_seqlens=layout.cu_seqlens,
            backend=self.backend,
            split=layout.split,
        )
        return self._with_skip(o, tokens), S

    def recur_once(self, tokens: Tokens, S: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
        o, S = attention_step(*self._inputs(tokens), S, backend=self.backend, overwrite=overwrite)
        return self._with_skip(o, tokens), S

    def _inputs(self, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the attention's q, k, v and log decay. fp16 is widened, since the outputs outgrow it."""
        dtype = torch.float32 if tokens.v.dtype == torch.float16 else tokens.v.dtype
        step, log_decay = self.steps(tokens.controls)
        q, k = (x.to(dtype).expand(-1, -1, self.heads.value_heads, -1) for x in (tokens.q, tokens.k))
        return q, k, (tokens.v * step[..., None]).to(dtype), log_decay

    def _with_skip(self, o: Tensor, tokens: Tokens) -> Tensor:
        return o + self.skip.to(tokens.controls.dtype)[:, None] * tokens.v

    def gated_norm(self, o: Tensor, gate: Tensor) -> Tensor:
        return F.rms_norm(o * gate, o.shape[1:], eps=self.norm.eps) * self.norm.weight.view(o.shape[1:])

    def flops_per_token(self, context: float) -> float:
        H, _, K, V = self.heads
        return 4 * H * K * V

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        backend = BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]
        return f"Lightning Attention-2 with a decay per token ({backend})"
