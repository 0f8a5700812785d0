"""Decides how each parameter is initialised and optimised: by its kind, unless its layer says otherwise."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from torch import nn
from transformers import initialization as init

from ..common.errors import ConfigError
from .component import Component, OptimizerRole
from .layers import Constant, Matrices
from .parts.short_conv import ShortConv


def initialise(module: nn.Module, std: float) -> None:
    """Gives a module its initial values, after its children have theirs. transformers' `init` spares loaded weights."""
    if isinstance(module, nn.Linear | nn.Embedding | Matrices):
        init.normal_(module.weight, std=getattr(module, "initial_std", std))
        if (bias := getattr(module, "bias", None)) is not None:
            init.zeros_(bias)
    elif isinstance(module, nn.RMSNorm) and module.weight is not None:
        init.ones_(module.weight)
    elif isinstance(module, ShortConv):
        init.normal_(module.taps, std=module.initial_std)
    elif isinstance(module, Constant):
        module.reset_parameters()
    elif isinstance(module, Component):
        values = module.initial_values()
        for name, value in values.items():
            init.copy_(attrgetter(name)(module), value)
        if unlisted := [name for name in _unsaved_buffers(module) if name not in values]:
            raise ConfigError(
                f"The buffer {unlisted[0]} of {type(module).__name__} is not saved, so a loaded model would have "
                "random values there. Return it from initial_values, or register it with persistent=True."
            )


def _unsaved_buffers(module: nn.Module) -> Iterator[str]:
    """Yields the names of the non-persistent buffers in a module, except in children that initialise their own."""
    yield from (name for name in module._non_persistent_buffers_set if getattr(module, name) is not None)
    for child_name, child in module.named_children():
        if not isinstance(child, Constant | Component):
            yield from (f"{child_name}.{name}" for name in _unsaved_buffers(child))


def optimizer_roles(model: nn.Module, blocks: nn.Module) -> dict[nn.Parameter, OptimizerRole]:
    """Returns the role of each parameter, in the model's order. The embedding and the head are no `MATRIX`."""
    roles = {
        parameter: OptimizerRole.DECAYED if parameter.ndim > 1 else OptimizerRole.UNDECAYED
        for parameter in model.parameters()
    }
    for module in blocks.modules():
        if isinstance(module, nn.Linear):
            roles[module.get_parameter("weight")] = OptimizerRole.MATRIX
    for module in blocks.modules():
        if isinstance(module, Component):
            roles |= {module.get_parameter(name): role for name, role in module.optimizer_roles().items()}
    return roles


def stacked_rows(model: nn.Module) -> dict[nn.Parameter, tuple[int, ...]]:
    """Returns, for the weight of each `stacked_linear`, how many rows each of its maps has."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "stacked")]
    return {layer.weight: layer.stacked for layer in layers}
