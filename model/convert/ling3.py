"""Maps models whose KDA layers have gates of full rank to Ling 3.0, which transformers calls BailingHybrid."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from ..architecture import Architecture
from ..mixers.kda import KimiDeltaAttention
from ..parts.gated_state import TAPS
from .experts import router_links, separate_expert_links, shared_expert_links
from .foreign import softmax_interval
from .kda import KdaLayout
from .lightning import THEIR_EMBEDDING, restored_head_size
from .links import EMBEDDING, Link, renamed
from .rope import rope_options, rope_settings

ENGINES_CLASS = "BailingMoeV3ForCausalLM"  # transformers goes by the `model_type`, and serving engines by this name.
OUTPUT, LATENT_OUTPUT = "attention.o_proj.weight", "attention.dense.weight"


class StoredLingConfig(PreTrainedConfig):
    model_type = "bailing_hybrid"


class Ling3(KdaLayout):
    title = "Ling 3.0"
    class_name = "BailingHybridForCausalLM"
    model_types = (StoredLingConfig.model_type,)
    attention = "attention"
    of_mla = {"softmax_gate": True, "rotary_fraction": 1}

    def obstacles(self, architecture: Architecture) -> list[str]:
        heads = architecture.num_attention_heads
        has_those = KimiDeltaAttention.heads_of(architecture).value_heads == heads
        return ([] if has_those else [f"model.state_heads must be {heads}"]) + super().obstacles(architecture)

    def config(self, architecture: Architecture) -> StoredLingConfig:
        settings = self.settings(architecture)
        settings |= {
            "short_conv_kernel_size": TAPS,
            "kda_safe_gate": architecture.kda_floor is not None,
            "kda_lower_bound": float(architecture.kda_floor or -5),
            "rope_theta": architecture.rope_base,
            "no_kda_lora": True,  # Only the engines read this and the next two.
            "gated_attention_proj_granularity_type": "head_wise",
            "use_bias": False,
        }
        if architecture.experts:
            settings["moe_shared_expert_intermediate_size"] = settings["moe_intermediate_size"]
        # The engines take whole groups of layers and normalised routing, whatever else the config says.
        group = softmax_interval(settings["layer_types"])
        if group and settings["num_hidden_layers"] % group == 0 and settings.get("moe_renormalize", True):
            settings |= {"architectures": [ENGINES_CLASS], "layer_group_size": group}
        return StoredLingConfig(**{"architectures": [self.class_name]} | settings | rope_settings(architecture))

    def stored_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """Gives llama.cpp's converter the settings that it needs, also without experts.

        It reads the config through transformers' class, which overwrites `head_dim` and renames `norm_topk_prob`. What
        stands under `language_config` reaches it unchanged.
        """
        size = config.get("moe_intermediate_size", config["intermediate_size"])
        settings = {
            "head_dim": config["head_dim"],
            "score_function": "sigmoid",
            "norm_topk_prob": config.get("moe_renormalize", True),
            "routed_scaling_factor": config.get("routed_scaling_factor", 1.0),
            **dict.fromkeys(("moe_intermediate_size", "moe_shared_expert_intermediate_size"), size),
        }
        return {"language_config": settings}

    def vllm_options(self, config: dict[str, Any]) -> dict[str, Any]:
        return restored_head_size(config)

    def architecture(self, config: dict[str, Any]) -> Architecture:
        theirs = self.their_config(config)
        architecture = self.common_architecture(theirs)
        if architecture.experts and any([*theirs.swiglu_limits, *theirs.swiglu_limits_shared]):
            raise ValueError(f"our {self.title} does not clip SwiGLU, and this one has an expert_swiglu_limit_list")
        rope = rope_options(self.title, theirs) if "mla" in architecture.mixers else {}
        return replace(architecture, **rope, kda_floor=theirs.kda_lower_bound if theirs.kda_safe_gate else None)

    def text_name(self, stored: str) -> str:
        return EMBEDDING if stored == THEIR_EMBEDDING else stored.replace(LATENT_OUTPUT, OUTPUT)

    def stored_weights(self, architecture: Architecture, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = dict(super().stored_weights(architecture, weights))
        weights[THEIR_EMBEDDING] = weights.pop(EMBEDDING)
        for layer in [name.partition("attention.")[0] for name in weights if name.endswith("kv_b_proj.weight")]:
            weights[layer + LATENT_OUTPUT] = weights.pop(layer + OUTPUT)
        return weights

    def kda_links(self) -> list[Link]:
        return [
            renamed("log_rate", "A_log"),
            renamed("decay.weight", "f_proj.weight"),
            renamed("gate.weight", "g_proj.weight"),
        ]

    def expert_links(self, architecture: Architecture) -> list[Link]:
        return [
            *separate_expert_links(architecture),
            *shared_expert_links("mlp.shared_experts"),
            *router_links(architecture, "mlp.gate.weight", bias="mlp.gate.expert_bias"),
        ]
