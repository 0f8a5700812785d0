"""Asks the classes of a model's layers what the model can do, without building it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ..common.errors import ConfigError
from ..common.options import check_values, complete_options, declared_options
from .architecture import Architecture
from .component import Component, Use
from .mixer import Mixer
from .registry import find_feed_forward, find_mixer


def mixers_of(architecture: Architecture) -> dict[str, type[Mixer]]:
    """Returns the class of each mixer that some layer has, by its name, in the order of the layers."""
    return {name: find_mixer(name) for name in dict.fromkeys(architecture.layer_mixers)}


def components_of(architecture: Architecture) -> dict[str, type[Component]]:
    """Returns the classes of the mixers and of the feed-forward layers, by their names."""
    return {**mixers_of(architecture), **{name: find_feed_forward(name) for name in architecture.feed_forwards}}


def with_all_options(architecture: Architecture) -> Architecture:
    """Checks `model.options` against what the model's classes declare, and adds the defaults of those not given."""
    classes = [*map(find_mixer, dict.fromkeys(architecture.mixers)), find_feed_forward(architecture.feed_forward)]
    return replace(architecture, options=complete_options(classes, architecture.options, "model.options."))


def changed_options(stored: dict[str, Any], architecture: Architecture) -> list[str]:
    """Describes how `model.options` differs from a stored one. An option that was added since had its default then."""
    defaults = {name: key.default for name, key in declared_options(components_of(architecture).values()).items()}
    then, now = defaults | stored, defaults | architecture.options
    return [
        f"model.options.{name} was {then[name]} and is now {now[name]}" for name in defaults if then[name] != now[name]
    ]


def has_fixed_state(architecture: Architecture) -> bool:
    return all(mixer.has_fixed_state(architecture) for mixer in mixers_of(architecture).values())


def has_slots(architecture: Architecture) -> bool:
    return all(mixer.has_slots(architecture) for mixer in mixers_of(architecture).values())


def check_architecture(architecture: Architecture) -> None:
    """Refuses options that no model can be built from."""
    check_values(architecture, "model.")
    if not architecture.mixers:
        raise ConfigError("model.mixers must list one or more mixers, as in model.mixers=[linear].")
    architecture = with_all_options(architecture)
    mixers = mixers_of(architecture)
    width, heads = architecture.hidden_size, architecture.num_attention_heads
    if width % heads and any(mixer.divides_width(architecture) for mixer in mixers.values()):
        raise ConfigError(f"model.num_attention_heads={heads} must divide model.hidden_size={width}.")
    classes = [mixers[name] for name in architecture.layer_mixers]
    with _as_config_errors():
        for mixer in mixers.values():
            related = [issubclass(other, mixer) or issubclass(mixer, other) for other in classes]
            mixer.check(architecture, layers=[layer for layer, is_related in enumerate(related) if is_related])
        for name in architecture.feed_forwards:
            layers = [layer for layer, own in enumerate(architecture.layer_feed_forwards) if own == name]
            find_feed_forward(name).check(architecture, layers=layers)


def check_use(architecture: Architecture, use: Use) -> None:
    with _as_config_errors():
        for component in components_of(architecture).values():
            component.check_use(architecture, use)


def check_device(architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
    with _as_config_errors():
        for component in components_of(architecture).values():
            component.check_device(architecture, device, dtype)


@contextmanager
def _as_config_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(str(error)) from None
