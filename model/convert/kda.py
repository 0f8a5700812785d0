"""Maps models of KDA and latent attention to what the layouts of Kimi Linear and Ling 3.0 have in common.

transformers' `save_pretrained` gives some of their tensors other names than the released models have, and serving
engines know only the released ones. So we write these classes' files ourselves, and read both kinds of name.
"""

from dataclasses import replace
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig

from ..architecture import Architecture
from ..block import Block
from ..mixers.kda import KimiDeltaAttention
from ..parts.gated_state import TAPS
from .foreign import LINEAR, SOFTMAX, ForeignModel, block_options, idle_layers, own_layer_types, require, shared_options
from .latent import latent_links, latent_options, latent_settings, unless
from .links import SWIGLU_LINKS, Link, conv1d_taps, conv1d_weight, model_links, renamed, their_weights

MIXERS = {LINEAR: "kda", SOFTMAX: "mla"}


class KdaLayout(ForeignModel):
    """The base of both layouts. Link names are those of the released files."""

    mixers = ("kda", "mla")
    has_experts = True
    can_tie = False
    is_saved_by_tnl = True
    attention: ClassVar[str]  # the name of a block's mixer
    of_mla: ClassVar[dict[str, Any]]  # The class's latent attention always has these values of our keys.

    def kda_links(self) -> list[Link]:
        """Returns the links of a KDA layer's two gates, with their names relative to the mixer."""
        raise NotImplementedError

    def expert_links(self, architecture: Architecture) -> list[Link]:
        raise NotImplementedError

    def obstacles(self, architecture: Architecture) -> list[str]:
        H, G, K, V = KimiDeltaAttention.heads_of(architecture)
        needs = {
            f"transformers {transformers.__version__} lacks the class, so upgrade it": self._is_installed(),
            f"model.state_key_heads must be {H}": G == H,
            f"model.state_value_size must be {K}": V == K,
        }
        if "mla" in architecture.layer_mixers:
            for key, value in self.of_mla.items():
                needs[f"model.{key} must be {str(value).lower()}"] = getattr(architecture, key) == value
        if architecture.experts:
            needs |= {
                "model.experts must be at least 2": architecture.experts > 1,
                "model.router must be sigmoid": architecture.expert_settings.router == "sigmoid",
                "model.shared_experts must be at least 1": architecture.shared_experts > 0,
                "model.shared_gate must be false": not architecture.expert_settings.shared_gate,
            }
        return [obstacle for obstacle, is_met in needs.items() if not is_met]

    def settings(self, architecture: Architecture) -> dict[str, Any]:
        """Returns the entries that the configs of both classes have."""
        experts = architecture.expert_settings
        common = shared_options(architecture)
        common |= {
            "num_key_value_heads": architecture.num_attention_heads,
            "hidden_act": "silu",
            "head_dim": KimiDeltaAttention.heads_of(architecture).key_size,
            **latent_settings(architecture),
            "first_k_dense_replace": experts.dense_layers if architecture.experts else common["num_hidden_layers"],
            "num_nextn_predict_layers": 0,
        }
        if not architecture.experts:
            return common
        return common | {
            "num_experts": architecture.experts,
            "num_experts_per_token": architecture.active_experts,
            "num_shared_experts": architecture.shared_experts,
            "moe_intermediate_size": experts.size,
            "moe_renormalize": experts.normalize,
            "routed_scaling_factor": architecture.routed_scale,
            "num_expert_group": 1,
            "topk_group": 1,
        }

    def their_config(self, config: dict[str, Any]) -> PreTrainedConfig:
        """Reads a config with transformers' class, which knows its defaults and its other names for a setting."""
        if not self._is_installed():
            raise ValueError(f"transformers {transformers.__version__} lacks {self.title}, so upgrade it")
        return transformers.CONFIG_MAPPING[self.model_types[0]].from_dict(dict(config))

    def common_architecture(self, theirs: PreTrainedConfig) -> Architecture:
        """Returns our architecture for a config, but for the keys of KDA's gates and the rotary embeddings."""
        heads, layers = theirs.num_attention_heads, own_layer_types(theirs)
        fixed = {"hidden_act": "silu", "attention_bias": False, "linear_conv_kernel_dim": TAPS}
        require(self.title, found=theirs.to_dict(), needed=fixed | {"num_key_value_heads": heads})
        if unknown := set(layers) - MIXERS.keys():
            raise ValueError(f"our {self.title} has no layers of the type {unknown.pop()}")
        period = next(n for n in range(1, len(layers) + 1) if layers[n:] == layers[: len(layers) - n])
        head_size = theirs.hidden_size / heads
        block: dict[str, Any] = block_options(theirs) | {"tie_word_embeddings": False}  # Their classes never tie.
        return Architecture(
            **block,
            **(self.of_mla | latent_options(theirs) if SOFTMAX in layers else {}),
            **self._expert_options(theirs, theirs.mlp_layer_types[: len(layers)]),
            intermediate_size=theirs.intermediate_size,
            mixers=[MIXERS[kind] for kind in layers[:period]],
            state_heads=unless(theirs.linear_num_heads, heads),
            state_key_size=unless(theirs.linear_head_dim, head_size),
            state_value_size=unless(theirs.linear_head_dim, head_size),
        )

    def links(self, architecture: Architecture) -> list[Link]:
        return model_links([self._layer_links(architecture, n) for n in range(architecture.num_hidden_layers)])

    def stored_weights(self, architecture: Architecture, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if not idle_layers(architecture):
            return weights
        layer, mixers = architecture.num_hidden_layers, [*architecture.layer_mixers, "mla"]
        longer = replace(architecture, num_hidden_layers=layer + 1, mixers=mixers, **self.of_mla)
        with torch.device("meta"):
            idle = Block(longer, layer).to(next(iter(weights.values())).dtype).state_dict()
        zeros = {f"model.layers.{layer}.{name}": torch.zeros_like(x, device="cpu") for name, x in idle.items()}
        return weights | their_weights([link for link in self.links(longer) if link.ours[0] in zeros], zeros)

    def _layer_links(self, architecture: Architecture, layer: int) -> list[Link]:
        is_kda = architecture.layer_mixers[layer] == "kda"
        of_mixer = [*_recurrence_links(), *self.kda_links()] if is_kda else latent_links(architecture)
        of_mixer = [
            link._replace(ours=link.within("mixer.").ours, theirs=link.within(f"{self.attention}.").theirs)
            for link in (*of_mixer, renamed("out.weight", "o_proj.weight"))
        ]
        has_experts = architecture.layer_feed_forwards[layer] == "experts"
        return [*of_mixer, *(self.expert_links(architecture) if has_experts else SWIGLU_LINKS)]

    def _expert_options(self, theirs: PreTrainedConfig, kinds: list[str]) -> dict[str, Any]:
        if "sparse" not in kinds:
            return {}
        dense = kinds.index("sparse")
        if "dense" in kinds[dense:]:
            raise ValueError(f"our {self.title} has its dense layers first, and this one has one after its experts")
        if theirs.topk_group < theirs.n_group:
            raise ValueError(
                f"our {self.title} chooses among all experts, and this one among {theirs.topk_group} of "
                f"{theirs.n_group} groups"
            )
        if not theirs.n_shared_experts:
            raise ValueError(f"our {self.title} has a shared expert, and this one has n_shared_experts=0")
        return {
            "experts": theirs.num_local_experts,
            "active_experts": theirs.num_experts_per_tok,
            "shared_experts": theirs.n_shared_experts,
            "expert_size": theirs.moe_intermediate_size,
            "normalize_routing": theirs.norm_topk_prob,
            "routed_scale": float(theirs.routed_scaling_factor),
            "dense_layers": dense,
        }

    def _is_installed(self) -> bool:
        return self.model_types[0] in transformers.CONFIG_MAPPING


def _recurrence_links() -> list[Link]:
    return [
        Link(["qkv.weight"], [f"{x}_proj.weight" for x in "qkv"], lambda x: x.chunk(3), lambda *x: [torch.cat(x)]),
        Link(
            ["taps"],
            [f"{x}_conv1d.weight" for x in "qkv"],
            to_theirs=lambda x: conv1d_weight(x).chunk(3),
            to_ours=lambda *x: [conv1d_taps(torch.cat(x))],
        ),
        renamed("controls.weight", "b_proj.weight"),
        renamed("step_bias", "dt_bias"),
        renamed("norm.weight", "o_norm.weight"),
    ]
