"""Scales initial weights and learning rates with a model's shape, so that one `optimizer.lr` suits every size.

In width this is the maximal update parametrisation (muP, arXiv 2203.03466), and in depth it is CompleteP (arXiv
2505.01618). Both are usually written with multipliers in the forward pass. Here each multiplier is folded into the
initial value and the learning rate of a weight, so the kernels and the exports see an ordinary model.

With m = hidden_size / base_width and l = num_hidden_layers / base_layers, the factors are:

    weight                                   initial value    AdamW's rate    Muon's rate
    a matrix whose two sides grow            1 / sqrt(m)      1 / m           1 / sqrt(m)
    a matrix whose inputs alone grow         1 / m            1 / m           1 / m
    the head, and an embedding tied to it    1 / m            1 / m
    an embedding that is scaled, not tied    1 / sqrt(m)      1 / sqrt(m)
    any other                                1                1               1

The last matrix of each sublayer is also multiplied by s / l in all three columns, where s is the factor by which the
embedding's output has shrunk. Only norms read the residual stream, so shrinking all of it by s changes nothing,
as long as its square stays well above their epsilon.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ..common.errors import ConfigError
from ..model.architecture import Architecture
from ..model.block import Block
from ..model.layers import Matrices


class Scaling(NamedTuple):
    """The factors by which one weight's settings differ from those of the base shape."""

    initial: float = 1.0
    adamw_lr: float = 1.0
    muon_lr: float = 1.0
    eps: float = 1.0  # AdamW's epsilon follows the size of the weight's gradient.


def scalings(architecture: Architecture) -> dict[str, Scaling]:
    """Returns the factors by parameter name. A parameter that is left out keeps all of its settings."""
    m = architecture.hidden_size / (architecture.base_width or architecture.hidden_size)
    l = architecture.num_hidden_layers / (architecture.base_layers or architecture.num_hidden_layers)
    if m == l == 1:
        return {}
    gain = math.sqrt(m) if architecture.scale_embedding else 1.0
    embedding = 1 / m if architecture.tie_word_embeddings else 1 / gain
    factors = {
        "model.embed_tokens.weight": Scaling(embedding, embedding, eps=1 / (m * embedding)),
        "model.norm.weight": Scaling(eps=1 / m),
        "lm_head.weight": Scaling(1 / m, 1 / m),
    }
    for layer in range(architecture.num_hidden_layers):
        in_block = _of_block(architecture, layer, m, l, stream=gain * embedding)
        factors |= {f"model.layers.{layer}.{name}": scaling for name, scaling in in_block.items()}
    return factors


@torch.no_grad()
def scale_initial_weights(model: nn.Module, architecture: Architecture) -> None:
    """Multiplies a new model's random weights, or its shards of them, by their factors."""
    factors = scalings(architecture)
    for name, weight in model.named_parameters():
        if name in factors:
            getattr(weight, "ds_tensor", weight).mul_(factors[name].initial)


def _of_block(architecture: Architecture, layer: int, m: float, l: float, stream: float) -> dict[str, Scaling]:
    """Compares a block with one that is twice as wide, to find which sides of each weight grow with the width."""
    with torch.device("meta"):
        block, wider = Block(architecture, layer), Block(_twice_as_wide(architecture), layer)
    maps = {module.weight for module in block.modules() if isinstance(module, nn.Linear | Matrices)}
    last = {weight for module in _last_layers(block) for weight in module.parameters()}
    factors = {}
    for (name, weight), twin in zip(block.named_parameters(), wider.parameters(), strict=True):
        grows = [wide > own for own, wide in zip(weight.shape, twin.shape)]
        initial = adamw_lr = muon_lr = 1.0
        if weight in maps and grows[-1]:
            initial = muon_lr = 1 / math.sqrt(m) if grows[-2] else 1 / m
            adamw_lr = 1 / m
        branch = stream / l if weight in last else 1.0
        # The gradient times the update, summed over a weight, is its effect on the loss, which must be 1 / l.
        gradient = 1 / (l * m ** sum(grows) * adamw_lr * branch)
        factors[name] = Scaling(initial * branch, adamw_lr * branch, muon_lr * branch, eps=gradient)
    return factors


def _twice_as_wide(architecture: Architecture) -> Architecture:
    """Doubles the width and the number of heads. Head sizes and ranks stay, as they do between the presets."""
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "state_heads", "state_key_heads")
    doubled: dict[str, Any] = {name: 2 * size for name in names if (size := getattr(architecture, name))}
    return replace(architecture, **doubled, expert_size=2 * architecture.expert_settings.size)


def _last_layers(block: Block) -> list[nn.Module]:
    """Returns the layers that write to the residual stream."""
    layers = [getattr(block.mlp, "shared_down", None)]
    for component, name in ((block.mixer, "out"), (block.mlp, "down")):
        layers.append(getattr(component, name, None))
        if not isinstance(layers[-1], nn.Module):
            raise ConfigError(
                f"model.base_width and model.base_layers scale the last linear layer of {type(component).__name__}. "
                f"Name that layer `{name}`, or set both keys to null."
            )
    return [layer for layer in layers if layer is not None]
