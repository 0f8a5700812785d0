"""How each parameter starts and how it is optimised: by its kind, unless its mixer says otherwise."""

from operator import attrgetter
from typing import Any

from torch import nn
from transformers import initialization as init

from .component import Component, OptimizerRole
from .layers import Constant
from .parts.short_conv import ShortConv


def initialise(module: nn.Module, std: float) -> None:
    """Gives a module its first values, after its children have theirs. transformers' `init` spares loaded weights."""
    if isinstance(module, nn.Linear | nn.Embedding):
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
        for name, value in module.initial_values().items():
            init.copy_(attrgetter(name)(module), value)


def optimizer_roles(model: nn.Module, blocks: nn.Module) -> dict[nn.Parameter, OptimizerRole]:
    """The role of each parameter, in the model's order. The embedding and the head are no `MATRIX`."""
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
    """For the weight of each `stacked_linear`, how many rows each of its maps has."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "stacked")]
    return {layer.weight: layer.stacked for layer in layers}
