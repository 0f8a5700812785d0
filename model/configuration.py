"""The transformers config of our models."""

from dataclasses import asdict, fields
from typing import Any

from transformers import PreTrainedConfig

from .architecture import Architecture
from .registry import find_feed_forward, find_mixer
from .stack import check_architecture, with_all_options

FORMAT_VERSION = 4  # of a saved model: the meaning of these options, and the names and shapes of the weights
OPTIONS = [option.name for option in fields(Architecture)]
# The version that added each option. A model is saved in the earliest one that describes it, which more releases read.
ADDED_OPTIONS = {
    **dict.fromkeys(("short_conv", "window", "queries_per_key", "qk_norm", "softmax_gate", "rotary_fraction"), 2),
    **dict.fromkeys(("embedding_std", "output_std"), 2),
    **dict.fromkeys(("softmax_head_size", "state_heads", "state_key_heads", "state_key_size", "state_value_size"), 3),
    **dict.fromkeys(("qkv_bias", "value_embeddings", "rope_stretch", "base_width", "base_layers"), 4),
    **dict.fromkeys(("feed_forward", "options"), 4),
    **dict.fromkeys(("experts", "active_experts", "shared_experts", "expert_size", "dense_layers", "shared_gate"), 4),
    **dict.fromkeys(("router", "normalize_routing", "routed_scale", "balance_rate", "balance_loss"), 4),
    **dict.fromkeys(("rope_factor", "rope_original_length", "sparse_window", "sparse_picks", "sparse_block"), 4),
    **dict.fromkeys(("kda_floor", "kda_rank", "mla_rank", "mla_query_rank", "mla_shared_size", "mla_value_size"), 4),
}


def stated_options(architecture: Architecture) -> dict[str, Any]:
    """Returns the options that a reader must know: those of version 1, and the added ones that are in use."""
    defaults = Architecture()
    unused = {name for name in ADDED_OPTIONS if getattr(architecture, name) == getattr(defaults, name)}
    return {name: value for name, value in asdict(architecture).items() if name not in unused}


def least_version(architecture: Architecture) -> int:
    """Returns the earliest version of the format that describes this model."""
    of_options = [ADDED_OPTIONS.get(name, 1) for name in stated_options(architecture)]
    of_options.append(4 if architecture.rotary_fraction == 0 else 1)
    classes = [*map(find_mixer, architecture.mixers), find_feed_forward(architecture.feed_forward)]
    return max(of_options + [component.format_version for component in classes])


class TnlConfig(PreTrainedConfig):
    """Takes the options of `Architecture`, and those of any transformers config, as keywords."""

    model_type = "tnl"
    has_no_defaults_at_init = True  # or transformers 5.17 builds a default config, whose mixer an export may lack
    keys_to_ignore_at_inference = ["past_key_values", "cache"]
    attribute_map = {"router_aux_loss_coef": "balance_loss"}  # TRL asks for no router logits if this is 0.

    def __init__(self, format_version: int = 1, use_cache: bool = True, **options: Any) -> None:
        if format_version > FORMAT_VERSION:
            raise ValueError(
                f"The model has format version {format_version}, and this tnl reads up to {FORMAT_VERSION}. Upgrade tnl"
            )
        architecture = Architecture(**{name: options[name] for name in OPTIONS if name in options})
        check_architecture(architecture)
        architecture = with_all_options(architecture)
        super().__init__(format_version=least_version(architecture), **options | asdict(architecture))
        self.use_cache = use_cache  # the base class would drop it
        if architecture.experts:
            # TRL recognises a mixture of experts by this attribute, and then asks for router logits, which
            # `refuse_impossible` refuses. Without it, TRL would silently train with no balancing loss.
            self.output_router_logits = options.get("output_router_logits", False)

    def to_dict(self) -> dict[str, Any]:
        """Computes the format version again, because `from_pretrained` may have changed options."""
        return super().to_dict() | {"format_version": least_version(self.architecture)}

    @property
    def architecture(self) -> Architecture:
        return Architecture(**{name: getattr(self, name) for name in OPTIONS})
