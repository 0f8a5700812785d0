"""Rewrites a model of Lightning Attention so that it computes the same with Ling 2.6's mixer and with SwiGLU."""

from dataclasses import replace

import torch
from torch import Tensor

from ..architecture import Architecture
from ..mixers.mla import LATENT_EPS, LatentSizes
from .links import EMBEDDING

RESIDUAL_WRITERS = (EMBEDDING, "mixer.out.weight", "mlp.down.weight", "mlp.shared_down.weight")


def ling_architecture(architecture: Architecture) -> Architecture:
    """Returns the rewritten architecture. One without Lightning Attention stays as it is."""
    if _has_sglu(architecture):
        architecture = replace(
            architecture,
            glu_activation="silu",
            intermediate_size=2 * architecture.intermediate_size,
            expert_size=2 * architecture.expert_settings.size if architecture.experts else None,
        )
    if _has_our_mixer(architecture):
        architecture = replace(
            architecture,
            mixers=["ling" if name == "linear" else name for name in architecture.mixers],
            gate_rank=None,
            norm_eps=architecture.norm_eps / architecture.head_size,
            tie_word_embeddings=False,
        )
    return architecture


def ling_weights(architecture: Architecture, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adapts a model's weights to its `ling_architecture`."""
    weights = dict(weights)
    if _has_sglu(architecture):  # a b = silu(a) b + silu(-a) (-b)
        for up in _named(weights, "mlp.up.weight", "mlp.shared_up.weight"):
            (a, b), down = weights[up].chunk(2, -2), up.replace("up.weight", "down.weight")
            weights |= {up: torch.cat([a, -a, b, -b], -2), down: torch.cat([weights[down]] * 2, -1)}
    if _has_our_mixer(architecture):
        for name in _named(weights, "mixer.gate_up.weight"):
            mixer = name.removesuffix("gate_up.weight")
            gate = weights.pop(name) @ weights.pop(f"{mixer}gate_down.weight")
            weights |= {f"{mixer}gate.weight": gate, f"{mixer}norm.weight": torch.ones(len(gate))}
        _scale_inputs_of_norms(architecture, weights)
    return weights


def _scale_inputs_of_norms(architecture: Architecture, weights: dict[str, Tensor]) -> None:
    """Makes each norm's input as much smaller as the root of its epsilon has become.

    Ling's scale on q has the effect of an epsilon K times as large in the mixer's norm, so we divide the epsilon by K.
    All of Ling's other norms share it.
    """
    scale = architecture.head_size**-0.5
    for name in _named(weights, *RESIDUAL_WRITERS):
        weights[name] = weights[name] * scale
    latent_scale = scale * (architecture.norm_eps / LATENT_EPS) ** 0.5
    for name in _named(weights, "mixer.kv.weight"):
        latent, shared_key = weights[name].tensor_split([LatentSizes.of(architecture).rank])
        weights[name] = torch.cat([latent * latent_scale, shared_key])
    for name in _named(weights, "mixer.q_norm.weight"):
        q = name.replace("q_norm", "q")
        weights[q] = weights[q] * latent_scale


def _has_our_mixer(architecture: Architecture) -> bool:
    """Returns whether the model's Lightning layers are all `linear`. One epsilon cannot serve a mix of both kinds."""
    return {"linear", "ling"} & set(architecture.mixers) == {"linear"} and "linear" in architecture.layer_mixers


def _has_sglu(architecture: Architecture) -> bool:
    return architecture.glu_activation == "none" and bool({"linear", "ling"} & set(architecture.layer_mixers))


def _named(weights: dict[str, Tensor], *endings: str) -> list[str]:
    return [name for name in weights if name.endswith(endings)]
