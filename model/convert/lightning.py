"""Maps models of Lightning Attention to Ling 2.6's class, which vLLM and SGLang have and transformers does not."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedConfig

from ..architecture import Architecture
from .experts import router_links, separate_expert_links, shared_expert_links
from .foreign import LINEAR, SHARED_OPTIONS, SOFTMAX, ForeignModel, require, softmax_interval
from .latent import latent_links, latent_options, latent_settings
from .links import EMBEDDING, SWIGLU_LINKS, Link, model_links, renamed

THEIR_EMBEDDING = "model.word_embeddings.weight"
SAME_NAMES = (*SHARED_OPTIONS, "num_hidden_layers", "intermediate_size")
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
    "rope_interleave": (True, True),
}
NEEDED = {"lrpe_layers": [], "decay": "fixed", "decay_schedule": "alibi"}  # The engines compute the slopes themselves.
HEAD_SIZES = (64, 128)  # vLLM's kernel stops on a smaller head.
NEEDED_OF_MLA = {"softmax_gate": False, "rotary_fraction": 1, "rope_factor": 1}
ROUTING = {"score_function": "sigmoid", "moe_router_enable_expert_bias": True, "n_group": 1, "topk_group": 1}
EXPERT_NAMES = {
    "experts": "num_experts",
    "active_experts": "num_experts_per_tok",
    "shared_experts": "num_shared_experts",
    "expert_size": "moe_intermediate_size",
    "normalize_routing": "norm_topk_prob",
    "routed_scale": "routed_scaling_factor",
    "dense_layers": "first_k_dense_replace",
}


class Ling26Config(PreTrainedConfig):
    model_type = "bailing_hybrid"


class Ling26(ForeignModel):
    title = "Ling 2.6"
    class_name = "BailingMoeV2_5ForCausalLM"
    is_in_transformers = False
    model_types = (Ling26Config.model_type,)
    mixers = ("ling", "mla")
    has_experts = True

    def reads(self, config: dict[str, Any]) -> bool:
        return super().reads(config) and self.class_name in (config.get("architectures") or [])

    def obstacles(self, architecture: Architecture) -> list[str]:
        needed = NEEDED | (NEEDED_OF_MLA if "mla" in architecture.layer_mixers else {})
        needs = {f"model.{key} must be {str(x).lower()}": getattr(architecture, key) == x for key, x in needed.items()}
        needs["model.hidden_size over model.num_attention_heads must be 64 or 128"] = (
            architecture.head_size in HEAD_SIZES
        )
        needs["model.mixers must have mla in exactly every n-th layer"] = _group_size(architecture) is not None
        if architecture.experts:
            needs |= {
                "model.experts must be at least 2": architecture.experts > 1,
                "model.router must be sigmoid": architecture.expert_settings.router == "sigmoid",
                "model.shared_gate must be false": not architecture.expert_settings.shared_gate,
            }
        return [obstacle for obstacle, is_met in needs.items() if not is_met]

    def config(self, architecture: Architecture) -> Ling26Config:
        has_mla = "mla" in architecture.layer_mixers
        return Ling26Config(
            **{name: getattr(architecture, name) for name in SAME_NAMES},
            **{name: ours for name, (ours, _) in FIXED.items()},
            **(latent_settings(architecture) if has_mla else {"qk_rope_head_dim": architecture.head_size}),
            **_expert_settings(architecture),
            architectures=[self.class_name],
            num_key_value_heads=architecture.num_attention_heads,
            rms_norm_eps=architecture.norm_eps,
            head_dim=architecture.head_size,
            layer_group_size=_group_size(architecture),
            rope_theta=architecture.rope_base,
        )

    def vllm_options(self, config: dict[str, Any]) -> dict[str, Any]:
        return {"mamba_cache_dtype": "float32"} | restored_head_size(config)  # Its default would be the model's dtype.

    def stored_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """Stops transformers, which knows this `model_type` as Ling 3.0 and would give the model random KDA layers.

        It refuses an attention that it does not know, and quotes the name. The engines do not read it.
        """
        return {"attn_implementation": "none: load this Ling 2.6 in vLLM, SGLang or tnl"}

    def architecture(self, config: dict[str, Any]) -> Architecture:
        found = {name: default for name, (_, default) in FIXED.items()} | config
        found["linear_silu"] = config.get("use_linear_silu", found["linear_silu"])
        require(self.title, found=found, needed={name: ours for name, (ours, _) in FIXED.items()})
        if (rope := config.get("rope_scaling") or config.get("rope_parameters")) and rope.get("factor", 1) != 1:
            raise ValueError(f"our {self.title} does not stretch its rotary embeddings, and this one has {rope}")
        theirs = SimpleNamespace(**config)
        try:
            has_mla = theirs.layer_group_size <= theirs.num_hidden_layers
            architecture = Architecture(
                **{name: getattr(theirs, name) for name in SAME_NAMES},
                **(latent_options(theirs) if has_mla else {}),
                rope_base=float(theirs.rope_theta) if has_mla else Architecture.rope_base,
                **self._expert_options(theirs),
                mixers=["ling"] * (theirs.layer_group_size - 1) + ["mla"] if has_mla else ["ling"],
                lrpe_layers=[],
                norm="rms",
                norm_eps=theirs.rms_norm_eps,
                glu_activation="silu",
                scale_embedding=False,
            )
            require(self.title, found={"head_dim": theirs.head_dim}, needed={"head_dim": architecture.head_size})
        except AttributeError as error:
            raise ValueError(f"its config has no {error.name}") from None
        return architecture

    def _expert_options(self, theirs: SimpleNamespace) -> dict[str, Any]:
        if theirs.num_experts <= 1 or theirs.first_k_dense_replace >= theirs.num_hidden_layers:
            return {}
        require(self.title, found={name: getattr(theirs, name) for name in ROUTING}, needed=ROUTING)
        return {ours: getattr(theirs, name) for ours, name in EXPERT_NAMES.items()}

    def text_name(self, stored: str) -> str:
        return EMBEDDING if stored == THEIR_EMBEDDING else stored

    def stored_name(self, name: str) -> str:
        return THEIR_EMBEDDING if name == EMBEDDING else name

    def links(self, architecture: Architecture) -> list[Link]:
        layers = zip(architecture.layer_mixers, architecture.layer_feed_forwards)
        return model_links(
            [
                [
                    *_mixer_links(architecture, mixer),
                    *(_expert_links(architecture) if kind == "experts" else SWIGLU_LINKS),
                ]
                for mixer, kind in layers
            ]
        )


def restored_head_size(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that undo a change to a Ling's config.

    vLLM reads the config through transformers' class for Ling 3.0, which sets `head_dim` to `qk_rope_head_dim`.
    """
    size = config["head_dim"]
    return {} if size == config["qk_rope_head_dim"] else {"hf_overrides": {"head_dim": size}}


