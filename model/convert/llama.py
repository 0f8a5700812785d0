"""Maps tnl's softmax models to transformers' LLaMA, and to Mistral, Qwen2 and Qwen3, which each add one feature."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig

from ..architecture import Architecture
from ..mixers.softmax import SoftmaxAttention
from ..parts.rotary import head_size
from ..stack import mixers_of
from .foreign import SHARED_OPTIONS, require, stated_size
from .links import HEAD, SWIGLU_LINKS, Link, model_links, our_weights, renamed, their_weights
from .rope import rope_options, rope_settings

SAME_NAMES = (*SHARED_OPTIONS, "num_hidden_layers", "intermediate_size")
# A plain LLaMA has these options of ours only at their defaults.
LACKING_OPTIONS = (
    "feed_forward", "experts", "short_conv", "window", "qk_norm", "qkv_bias", "softmax_gate", "rotary_fraction",
    "softmax_head_size", "value_embeddings",
)  # fmt: skip
# tnl computes a model only if its config has these values, or leaves the keys out.
FIXED_SETTINGS = {
    "hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "is_causal": True, "quantization_config": None,
    "dual_chunk_attention_config": None,
}  # fmt: skip
GAINS = "gain_offset"  # Qwen3's norms of q and k are 1 plus this weight, which bf16 would round badly.


class LlamaKind(NamedTuple):
    """A class of transformers that has LLaMA's block and its names for the tensors."""

    title: str
    model_type: str
    added: str | None = None  # the option of ours that this class adds to LLaMA


LLAMA = LlamaKind("LLaMA", "llama")
MISTRAL = LlamaKind("Mistral", "mistral", "window")
QWEN2 = LlamaKind("Qwen2", "qwen2", "qkv_bias")  # Qwen2.5 has this class too.
QWEN3 = LlamaKind("Qwen3", "qwen3", "qk_norm")
LLAMA_KINDS = {kind.model_type: kind for kind in (LLAMA, MISTRAL, QWEN2, QWEN3)}


def is_llama(architecture: Architecture) -> bool:
    return (
        set(mixers_of(architecture).values()) == {SoftmaxAttention}
        and architecture.norm == "rms"
        and architecture.glu_activation == "silu"
        and not architecture.scale_embedding
        and all(getattr(architecture, name) == getattr(Architecture, name) for name in LACKING_OPTIONS)
    )


def nearest_kind(architecture: Architecture) -> LlamaKind:
    """Returns the class for a model of softmax layers. `lacking_options` says what even that one cannot express."""
    for kind in (QWEN3, QWEN2, MISTRAL):
        if kind.added and getattr(architecture, kind.added):
            return kind
    return MISTRAL if architecture.hidden_size % architecture.num_attention_heads else LLAMA


def lacking_options(kind: LlamaKind) -> list[str]:
    return [name for name in LACKING_OPTIONS if name not in (kind.added, "softmax_head_size")]


def llama_config(architecture: Architecture) -> Any:
    """Returns the config of the architecture's `nearest_kind`."""
    kind = nearest_kind(architecture)
    return AutoConfig.for_model(
        kind.model_type,
        **{name: getattr(architecture, name) for name in SAME_NAMES},
        num_key_value_heads=architecture.num_attention_heads // architecture.queries_per_key,
        head_dim=head_size(architecture),
        rms_norm_eps=architecture.norm_eps,
        **({"sliding_window": architecture.window} if kind is MISTRAL else {}),
        **rope_settings(architecture),
    )


def llama_architecture(config: Any) -> Architecture:
    """Returns our architecture for a config of `LLAMA_KINDS`, or raises a `ValueError` that names what we lack."""
    kind = LLAMA_KINDS[config.model_type]
    require(kind.title, found=FIXED_SETTINGS | vars(config), needed=FIXED_SETTINGS)
    whole_head = {"partial_rotary_factor": 1, "mrope_section": None}
    require(kind.title, found=whole_head | config.rope_parameters, needed=whole_head)
    width, heads = config.hidden_size, config.num_attention_heads
    if config.num_key_value_heads < 1 or heads % config.num_key_value_heads:
        raise ValueError(f"its num_key_value_heads={config.num_key_value_heads} must divide its num_attention_heads")
    return Architecture(
        **{name: getattr(config, name) for name in SAME_NAMES},
        mixers=["softmax"],
        lrpe_layers=[],
        norm="rms",
        glu_activation="silu",
        scale_embedding=False,
        softmax_head_size=stated_size(getattr(config, "head_dim", None) or width // heads, width, heads),
        queries_per_key=heads // config.num_key_value_heads,
        window=None if kind is LLAMA else _window(kind, config),
        qk_norm=kind is QWEN3,
        qkv_bias=kind is QWEN2,
        norm_eps=config.rms_norm_eps,
        **rope_options(kind.title, config),
    )


def _window(kind: LlamaKind, config: Any) -> int | None:
    layer_types = sorted(set(getattr(config, "layer_types", None) or ["sliding_attention"]))
    if layer_types not in (["full_attention"], ["sliding_attention"]):
        raise ValueError(
            f"our {kind.title} has a sliding_window in all layers or in none, and the layer_types of this one are "
            f"{' and '.join(layer_types)}"
        )
    return config.sliding_window if layer_types == ["sliding_attention"] else None


def to_llama_weights(weights: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    return their_weights(llama_links(architecture), weights)


def from_llama_weights(weights: Mapping[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """Converts a LLaMA's tensors into ours. A head that is tied to the embedding may be absent, and then stays so."""
    links = [link for link in llama_links(architecture) if link.theirs != [HEAD] or HEAD in weights]
    return our_weights(links, weights)


def llama_links(architecture: Architecture) -> list[Link]:
    width = architecture.num_attention_heads * head_size(architecture)
    widths = [width, *[width // architecture.queries_per_key] * 2]

    def stacked(ours: str, theirs: str) -> Link:
        names = [f"self_attn.{part}_proj.{theirs}" for part in "qkv"]
        return Link([ours], names, to_theirs=lambda x: x.split(widths), to_ours=lambda *parts: [torch.cat(parts)])

    block = [stacked("mixer.qkv.weight", "weight"), renamed("mixer.out.weight", "self_attn.o_proj.weight")]
    if architecture.qkv_bias:
        block.append(stacked("mixer.qkv_bias", "bias"))
    if architecture.qk_norm:
        norms = [f"self_attn.{part}_norm.weight" for part in "qk"]
        block.append(
            Link([f"mixer.{GAINS}"], norms, lambda x: (x + 1).unbind(), lambda *both: [torch.stack(both).float() - 1])
        )
    return model_links([[*block, *SWIGLU_LINKS]] * architecture.num_hidden_layers)
