"""Maps the LLaMA presets to transformers' `LlamaForCausalLM`."""

import torch
from torch import Tensor
from transformers import LlamaConfig

from ..architecture import Architecture
from ..mixers.softmax import SoftmaxAttention
from ..stack import mixers_of
from .foreign import SHARED_OPTIONS, require
from .links import HEAD, SWIGLU_LINKS, Link, model_links, our_weights, renamed, their_weights
from .rope import rope_options, rope_settings

SAME_NAMES = (*SHARED_OPTIONS, "num_hidden_layers", "intermediate_size")
# LLaMA can express these options of ours only at their defaults.
LACKING_OPTIONS = (
    "feed_forward", "experts", "short_conv", "window", "qk_norm", "softmax_gate", "rotary_fraction",
    "softmax_head_size",
)  # fmt: skip


def is_llama(architecture: Architecture) -> bool:
    return (
        set(mixers_of(architecture).values()) == {SoftmaxAttention}
        and architecture.norm == "rms"
        and architecture.glu_activation == "silu"
        and not architecture.scale_embedding
        and all(getattr(architecture, name) == getattr(Architecture, name) for name in LACKING_OPTIONS)
    )


def llama_config(architecture: Architecture) -> LlamaConfig:
    return LlamaConfig(
        **{name: getattr(architecture, name) for name in SAME_NAMES},
        num_key_value_heads=architecture.num_attention_heads // architecture.queries_per_key,
        rms_norm_eps=architecture.norm_eps,
        **rope_settings(architecture),
    )


def llama_architecture(config: LlamaConfig) -> Architecture:
    """Returns our architecture for a LLaMA's config, or raises a `ValueError` if our classes cannot compute it."""
    fixed = {
        "head_dim": config.hidden_size // config.num_attention_heads,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
    }
    require("LLaMA", found={name: getattr(config, name) for name in fixed}, needed=fixed)
    whole_head = {"partial_rotary_factor": 1}
    require("LLaMA", found=whole_head | config.rope_parameters, needed=whole_head)
    if config.num_key_value_heads < 1 or config.num_attention_heads % config.num_key_value_heads:
        raise ValueError(f"its num_key_value_heads={config.num_key_value_heads} must divide its num_attention_heads")
    return Architecture(
        **{name: getattr(config, name) for name in SAME_NAMES},
        mixers=["softmax"],
        lrpe_layers=[],
        norm="rms",
        glu_activation="silu",
        scale_embedding=False,
        queries_per_key=config.num_attention_heads // config.num_key_value_heads,
        norm_eps=config.rms_norm_eps,
        **rope_options("LLaMA", config),
    )


def to_llama_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    layers = sum(name.endswith("mixer.qkv.weight") for name in weights)
    return their_weights(llama_links(layers), weights)


def from_llama_weights(weights: dict[str, Tensor], layers: int) -> dict[str, Tensor]:
    """Converts a LLaMA's tensors into ours. A head that is tied to the embedding may be absent, and then stays so."""
    return our_weights([link for link in llama_links(layers) if link.theirs != [HEAD] or HEAD in weights], weights)


def llama_links(layers: int) -> list[Link]:
    projections = [f"self_attn.{part}_proj.weight" for part in "qkv"]
    qkv = Link(["mixer.qkv.weight"], projections, to_theirs=_split_qkv, to_ours=lambda *parts: [torch.cat(parts)])
    return model_links([[qkv, renamed("mixer.out.weight", "self_attn.o_proj.weight"), *SWIGLU_LINKS]] * layers)


def _split_qkv(qkv: Tensor) -> list[Tensor]:
    """Splits our fused projection into q, k and v. The q part is square, and k and v have equal sizes."""
    q, kv = qkv.tensor_split([qkv.shape[1]])
    return [q, *kv.chunk(2)]