def _group_size(architecture: Architecture) -> int | None:
    """Returns n if exactly every n-th layer is latent attention. Without any, n exceeds the number of layers."""
    return softmax_interval([SOFTMAX if name == "mla" else LINEAR for name in architecture.layer_mixers])


def _expert_settings(architecture: Architecture) -> dict[str, Any]:
    if not architecture.experts:
        return {"num_experts": 1, "first_k_dense_replace": architecture.num_hidden_layers}
    settings = architecture.expert_settings
    ours = replace(
        architecture,
        expert_size=settings.size,
        normalize_routing=settings.normalize,
        dense_layers=settings.dense_layers,
    )
    return ROUTING | {name: getattr(ours, key) for key, name in EXPERT_NAMES.items()}


def _mixer_links(architecture: Architecture, mixer: str) -> list[Link]:
    names = {"qkv": "query_key_value", "gate": "g_proj", "norm": "g_norm"}
    own = [renamed(f"{ours}.weight", f"{theirs}.weight") for ours, theirs in names.items()]
    links = [*(own if mixer == "ling" else latent_links(architecture)), renamed("out.weight", "dense.weight")]
    return [link._replace(ours=link.within("mixer.").ours, theirs=link.within("attention.").theirs) for link in links]


def _expert_links(architecture: Architecture) -> list[Link]:
    return [
        *separate_expert_links(architecture),
        *(shared_expert_links("mlp.shared_experts") if architecture.shared_experts else []),
        *router_links(architecture, "mlp.gate.weight", bias="mlp.gate.expert_bias"),
    ]
