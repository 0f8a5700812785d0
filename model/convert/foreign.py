"""Defines what tnl must know about a transformers class, to export a model as that class and to load one from it."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

from ..architecture import Architecture
from .links import Link, model_links, renamed

# Options that have the same name in their configs.
SHARED_OPTIONS = ("vocab_size", "hidden_size", "num_attention_heads", "tie_word_embeddings", "initializer_range")
LINEAR = "linear_attention"  # their types of layer
SOFTMAX = "full_attention"
IDLE_LAYERS = "tnl_idle_layers"  # our key in their config


class ForeignModel:
    """Describes a transformers class. All methods but `obstacles` expect an architecture to be a native one."""

    title: ClassVar[str]
    class_name: ClassVar[str]  # in transformers
    model_types: ClassVar[tuple[str, ...]]  # of the configs that it reads
    mixers: ClassVar[tuple[str, ...]]  # of ours, that it has. A model must use the first to be saved as this class

    def obstacles(self, architecture: Architecture) -> list[str]:
        """Returns a clause for each option of its mixers that it cannot express."""
        raise NotImplementedError

    def config(self, architecture: Architecture) -> PreTrainedConfig:
        raise NotImplementedError

    def architecture(self, config: dict[str, Any]) -> Architecture:
        """Inverts `config`. Raises a `ValueError` with the cause if our classes cannot be that model."""
        raise NotImplementedError

    def block_links(self, architecture: Architecture, mixer: str) -> list[Link]:
        """Returns the links of one block's two layers, by their names within the block."""
        raise NotImplementedError

    def norm_link(self, ours: str, theirs: str) -> Link:
        return renamed(ours, theirs)

    def text_name(self, stored: str) -> str | None:
        """Returns the name that a stored tensor has in the language model alone, or None if it is no part of that."""
        return stored

    def links(self, architecture: Architecture) -> list[Link]:
        """Returns the links of all tensors."""
        return model_links([self.block_links(architecture, name) for name in architecture.layer_mixers], self.norm_link)


def idle_layers(architecture: Architecture) -> int:
    """Returns how many softmax layers of zeros to put after a model's own. They change nothing, and get no gradient.

    Both transformers' cache and llama.cpp fail on these classes if no layer is softmax.
    """
    return 0 if "softmax" in architecture.layer_mixers else 1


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
        "layer_types": [SOFTMAX if name == "softmax" else LINEAR for name in architecture.layer_mixers]
        + [SOFTMAX] * idle,
        IDLE_LAYERS: idle,
    }


def own_layer_types(theirs: PreTrainedConfig) -> list[str]:
    """Returns the types of the layers that are not idle."""
    return theirs.layer_types[: theirs.num_hidden_layers - getattr(theirs, IDLE_LAYERS, 0)]


def block_options(theirs: PreTrainedConfig) -> dict[str, Any]:
    """Inverts `shared_options`, for everything but the mixers and the feed-forward width."""
    return {name: getattr(theirs, name) for name in SHARED_OPTIONS} | {
        "num_hidden_layers": len(own_layer_types(theirs)),
        "norm": "rms",
        "norm_eps": theirs.rms_norm_eps,
        "glu_activation": "silu",
        "scale_embedding": False,
        "lrpe_layers": [],
    }


def require(title: str, found: dict[str, Any], needed: dict[str, Any]) -> None:
    """Refuses a config that has another value than our classes compute."""
    for name, value in needed.items():
        if found[name] != value:
            raise ValueError(f"our {title} has {name}={value}, and this one has {found[name]}")


def stated_size(size: int, width: int, heads: int) -> int | None:
    """Returns a head's size as our config states it, which is None for the default."""
    return None if size * heads == width else size
