"""Defines what tnl must know about a transformers class, to export a model as that class and to load one from it."""

from collections.abc import Collection
from typing import Any, ClassVar

from torch import Tensor
from transformers import PreTrainedConfig

from ..architecture import Architecture
from .links import Link, model_links, renamed

# These options have the same name in our config and in those of transformers.
SHARED_OPTIONS = ("vocab_size", "hidden_size", "num_attention_heads", "tie_word_embeddings", "initializer_range")
LINEAR, SOFTMAX = "linear_attention", "full_attention"  # These are the values of a config's `layer_types`.
SOFTMAX_MIXERS = ("softmax", "mla")
IDLE_LAYERS = "tnl_idle_layers"  # tnl adds this key to the config, to count the layers of `idle_layers`.


class ForeignModel:
    """Describes a transformers class. Every method but `obstacles` takes only a result of `native_architecture`."""

    title: ClassVar[str]
    class_name: ClassVar[str]  # transformers exports the class under this name.
    model_types: ClassVar[tuple[str, ...]]  # The class reads configs with these values of `model_type`.
    mixers: ClassVar[
        tuple[str, ...]
    ]  # The class has these mixers of ours. A model must use the first to be saved as it.

    has_experts: ClassVar[bool] = False  # If so, `obstacles` must judge their options.
    has_balancing_bias: ClassVar[bool] = True  # Otherwise it takes only experts whose bias is zeros.
    is_in_transformers: ClassVar[bool] = True  # Otherwise only serving engines have the class.
    is_saved_by_tnl: ClassVar[bool] = False  # tnl writes its files, although transformers has the class.
    can_tie: ClassVar[bool] = True  # whether its head can share the embedding's weights

    def is_for(self, architecture: Architecture) -> bool:
        """Returns whether this is the class to save a model as, if no obstacle prevents that."""
        return self.mixers[0] in architecture.layer_mixers

    def reads(self, config: dict[str, Any]) -> bool:
        """Returns whether a folder's config describes this class."""
        return config.get("model_type") in self.model_types

    def as_stored(self, names: Collection[str]) -> "ForeignModel":
        """Returns the description whose links fit a folder with these tensors, if files come in several layouts."""
        return self

    def obstacles(self, architecture: Architecture) -> list[str]:
        """Returns a clause of an error message for each mixer option that the class cannot express."""
        raise NotImplementedError

    def config(self, architecture: Architecture) -> PreTrainedConfig:
        raise NotImplementedError

    def stored_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """Returns entries for a saved `config.json` that engines need, and that the config's class would not write."""
        return {}

    def vllm_options(self, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments that vLLM's `LLM` needs for a folder with this config, beyond its defaults."""
        return {}

    def add_unused_parts(self, model: Any) -> None:
        """Gives a model of the class, before it is saved, what engines expect in its files and it does not compute."""

    def architecture(self, config: dict[str, Any]) -> Architecture:
        """Returns our architecture for a config of the class, or raises a `ValueError` if we cannot compute it."""
        raise NotImplementedError

    def block_links(self, architecture: Architecture, mixer: str) -> list[Link]:
        """Returns the links of a block's mixer and feed-forward layer, with names relative to the block."""
        raise NotImplementedError

    def norm_link(self, ours: str, theirs: str) -> Link:
        return renamed(ours, theirs)

    def text_name(self, stored: str) -> str | None:
        """Returns a stored tensor's name in the text-only model, or None if it belongs to another part."""
        return stored

    def stored_name(self, name: str) -> str:
        """Inverts `text_name`, for a class that is not in transformers."""
        return name

    def stored_weights(self, architecture: Architecture, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns what the files hold, from the results of `links`, for a class whose files tnl writes."""
        return {self.stored_name(name): x for name, x in weights.items()}

    def links(self, architecture: Architecture) -> list[Link]:
        """Returns the links of all tensors."""
        return model_links([self.block_links(architecture, name) for name in architecture.layer_mixers], self.norm_link)


def idle_layers(architecture: Architecture) -> int:
    """Returns how many idle layers to append. These softmax layers of zeros change nothing, and get no gradient.

    Both transformers' cache and llama.cpp fail on these classes if no layer is softmax.
    """
    return 0 if set(SOFTMAX_MIXERS) & set(architecture.layer_mixers) else 1


def idle_prefix(architecture: Architecture) -> str:
    """Returns the prefix of the names of an idle layer's tensors."""
    return f"model.layers.{architecture.num_hidden_layers}."


def shared_options(architecture: Architecture) -> dict[str, Any]:
    """Returns the settings that the configs of all these classes have in common."""
    idle = idle_layers(architecture)
    return {name: getattr(architecture, name) for name in SHARED_OPTIONS} | {
        "num_hidden_layers": architecture.num_hidden_layers + idle,
        "num_key_value_heads": 1 if idle else architecture.num_attention_heads // architecture.queries_per_key,
        "intermediate_size": architecture.intermediate_size,
        "rms_norm_eps": architecture.norm_eps,
        "layer_types": [SOFTMAX if name in SOFTMAX_MIXERS else LINEAR for name in architecture.layer_mixers]
        + [SOFTMAX] * idle,
        IDLE_LAYERS: idle,
    }


def own_layer_types(theirs: PreTrainedConfig) -> list[str]:
    """Returns the types of the layers that are not idle."""
    return theirs.layer_types[: theirs.num_hidden_layers - getattr(theirs, IDLE_LAYERS, 0)]


def softmax_interval(layer_types: list[str]) -> int | None:
    """Returns n if exactly every n-th layer is softmax, and otherwise None."""
    n = [*layer_types, SOFTMAX].index(SOFTMAX) + 1
    is_regular = all((kind == SOFTMAX) == (layer % n == 0) for layer, kind in enumerate(layer_types, start=1))
    return n if is_regular else None


def block_options(theirs: PreTrainedConfig) -> dict[str, Any]:
    """Returns our options for a transformers config, except those of the mixers and the feed-forward width."""
    return {name: getattr(theirs, name) for name in SHARED_OPTIONS} | {
        "num_hidden_layers": len(own_layer_types(theirs)),
        "norm": "rms",
        "norm_eps": theirs.rms_norm_eps,
        "glu_activation": "silu",
        "scale_embedding": False,
        "lrpe_layers": [],
    }


def require(title: str, found: dict[str, Any], needed: dict[str, Any]) -> None:
    """Raises a `ValueError` unless the settings `found` in a config have the values that our classes need."""
    for name, value in needed.items():
        if found[name] != value:
            raise ValueError(f"our {title} has {name}={value}, and this one has {found[name]}")


def stated_size(size: int, width: int, heads: int) -> int | None:
    """Returns a head's size as our config states it, which is None for the default."""
    return None if size * heads == width else size
