"""From command-line overrides and YAML presets to a checked `Config`."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, cast

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ConfigDict, TypeAdapter, ValidationError

from ..common.errors import ConfigError
from ..common.options import OnResume, check_values
from .catalogue import register_presets
from .checks import check
from .counts import displaced_by, with_counts, with_whole_counts
from .keys import RUN_KEYS, check_key, find_key
from .overrides import as_override, check_overrides, parse_override
from .schema import Config

DEFAULT_NAME = "${hydra:runtime.choices.model}"  # as in train.yaml
PRESET_SECTIONS = ("model", "optimizer")

register_presets()


def compose(overrides: Sequence[str], ranks: int | None = None) -> Config:
    """The config that `train.py` runs with these arguments, by default on as many ranks as were launched."""
    overrides = [as_override(word) for word in overrides]
    check_overrides(overrides)
    overrides += displaced_by(overrides)
    with hydra.initialize_config_module(__package__, version_base="1.3"):
        try:
            return checked(to_values(hydra.compose("train", overrides, return_hydra_config=True)), ranks)
        except HydraException as error:
            raise ConfigError(f"{error}: {error.__cause__}" if error.__cause__ else str(error)) from None


def to_values(composed: DictConfig) -> dict[str, Any]:
    """What Hydra has composed, as plain nested values with every interpolation resolved."""
    if "hydra" in composed and _is_default_name(composed):
        composed.run.name = composed.hydra.runtime.choices.model  # `${hydra:...}` resolves only within a Hydra job
    try:
        sections = OmegaConf.create({key: composed[key] for key in composed if key != "hydra"})
        return cast(dict[str, Any], OmegaConf.to_container(sections, resolve=True))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def checked(values: dict[str, Any], ranks: int | None = None) -> Config:
    config = from_values(values)
    check_values(config)
    config = with_counts(config)
    check(config, ranks=ranks or launched_ranks())
    return config


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def given_keys(composed: DictConfig, overrides: Sequence[str]) -> set[str]:
    """The keys that a command sets: by name, or through a preset."""
    defaults = dict(settings_in(asdict(Config())))
    given = {key for key, value in settings_in(to_values(composed)) if key not in defaults or value != defaults[key]}
    if _is_default_name(composed):
        given.discard("run.name")
    for override in overrides:
        name, _, value = override.lstrip("+~").partition("=")
        given.add(name)
        if value.startswith("{"):
            given.update(key for key, _ in settings_in({name: parse_override(override).value()}))
        else:  # a preset also stands for the defaults that it leaves, if they define the run
            defining = (key for key in RUN_KEYS.values() if key.option.on_resume is OnResume.REFUSED)
            given.update(key.name for key in defining if name in PRESET_SECTIONS and key.name.startswith(f"{name}."))
    return given


def _is_default_name(composed: DictConfig) -> bool:
    return cast(dict, OmegaConf.to_container(composed.run))["name"] == DEFAULT_NAME


def from_values(values: dict[str, Any]) -> Config:
    """A `Config` from plain nested values, each converted to its key's type."""
    for name, value in settings_in(values):
        check_key(name, list(RUN_KEYS))
        if isinstance(value, bool) and (key := find_key(name)) and key.type not in (bool, bool | None, Any):
            raise ConfigError(f"{name} is no switch, so it cannot be {str(value).lower()}.")  # it would pass as 0 or 1
    if isinstance(values.get("train"), dict):
        values = values | {"train": with_whole_counts(values["train"])}
    if isinstance(values.get("validation"), dict) and isinstance(sets := values["validation"].get("sets"), dict):
        kept = {name: path for name, path in sets.items() if path is not None}  # null takes a stored one back
        values = values | {"validation": values["validation"] | {"sets": kept}}
    try:
        # A dataclass takes pydantic's settings only from a type around it.
        return TypeAdapter(list[Config], config=ConfigDict(coerce_numbers_to_str=True)).validate_python([values])[0]
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(part for part in fault["loc"] if isinstance(part, str))
        key = find_key(name)
        if key is not None and key.option.example:
            raise ConfigError(f"{name} must be a list such as {key.option.example}, not {fault['input']}.") from None
        raise ConfigError(f"{name} cannot be {fault['input']!r}. {fault['msg']}.") from None


def settings_in(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested mappings, with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from settings_in(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def nested(settings: dict[str, Any]) -> dict[str, Any]:
    """Undoes `settings_in`."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *path, name = key.split(".")
        functools.reduce(lambda level, part: level.setdefault(part, {}), path, tree).setdefault(name, value)
    return tree
