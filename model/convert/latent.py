"""Maps latent attention to the settings and the tensors that it has in Kimi's and Ling's layouts."""

from typing import Any

from ..architecture import Architecture
from ..mixers.mla import LatentSizes
from .links import Link, renamed


def latent_settings(architecture: Architecture) -> dict[str, Any]:
    sizes = LatentSizes.of(architecture)
    return {
        "q_lora_rank": architecture.mla_query_rank,
        "kv_lora_rank": sizes.rank,
        "qk_nope_head_dim": sizes.own,
        "qk_rope_head_dim": sizes.shared,
        "v_head_dim": sizes.value,
    }


def latent_options(theirs: Any) -> dict[str, Any]:
    """Returns our keys for the sizes in a config."""
    own = theirs.qk_nope_head_dim
    return {
        "softmax_head_size": unless(own, theirs.hidden_size / theirs.num_attention_heads),
        "mla_rank": unless(theirs.kv_lora_rank, 4 * own),
        "mla_query_rank": theirs.q_lora_rank,
        "mla_shared_size": unless(theirs.qk_rope_head_dim, own // 2),
        "mla_value_size": unless(theirs.v_head_dim, own),
    }


def latent_links(architecture: Architecture) -> list[Link]:
    """Returns the links of all but the output matrix, with their names relative to the mixer."""
    low_rank = {"q": "q_a_proj", "q_norm": "q_a_layernorm", "q_up": "q_b_proj"}
    names = {"kv": "kv_a_proj_with_mqa", "kv_norm": "kv_a_layernorm", "kv_up": "kv_b_proj"}
    names |= {"q": "q_proj"} if architecture.mla_query_rank is None else low_rank
    names |= {"gate": "g_proj"} if architecture.softmax_gate else {}
    return [renamed(f"{ours}.weight", f"{theirs}.weight") for ours, theirs in names.items()]


def unless(size: int, default: float) -> int | None:
    """Returns a size as our config states it, which is None for the default."""
    return None if size == default else size
