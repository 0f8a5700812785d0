"""Reads a subcommand's `key=value` arguments, and writes its help. Both follow the declarations in a dataclass."""

import inspect
import re
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from ...common.errors import ConfigError
from ...common.options import REQUIRED, Key, check_values, keys_of
from ...configs.keys import as_typed, check_key

T = TypeVar("T")

HELP_WIDTH = 110
HELP_COLUMN = 36  # A key's help starts in this column.
BOOLEANS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(("false", "no", "n", "off", "0"), False)
KINDS = {int: "a whole number", float: "a number", bool: "true or false"}
LIST_ITEM = re.compile(
    r"""
    '(?P<single>(?:[^']|'')*)' (?=\s*(?:,|\Z))  # Within single quotes, two quotes stand for one.
    | "(?P<double>[^"]*)" (?=\s*(?:,|\Z))
    | (?P<bare>[^,\s](?:[^,]*[^,\s])?)
    """,
    re.VERBOSE,
)


def parse(schema: type[T], words: Sequence[str]) -> T:
    """Fills a dataclass and checks its values. Text is taken as it is typed, also in a list, which is `[a,b]`."""
    if {"-h", "--help"} & set(words):
        print(usage(schema))
        raise SystemExit(0)
    keys = list(keys_of(schema))
    types = get_type_hints(schema)
    values = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise ConfigError(f"Write arguments as key=value, not {word!r}.\n\n{usage(schema)}")
        check_key(name, [key.name for key in keys])
        _check_encoding(name, text)
        values[name] = _read(name, text, types[name])
    missing = [f"{key.name}=..." for key in keys if key.default is REQUIRED and key.name not in values]
    if missing:
        raise ConfigError(f"Add {' and '.join(missing)}\n\n{usage(schema)}")
    options = schema(**values)
    check_values(options)
    return options


def _check_encoding(name: str, text: str) -> None:
    """Refuses undecodable bytes, because tokenizers, weight files and JSON take only Unicode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"{name}={text!a} holds bytes that are not UTF-8. Type it, or rename it, in UTF-8.") from None


def _read(name: str, text: str, kind: Any) -> Any:
    """Parses `text` as a value of the type `kind`."""
    if NoneType in get_args(kind):
        kinds = [each for each in get_args(kind) if each is not NoneType]  # A union of two lists `int` first.
        return None if text == "null" else _read(name, text, kinds[0] if re.fullmatch(r"-?\d+", text) else kinds[-1])
    if get_origin(kind) is list:
        return [_read(name, item, get_args(kind)[0]) for item in _list_items(text)]
    try:
        return BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise ConfigError(f"{name} must be {KINDS.get(kind, kind.__name__)}, not {text!r}.") from None


def _list_items(text: str) -> list[str]:
    """Splits `[a,b]` or `a,b` at the commas. Quotes keep a comma, or the spaces around an item."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    elif text and "," not in text and not text.startswith(("'", '"')):
        return [text]
    return [
        item["bare"] or item["double"] or (item["single"] or "").replace("''", "'") for item in LIST_ITEM.finditer(text)
    ]


def usage(schema: type) -> str:
    """Returns the help: the dataclass's docstring and its keys, with those of nested dataclasses."""
    return f"{inspect.getdoc(schema)}\n\n{describe_keys(keys_of(schema))}"


def describe_keys(keys: Iterable[Key]) -> str:
    """Lists each key with its default, its help and its allowed values."""
    lines = []
    for key in keys:
        setting = f"  {key.name}={'...' if key.default is REQUIRED else as_typed(key.default)}"
        help_lines = textwrap.wrap(_help_of(key), HELP_WIDTH - HELP_COLUMN, break_on_hyphens=False)
        if help_lines and len(setting) + 2 <= HELP_COLUMN:
            setting = setting.ljust(HELP_COLUMN) + help_lines.pop(0)
        lines.append(setting)
        lines += [" " * HELP_COLUMN + line for line in help_lines]
    return "\n".join(lines)


def _help_of(key: Key) -> str:
    notes = []
    if key.option.allowed is not None:
        each = "each " if get_origin(key.type) is list else ""
        notes.append(each + key.option.allowed.wording)
    if key.option.example is not None:
        notes.append(f"such as {key.option.example}")
    return f"{key.option.help} ({'; '.join(notes)})".lstrip() if notes else key.option.help


def as_argument(path: Path) -> str:
    """Quotes a path for a shell and then for Hydra, to which `null` and a leading quote are syntax."""
    is_syntax = str(path) == "null" or str(path).startswith(("'", '"'))
    return shlex.quote(f"./{path}" if is_syntax else str(path))
