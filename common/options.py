"""Declares an option once, as a dataclass field. Its check, its help and its row in the manual all come from that.

A plug-in, which is a class that the config names, declares its options in a nested dataclass `Options`. Their values
are in a config key named `options`, as in `model.options.taps=3`. `complete_options` checks those, and `options_of`
hands them to the plug-in.

Exports carry this file and need only torch and transformers, so no validation library can stand in for it.
"""

import contextlib
import copy
import dataclasses
import difflib
import math
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from .errors import ConfigError

REQUIRED: Any = dataclasses.MISSING  # the default of an option that has none
LARGEST_INTEGER = 2**63 - 1  # PyTorch and NumPy take no larger integer.


class Allowed(NamedTuple):
    """The values that an option takes, and how to say so after "must be"."""

    wording: str
    holds: Callable[[Any], bool]
    choices: tuple[str | int, ...] = ()  # the allowed values, if they can be listed


POSITIVE = Allowed("positive", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = Allowed("0 or more", lambda x: 0 <= x < math.inf)
FRACTION = Allowed("between 0 and 1", lambda x: 0 <= x <= 1)
BELOW_ONE = Allowed("from 0 to below 1", lambda x: 0 <= x < 1)


def one_of(*choices: str | int) -> Allowed:
    return Allowed(f"one of {', '.join(map(str, choices))}", lambda x: x in choices, choices)


def at_least(least: int) -> Allowed:
    return Allowed(f"at least {least}", lambda x: least <= x < math.inf)


def between(least: float, most: float) -> Allowed:
    return Allowed(f"from {least:,} to {most:,}", lambda x: least <= x <= most)


class OnResume(Enum):
    """What happens when a run is resumed with another value of an option."""

    FREE = "free"
    WARNS = "warns"  # The run warns, because the result changes and an argument may have been forgotten.
    SAME_TOKENS = "same tokens"  # The value may change, as long as the training tokens do not.
    IN_BRANCH = "refused, but free in a branch"  # the weights and the optimizer's state would still fit
    REFUSED = "refused"  # the checkpoint would not fit, or would mean something else


class Option(NamedTuple):
    help: str = ""
    allowed: Allowed | None = None  # the rule for the value, or for each item of a list. None always passes
    on_resume: OnResume = OnResume.FREE
    example: str | None = None  # an example of a list, as it is typed
    needs: Allowed | None = None  # what the whole config must satisfy for the option to have an effect


def option(
    default: Any,
    help: str,
    allowed: Allowed | None = None,
    *,
    on_resume: OnResume = OnResume.FREE,
    example: str | None = None,
    needs: Allowed | None = None,
) -> Any:
    """Returns a dataclass field that carries an option's declaration."""
    metadata = {"option": Option(help, allowed, on_resume, example, needs)}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


class Key(NamedTuple):
    """An option's declaration, together with the name, type and default of its field."""

    name: str  # the name as it is typed, such as train.steps
    type: Any
    default: Any
    option: Option


def keys_of(schema: Any, prefix: str = "") -> Iterator[Key]:
    """Lists the options of a dataclass and of its nested dataclasses, in the order of their declaration."""
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(field.type):
            yield from keys_of(field.type, f"{prefix}{field.name}.")
        else:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            yield Key(prefix + field.name, field.type, default, field.metadata.get("option", Option()))


def check_values(values: Any, prefix: str = "") -> None:
    """Refuses a dataclass in which an option has a value that its declaration does not allow."""
    for field in dataclasses.fields(values):
        name, value = prefix + field.name, getattr(values, field.name)
        if dataclasses.is_dataclass(value):
            check_values(value, f"{name}.")
        elif isinstance(value, dict):
            for entry_name, entry in value.items():
                if dataclasses.is_dataclass(entry):
                    check_values(entry, f"{name}.{entry_name}.")
        else:
            _check_value(name, value, field.metadata.get("option", Option()).allowed)


def _check_value(name: str, value: Any, allowed: Allowed | None) -> None:
    if isinstance(value, list | tuple):
        for item in value:
            _check_value(name, item, allowed)
    elif value is not None and allowed is not None and not allowed.holds(value):
        raise ConfigError(f"{name} must be {allowed.wording}, not {value!r}.")
    elif isinstance(value, int) and abs(value) > LARGEST_INTEGER:
        raise ConfigError(f"{name} must be at most {LARGEST_INTEGER:,}, not {value:,}.")


def declared_options(plugins: Iterable[type]) -> dict[str, Key]:
    """Returns the options of these plug-ins by name. Plug-ins that declare the same name share its value."""
    keys: dict[str, Key] = {}
    for plugin in plugins:
        if (schema := getattr(plugin, "Options", None)) is None:
            continue
        if "__dataclass_fields__" not in vars(schema):
            raise ConfigError(f"{plugin.__name__}.Options must be a dataclass. Put @dataclass above it.")
        hints = typing.get_type_hints(schema)  # a field's own type may be a string
        for key in keys_of(schema):
            key = key._replace(type=hints.get(key.name))
            first = keys.setdefault(key.name, key)
            if (first.type, first.default) != (key.type, key.default):
                raise ConfigError(
                    f"{plugin.__name__} and another plug-in both declare the option {key.name}, with different types "
                    "or defaults. Rename one of the two."
                )
    return keys


def complete_options(plugins: Iterable[type], given: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Returns a checked value for every option of these plug-ins: the given one, or else its default.

    A config stores the result, so that a later change of a default does not change a saved model. `prefix` is how the
    options' keys begin, such as `model.options.`.
    """
    plugins = list(plugins)
    keys = declared_options(plugins)
    for name in given:
        if name not in keys:
            raise ConfigError(_no_such_option(str(name), keys, plugins, prefix))
    values = {}
    for name, key in keys.items():
        value = given.get(name, key.default)
        if value is REQUIRED:
            raise ConfigError(f"{prefix}{name} has no default. Set it. {key.option.help}".strip())
        try:
            values[name] = _as_type(value, key.type)
        except TypeError:
            raise ConfigError(f"{prefix}{name} must have the type {_type_name(key.type)}, not {value!r}.") from None
    for plugin in plugins:
        if (options := options_of(plugin, values)) is not None:
            check_values(options, prefix)
    return values


def options_of(plugin: type, values: Mapping[str, Any]) -> Any:
    """Returns an instance of `plugin.Options` with its part of these values, or None if it declares no options."""
    schema = getattr(plugin, "Options", None)
    return schema and schema(**{f.name: values[f.name] for f in dataclasses.fields(schema) if f.name in values})


def _no_such_option(name: str, keys: dict[str, Key], plugins: list[type], prefix: str) -> str:
    message = f"There is no key {prefix}{name}."
    if close := difflib.get_close_matches(name, keys, 1):
        message += f" Did you mean {prefix}{close[0]}?"
    owners = " and ".join(plugin.__name__ for plugin in plugins)
    if not keys:
        return f"{message} No options are declared by {owners or 'any class in this config'}."
    defaults = {name: "" if key.default is REQUIRED else key.default for name, key in keys.items()}
    lines = (f"\n  {prefix}{name}={defaults[name]}  {key.option.help}".rstrip() for name, key in keys.items())
    return f"{message} The options of {owners} are:{''.join(lines)}"


def _as_type(value: Any, kind: Any) -> Any:
    """Returns the value if it has this type, with an integer converted where a float is wanted, or raises TypeError."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for member in arguments:
            with contextlib.suppress(TypeError):
                return _as_type(value, member)
    elif origin is list:
        if isinstance(value, list):
            return [_as_type(item, arguments[0]) for item in value]
    elif kind not in (bool, int, float, str, types.NoneType):
        raise ConfigError(f"An option cannot have the type {_type_name(kind)}. Use bool, int, float, str or a list.")
    elif type(value) is kind or (kind is float and type(value) is int):
        return float(value) if kind is float else value
    raise TypeError


def _type_name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)
