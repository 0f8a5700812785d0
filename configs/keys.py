"""Finds the declared keys by name. `python -m tnl.configs.keys > docs/reference/keys.md` writes their manual page."""

import difflib
import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ..common.errors import ConfigError
from ..common.options import Key, Option, keys_of
from .schema import Config, Source

SOURCES = "data.sources."  # The user chooses the names below this prefix, and below the next.
SETS = "validation.sets."
SET_KEY = Key(f"{SETS}NAME", str | None, None, Option("A source of text, logged as val_loss/NAME"))
RUN_KEYS = {key.name: key for key in keys_of(Config)}
# Below each of these are the options that plug-ins declare. Those are checked once the plug-ins are known.
PLUGIN_OPTIONS = tuple(f"{name}." for name in RUN_KEYS if name.endswith(".options"))
SOURCE_KEYS = {key.name: key for key in keys_of(Source)}
INTRODUCTION = """\
# Config keys

These are the keys of `tnl train`. [Presets](../start/models.md) set several at once. The last column says what happens
when a run [resumes](../guides/training.md#resuming) with another value.
`python -m tnl.configs.keys` generates this page.
"""


def find_key(name: str) -> Key | None:
    """Returns a key's declaration, also for a key with a user's name in it, such as data.sources.web.path."""
    if name.startswith(SOURCES):
        return SOURCE_KEYS.get(name.removeprefix(SOURCES).partition(".")[2])
    if name.startswith(PLUGIN_OPTIONS):
        return Key(name, Any, None, Option())
    return SET_KEY if _names_a_set(name) else RUN_KEYS.get(name)


def _names_a_set(name: str) -> bool:
    return name.startswith(SETS) and name.count(".") == SETS.count(".")


def all_keys() -> list[Key]:
    """Returns every key, with NAME standing for a source's or a validation set's name."""
    keys = []
    for key in RUN_KEYS.values():
        keys.append(key)
        if f"{key.name}." == SOURCES:
            keys += [inner._replace(name=f"{SOURCES}NAME.{inner.name}") for inner in SOURCE_KEYS.values()]
        elif f"{key.name}." == SETS:
            keys.append(SET_KEY)
    return keys


def check_key(key: str, known: Sequence[str]) -> None:
    """Refuses a key that is not among `known`, and names the one that was probably meant."""
    if key.startswith(SOURCES):
        source = SOURCES + key.removeprefix(SOURCES).partition(".")[0]
        known = [source, *(f"{source}.{name}" for name in SOURCE_KEYS)]
    if key.startswith(PLUGIN_OPTIONS) and key.rpartition(".")[0] in known:
        return
    if key in known or (_names_a_set(key) and SETS.removesuffix(".") in known):
        return
    section, _, leaf = key.rpartition(".")
    close = [other for other in known if other.rpartition(".")[2] == leaf] or difflib.get_close_matches(key, known, 2)
    siblings = [other for other in known if other.rpartition(".")[0] == section] or known
    advice = f"Did you mean {' or '.join(close)}?" if close else f"The keys are {', '.join(sorted(siblings))}."
    raise ConfigError(f"There is no key {key}. {advice}")


def manual_page() -> str:
    page = INTRODUCTION
    for section, keys in groupby(all_keys(), lambda key: key.name.partition(".")[0]):
        page += f"\n## {section}\n\n| Key | Default | Meaning | Values | On resume |\n| --- | --- | --- | --- | --- |\n"
        for key in keys:
            declared = key.option
            values = declared.allowed.wording if declared.allowed else declared.example and f"as `{declared.example}`"
            cells = [
                f"`{key.name}`",
                f"`{as_typed(key.default)}`",
                declared.help,
                values or "",
                declared.on_resume.value,
            ]
            page += f"| {' | '.join(cells)} |\n"
    return page


def as_typed(value: Any) -> str:
    """Formats a value as it is typed on a command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":")).replace('"', "")


if __name__ == "__main__":
    print(manual_page(), end="")
