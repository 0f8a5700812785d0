"""Chooses the transformers class that `format=native` saves a model as, or reports what prevents that."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...common.errors import ConfigError
from ..architecture import Architecture
from .as_ling import ling_architecture, ling_weights
from .foreign import ForeignModel
from .granite import Granite
from .kimi import KimiLinear
from .lightning import Ling26
from .ling3 import Ling3
from .links import EMBEDDING, HEAD
from .llama import lacking_options, nearest_kind
from .qwen import Qwen35
from .qwen_moe import Qwen35Moe

FOREIGN_MODELS = (Ling26(), Qwen35Moe(), Qwen35(), Granite(), KimiLinear(), Ling3())


class NotNative(ConfigError):
    """No class of transformers or of a serving engine computes a model."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"This model {reason}. Leave out format=native, and the export carries its own code.")
        self.reason = reason


def of_config(config: dict[str, Any]) -> ForeignModel | None:
    return next((foreign for foreign in FOREIGN_MODELS if foreign.reads(config)), None)


def of_architecture(architecture: Architecture) -> ForeignModel | None:
    """Returns the transformers class that has this model's recurrent mixer, if there is one."""
    return next((foreign for foreign in FOREIGN_MODELS if foreign.is_for(architecture)), None)


def native_architecture(architecture: Architecture, max_length: int) -> Architecture:
    """Returns an architecture that transformers has, and that computes the same up to `max_length`.

    If there is none, it raises `NotNative` with every obstacle.
    """
    architecture = ling_architecture(architecture)
    plain = replace(
        architecture,
        norm="rms",
        scale_embedding=False,
        tie_word_embeddings=architecture.tie_word_embeddings and not architecture.scale_embedding,
        window=architecture.window if (architecture.window or max_length) < max_length else None,
    )
    used = dict.fromkeys(architecture.layer_mixers)
    if foreign := of_architecture(plain):
        title = foreign.title
        plain.tie_word_embeddings &= foreign.can_tie
        obstacles = [f"that class has no mixer {name}" for name in used if name not in foreign.mixers]
        obstacles += foreign.obstacles(plain) + _unless_default(plain, ["short_conv", "feed_forward"])
        obstacles += _unless_default(plain, ["qkv_bias", "value_embeddings"]) if "softmax" in used else []
        obstacles += [] if foreign.has_experts else _unless_default(plain, ["experts"])
    elif list(used) == ["softmax"]:
        title = nearest_kind(plain).title
        obstacles = _unless_default(plain, lacking_options(nearest_kind(plain)))
    else:
        known = ", ".join(dict.fromkeys(foreign.mixers[0] for foreign in FOREIGN_MODELS))
        raise NotNative(
            f"has no native class for model.mixers=[{','.join(architecture.mixers)}]. There are classes for linear, "
            f"{known} and softmax"
        )
    if plain.glu_activation != "silu":
        obstacles.append("model.glu_activation must be silu")
    if obstacles:
        raise NotNative(f"cannot be saved as {title}: {'; '.join(obstacles)}")
    return plain


def native_weights(architecture: Architecture, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adapts weights to `native_architecture`: the embedding absorbs its scale, and an unweighted norm gets ones."""
    weights = {HEAD: weights[EMBEDDING]} | weights  # A checkpoint has no tied head, and scaling unties it.
    weights = ling_weights(architecture, weights)
    if architecture.scale_embedding:
        weights[EMBEDDING] = weights[EMBEDDING] * architecture.hidden_size**0.5
    if architecture.norm == "simple":
        blocks = [f"model.layers.{layer}" for layer in range(architecture.num_hidden_layers)]
        norms = ["model.norm", *(f"{block}.{norm}" for block in blocks for norm in ("mixer_norm", "mlp_norm"))]
        weights |= {f"{norm}.weight": torch.ones(architecture.hidden_size) for norm in norms}
    return weights


def _unless_default(architecture: Architecture, keys: list[str]) -> list[str]:
    changed = [key for key in keys if getattr(architecture, key) != getattr(Architecture, key)]
    return [f"that class has no model.{key}={getattr(architecture, key)}" for key in changed]
