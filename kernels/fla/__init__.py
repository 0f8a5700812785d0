"""Our ops under the names and arguments of flash-linear-attention's `fla.ops`, as of fla-core 0.6.2.

Each function returns the outputs `[B, T, H, V]`, and the final states in fp32 or None. `scale` defaults to `K^-0.5`.
A `fused_recurrent_*` function runs our decoding step for one token without gradients, and otherwise the same kernels
as its `chunk_*` partner.

`cu_seqlens_cpu`, `chunk_indices`, `chunk_size`, `disable_recompute` and `safe_gate` only tune fla's kernels, so they
are accepted and change nothing. Any argument that asks for a result which our kernels lack is an error.
"""

from .delta import chunk_gated_delta_rule, chunk_kda, fused_recurrent_gated_delta_rule, fused_recurrent_kda
from .linear import (
    chunk_gla,
    chunk_lightning_attn,
    chunk_simple_gla,
    fused_recurrent_gla,
    fused_recurrent_lightning_attn,
    fused_recurrent_simple_gla,
)

chunk_gdn, fused_recurrent_gdn = chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gla",
    "chunk_kda",
    "chunk_lightning_attn",
    "chunk_simple_gla",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_lightning_attn",
    "fused_recurrent_simple_gla",
]
