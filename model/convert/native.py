"""Chooses the transformers class that `format=native` saves a model as, or reports what prevents that."""

from dataclasses import replace

import torch
from torch import Tensor

from ...common.errors import ConfigError
from ..architecture import Architecture
from .foreign import ForeignModel
from .granite import Granite
from .links import EMBEDDING
from .llama import lacking_options, nearest_kind
from .qwen import Qwen35

FOREIGN_MODELS = (Qwen35(), Granite())


def of_model_type(model_type: str | None) -> ForeignModel | None:
    return next((foreign for foreign in FOREIGN_MODELS if model_type in foreign.model_types), None)


def of_architecture(architecture: Architecture) -> ForeignModel | None:
    """Returns the transformers class that has this model's recurrent mixer, if there is one."""
    return next((foreign for foreign in FOREIGN_MODELS if foreign.mixers[0] in architecture.layer_mixers), None)


def native_architecture(architecture: Architecture, max_length: int) -> Architecture:
    """Returns an architecture that transformers has, and that computes the same up to `max_length`.

    If there is none, it raises a `ConfigError` that lists every obstacle.
    """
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
        obstacles = [f"it has no mixer {name}" for name in used if name not in foreign.mixers]
        obstacles += foreign.obstacles(plain) + _unless_default(plain, ["short_conv", "feed_forward", "qkv_bias"])
        obstacles += [] if foreign.has_experts else _unless_default(plain, ["experts"])
    elif list(used) == ["softmax"]:
        title = nearest_kind(plain).title
        obstacles = _unless_default(plain, lacking_options(nearest_kind(plain)))
    else:
        raise ConfigError(
            f"transformers has no class for model.mixers=[{','.join(architecture.mixers)}]. format=native takes the "
            "families delta, delta_hybrid, mamba2 and llama. Leave it out, and the export carries its own code."
        )
    if plain.glu_activation != "silu":
        obstacles.append("model.glu_activation must be silu")
    if obstacles:
        raise ConfigError(
            f"This model cannot be saved as {title}: {'; '.join(obstacles)}. "
            "Leave out format=native, and the export carries its own code."
        )
    return plain


def native_weights(architecture: Architecture, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adapts weights to `native_architecture`: the embedding absorbs its scale, and an unweighted norm gets ones."""
    weights = dict(weights)
    if architecture.scale_embedding:
        weights[EMBEDDING] = weights[EMBEDDING] * architecture.hidden_size**0.5
    if architecture.norm == "simple":
        blocks = [f"model.layers.{layer}" for layer in range(architecture.num_hidden_layers)]
        norms = ["model.norm", *(f"{block}.{norm}" for block in blocks for norm in ("mixer_norm", "mlp_norm"))]
        weights |= {f"{norm}.weight": torch.ones(architecture.hidden_size) for norm in norms}
    return weights


def _unless_default(architecture: Architecture, keys: list[str]) -> list[str]:
    changed = [key for key in keys if getattr(architecture, key) != getattr(Architecture, key)]
    return [f"it has no model.{key}={getattr(architecture, key)}" for key in changed]
