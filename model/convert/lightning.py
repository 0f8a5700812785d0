"""Maps models of Lightning Attention to Ling 2.6's class, which vLLM and SGLang have and transformers does not."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..architecture import Architecture
from .foreign import SHARED_OPTIONS, ForeignModel, require
from .links import EMBEDDING, SWIGLU_LINKS, Link, renamed

THEIR_EMBEDDING = "model.word_embeddings.weight"
# Our mixer has these settings of Ling's. Each maps to our value, and to the one that holds where a config has none.
FIXED = {
    "hidden_act": ("silu", "silu"),
    "linear_silu": (True, False),
    "linear_rope": (False, True),
    "use_qk_norm": (False, True),
    "group_norm_size": (1, 1),
    "use_bias": (False, False),
    "use_qkv_bias": (False, False),
    "num_nextn_predict_layers": (0, 0),
}
NEEDED = {"lrpe_layers": [], "decay": "fixed", "decay_schedule": "alibi"}  # The engines compute the slopes themselves.


class Ling26Config(PreTrainedConfig):
    model_type = "bailing_hybrid"


class Ling26(ForeignModel):
    title = "Ling 2.6"
    class_name = "BailingMoeV2_5ForCausalLM"
    is_in_transformers = False
    model_types = (Ling26Config.model_type,)
    mixers = ("ling",)

    def reads(self, config: dict[str, Any]) -> bool:
        return super().reads(config) and self.class_name in (config.get("architectures") or [])

    def obstacles(self, architecture: Architecture) -> list[str]:
        return [f"model.{key} must be {value}" for key, value in NEEDED.items() if getattr(architecture, key) != value]

    def config(self, architecture: Architecture) -> Ling26Config:
        layers, head_size = architecture.num_hidden_layers, architecture.head_size
        return Ling26Config(
            **{name: getattr(architecture, name) for name in SHARED_OPTIONS},
            **{name: ours for name, (ours, _) in FIXED.items()},
            architectures=[self.class_name],
            num_hidden_layers=layers,
            num_key_value_heads=architecture.num_attention_heads,
            intermediate_size=architecture.intermediate_size,
            rms_norm_eps=architecture.norm_eps,
            head_dim=head_size,
            qk_rope_head_dim=head_size,  # vLLM reads the config through Ling 3.0's class, which makes this `head_dim`.
            layer_group_size=layers + 1,  # The last layer of each whole group is latent attention.
            first_k_dense_replace=layers,
            num_experts=1,
        )

    def stored_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """Stops transformers, which knows this `model_type` as Ling 3.0 and would give the model random KDA layers.

        It refuses an attention that it does not know, and quotes the name. The engines do not read it.
        """
        return {"attn_implementation": "none: load this Ling 2.6 in vLLM, SGLang or tnl"}

    def architecture(self, config: dict[str, Any]) -> Architecture:
        found = {name: default for name, (_, default) in FIXED.items()} | config
        found["linear_silu"] = config.get("use_linear_silu", found["linear_silu"])
        require(self.title, found=found, needed={name: ours for name, (ours, _) in FIXED.items()})
        try:
            layers = config["num_hidden_layers"]
            architecture = Architecture(
                **{name: config[name] for name in (*SHARED_OPTIONS, "num_hidden_layers", "intermediate_size")},
                mixers=["ling"],
                lrpe_layers=[],
                norm="rms",
                norm_eps=config["rms_norm_eps"],
                glu_activation="silu",
                scale_embedding=False,
            )
            needed = {"head_dim": architecture.head_size, "layer_group_size": layers + 1, "num_experts": 1}
            require(self.title, found=config, needed=needed)
        except KeyError as error:
            raise ValueError(f"its config has no {error}") from None
        return architecture

    def text_name(self, stored: str) -> str:
        return EMBEDDING if stored == THEIR_EMBEDDING else stored

    def stored_name(self, name: str) -> str:
        return THEIR_EMBEDDING if name == EMBEDDING else name

    def block_links(self, architecture: Architecture, mixer: str) -> list[Link]:
        return [
            renamed("mixer.qkv.weight", "attention.query_key_value.weight"),
            renamed("mixer.gate.weight", "attention.g_proj.weight"),
            renamed("mixer.norm.weight", "attention.g_norm.weight"),
            renamed("mixer.out.weight", "attention.dense.weight"),
            *SWIGLU_LINKS,
        ]


def ling_architecture(architecture: Architecture) -> Architecture:
    """Returns an architecture that computes the same with Ling's mixer and SwiGLU, if this has Lightning Attention."""
    if _has_our_mixer(architecture):
        architecture = replace(
            architecture,
            mixers=["ling" if name == "linear" else name for name in architecture.mixers],
            gate_rank=None,
            norm_eps=architecture.norm_eps / architecture.head_size,
            tie_word_embeddings=False,
        )
    if _has_sglu(architecture):
        architecture = replace(
            architecture, glu_activation="silu", intermediate_size=2 * architecture.intermediate_size
        )
    return architecture


def ling_weights(architecture: Architecture, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adapts a model's weights to its `ling_architecture`.

    Ling's scale on q has the effect of an epsilon K times as large in the mixer's norm, and all its norms share one
    epsilon. We therefore divide that by K, and scale the inputs of the other norms by `K^-0.5` to match.
    """
    weights = dict(weights)
    if _has_our_mixer(architecture):
        for name in weights:
            if name == EMBEDDING or name.endswith(("mixer.out.weight", "mlp.down.weight")):
                weights[name] = weights[name] * architecture.head_size**-0.5
        for mixer in _owners(weights, "gate_up.weight"):
            up, down = (weights.pop(f"{mixer}gate_{part}.weight").double() for part in ("up", "down"))
            weights |= {f"{mixer}gate.weight": (up @ down).float(), f"{mixer}norm.weight": torch.ones(len(up))}
    if _has_sglu(architecture):
        for glu in _owners(weights, "down.weight"):  # a b = silu(a) b + silu(-a) (-b)
            a, b = weights[f"{glu}up.weight"].chunk(2)
            weights[f"{glu}up.weight"] = torch.cat([a, -a, b, -b])
            weights[f"{glu}down.weight"] = weights[f"{glu}down.weight"].repeat(1, 2)
    return weights


def _has_our_mixer(architecture: Architecture) -> bool:
    """Returns whether the model's Lightning layers are all `linear`. One epsilon cannot serve a mix of both kinds."""
    return {"linear", "ling"} & set(architecture.layer_mixers) == {"linear"}


def _has_sglu(architecture: Architecture) -> bool:
    return architecture.glu_activation == "none" and bool({"linear", "ling"} & set(architecture.layer_mixers))


def _owners(weights: dict[str, Tensor], name: str) -> list[str]:
    """Returns the prefix of each layer that has a tensor of this name."""
    return [full.removesuffix(name) for full in weights if full.endswith(f".{name}")]
