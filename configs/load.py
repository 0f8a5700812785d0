"""Composes command-line overrides and YAML presets into a validated `Config`."""

import functools
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ConfigDict, TypeAdapter, ValidationError

from ..common.errors import ConfigError
from ..common.options import OnResume, check_values
from .catalogue import register_presets, unset
from .checks import check
from .counts import displaced_by, with_counts, with_whole_counts
from .keys import RUN_KEYS, check_key, find_key
from .overrides import as_override, check_overrides
from .schema import Config

DEFAULT_NAME = "${hydra:runtime.choices.model}"  # Both of these must match train.yaml.
DEFAULT_MODEL = "tnl_tiny"
# A dataclass takes pydantic's settings only from a type around it, hence the list.
CONFIGS = TypeAdapter(list[Config], config=ConfigDict(coerce_numbers_to_str=True))

register_presets()


def compose(overrides: Sequence[str], ranks: int | None = None) -> Config:
    """Returns the config that `tnl train` runs with these arguments, by default on as many ranks as were launched."""
    overrides = [as_override(word) for word in overrides]
    check_overrides(overrides)
    overrides += displaced_by(overrides)
    with hydra.initialize_config_module(__package__, version_base="1.3"):
        try:
            composed = hydra.compose("train", overrides, return_hydra_config=True)
            return checked(to_values(composed), given_keys(composed, composed.hydra), ranks)
        except HydraException as error:
            raise ConfigError(f"{error}: {error.__cause__}" if error.__cause__ else str(error)) from None


def to_values(composed: DictConfig) -> dict[str, Any]:
    """Converts what Hydra has composed to plain nested values, with every interpolation resolved."""
    sections = _raw_sections(composed)
    for key, value in list(settings_in(sections)):
        if value == unset(key):  # OmegaConf would resolve these too, but slowly.
            section, name = key.split(".")
            sections[section][name] = RUN_KEYS[key].default
    if "hydra" in composed and sections["run"]["name"] == DEFAULT_NAME:
        sections["run"]["name"] = composed.hydra.runtime.choices.model  # `${hydra:...}` resolves only within a job.
    try:
        return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(sections), resolve=True))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def checked(values: dict[str, Any], given: Collection[str], ranks: int | None = None) -> Config:
    """Builds a `Config` from nested values, and refuses one that cannot run on this many ranks."""
    config = replace(from_values(values), given=frozenset(given))
    check_values(config)
    config = with_counts(config)
    check(config, ranks=ranks or launched_ranks(), is_resolved=False)
    return config


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def given_keys(composed: DictConfig, job: Any) -> set[str]:
    """Returns the keys that a command sets by name or through a preset. `job` is Hydra's own part of the config."""
    given = {key for key, value in settings_in(_raw_sections(composed)) if value not in (unset(key), DEFAULT_NAME, {})}
    overrides = typed_overrides(job)
    given.update(override.lstrip("+~").partition("=")[0] for override in overrides)
    names_a_model = any(word.startswith("model=") and not word.startswith("model={") for word in overrides)
    if names_a_model or job.runtime.choices.get("model") != DEFAULT_MODEL:
        # A model preset defines the whole architecture, including the options that it leaves at their defaults.
        defining = (name for name, key in RUN_KEYS.items() if key.option.on_resume is not OnResume.FREE)
        given.update(name for name in defining if name.startswith("model."))
    return given


def typed_overrides(job: Any) -> list[str]:
    """Returns the overrides of a Hydra job, without resolving the interpolations in them."""
    return cast(list[str], OmegaConf.to_container(job.overrides.task))


def _raw_sections(composed: DictConfig) -> dict[str, Any]:
    raw = cast(dict[str, Any], OmegaConf.to_container(composed))
    return {section: keys for section, keys in raw.items() if section != "hydra"}


def from_values(values: dict[str, Any]) -> Config:
    """Builds a `Config` from plain nested values, converting each to its key's type."""
    for name, value in settings_in(values):
        check_key(name, list(RUN_KEYS))
        # Pydantic would accept a boolean as 0 or 1.
        if isinstance(value, bool) and (key := find_key(name)) and key.type not in (bool, bool | None, Any):
            raise ConfigError(f"{name} is not a boolean, so it cannot be {str(value).lower()}.")
    if isinstance(values.get("train"), dict):
        values = values | {"train": with_whole_counts(values["train"])}
    for section, name in (("validation", "sets"), ("data", "sources")):
        if isinstance(values.get(section), dict) and isinstance(entries := values[section].get(name), dict):
            kept = {key: entry for key, entry in entries.items() if entry is not None}  # null removes a stored entry.
            values = values | {section: values[section] | {name: kept}}
    try:
        return CONFIGS.validate_python([values])[0]
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(part for part in fault["loc"] if isinstance(part, str))
        key = find_key(name)
        if key is not None and key.option.example:
            raise ConfigError(f"{name} must be a list such as {key.option.example}, not {fault['input']}.") from None
        raise ConfigError(f"{name} cannot be {fault['input']!r}. {fault['msg']}.") from None


def settings_in(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf value of nested mappings with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from settings_in(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def nested(settings: dict[str, Any]) -> dict[str, Any]:
    """Builds nested mappings from dotted keys, which is the inverse of `settings_in`."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *path, name = key.split(".")
        functools.reduce(lambda level, part: level.setdefault(part, {}), path, tree).setdefault(name, value)
    return tree
