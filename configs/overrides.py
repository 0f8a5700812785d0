"""Checks and quotes the `key=value` arguments of a command line before Hydra parses them."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import MISSING, OmegaConf

from ..common.errors import ConfigError
from .catalogue import preset_names
from .keys import PLUGIN_OPTIONS, RUN_KEYS, SETS, SOURCES, check_key, find_key

OPENING = re.compile(r"(?P<backslashes>\\*)\$\{(?=(?P<name>[\w.\[\]]+)(?:(?P<colon>:).*)?\}|)")
HYDRAS_RESOLVERS = ("hydra", "now", "python_version")  # Hydra registers these only when it starts.


def as_override(word: str, sweep: bool = False) -> str:
    """Quotes a path or a name, so that it can be written as it is, and adds the `++` that a new source needs.

    Hydra would refuse `~/bücher (2).txt` and read `007` as 7. In a sweep, commas and `choice(...)` keep their meaning.
    """
    key, equals, value = word.partition("=")
    if not equals and word.startswith((f"~{SOURCES}", f"~{SETS}")) and word.count(".") == 2:
        return f"++{word[1:]}=null"  # Hydra cannot delete an entry that only a stored run has.
    if not equals or word.startswith("-"):
        return word
    declared = find_key(key.lstrip("+"))
    if declared and declared.type in (str, str | None) and declared.option.allowed is None:  # It takes any text.
        value = _as_text(key, value, sweep)
    return f"++{key}={value}" if key.startswith((SOURCES, SETS, *PLUGIN_OPTIONS)) else f"{key}={value}"


def _as_text(key: str, value: str, sweep: bool) -> str:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":  # The user has quoted it for Hydra.
        parsed = _parse(f"{key}={value}").value()
        if not isinstance(parsed, str):
            return value
        value = parsed
    elif value == "null" or (sweep and set(value) & set(",(")):
        return value
    if value == MISSING:
        raise ConfigError(f"{key}={value} is Hydra's mark for a missing value. Choose another, or write ./{value}.")
    return QuotedString(OPENING.sub(_escape_unless_known, value), Quote.single).with_quotes()


def _escape_unless_known(opening: re.Match) -> str:
    """Keeps `${` as text, unless it opens a key, as in `${run.seed}`, or a resolver, as in `${oc.env:HOME}`."""
    if opening["colon"]:
        is_known = opening["name"] in HYDRAS_RESOLVERS or OmegaConf.has_resolver(opening["name"])
    else:
        name = (opening["name"] or "").partition("[")[0]
        is_relative = name.startswith(".") and any(f".{key}".endswith("." + name.lstrip(".")) for key in RUN_KEYS)
        is_known = is_relative or find_key(name) is not None
    return opening[0] if is_known else opening["backslashes"] * 2 + "\\${"


def _parse(text: str) -> Override:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException:
        key, _, value = text.partition("=")
        raise ConfigError(
            f"""Cannot read {text}. Write key=value, and quote odd characters: "{key}='{value}'"."""
        ) from None


def check_overrides(overrides: Iterable[str], own_presets: bool = False) -> None:
    """Refuses unknown keys and presets by naming what was meant. Hydra's own advice would be to add them with `+`."""
    presets = preset_names()
    sections = {name.partition(".")[0] for name in RUN_KEYS}
    for text in overrides:
        key, _, value = text.lstrip("+~").partition("=")
        if key.startswith("hydra"):
            continue
        check_key(key, [*RUN_KEYS, *presets, *sections])
        override = _parse(text)
        names_one_preset = not (value.startswith("{") or override.is_sweep_override() or override.is_delete())
        if key in presets and names_one_preset and not own_presets and value not in presets[key]:
            raise ConfigError(f"There is no preset {key}={value}. Choose one of {', '.join(presets[key])}.")


def job_folder(overrides: Iterable[str], command: Sequence[str], preset: Iterable[str] = ()) -> str:
    """Names a sweep's job for its swept values, so that a longer sweep resumes the same jobs.

    `preset` lists the keys that the experiment sweeps. They count even where the command gives them one value.
    """
    parsed = OverridesParser.create().parse_overrides([word for word in command if "=" in word and word[0] != "-"])
    swept = {*preset, *(override.get_key_element() for override in parsed if override.is_sweep_override())}
    swept.discard("run.dir")
    return ",".join(quote(word.lstrip("+"), safe="=") for word in overrides if word.partition("=")[0] in swept)
