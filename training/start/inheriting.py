"""Completes a command with the stored settings of the run that it resumes or branches from."""

import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from ...artifacts.checkpoint.folder import Manifest
from ...artifacts.run_files import BRANCH, CONFIG, CWD, LOCK, TOKENIZER
from ...common.errors import ConfigError, RunError
from ...common.paths import user_path
from ...common.plugins import refuse_code_inside
from ...configs.counts import ALTERNATIVES
from ...configs.keys import PLUGIN_OPTIONS, RUN_KEYS, SETS, SOURCES, as_typed, find_key
from ...configs.load import nested, settings_in
from ...configs.schema import SINGLE_SOURCE, STANDARD_LIBRARY, with_defaults
from ...data.origins.packages import SCHEME
from .finding import Start, find_start

log = logging.getLogger(__name__)

OF_ONE_PROCESS = {"run.dir", "run.dry", "run.max_hours", "run.stop_at_step", "train.profile", "train.profile_step"}
OF_ONE_RANK_COUNT = {"train.micro_batch_size", "parallel.sequence", "parallel.experts"}
# `resolve` reads these from the checkpoint.
BEGINNING = {"run.init_from", "run.init_step", "run.branch_from", "run.branch_step"}
CHOSEN_BY_DEFAULT = {"train.micro_batch_size", "train.recompute", "train.fused", "train.compile", "train.cuda_graph"}
SOURCE_OPTIONS = ("subset", "split", "max_tokens")  # These describe one path, and mean nothing for another.
PATH_NAMES = ("path", "validation_path", "tokenizer", "chat_template", "tasks", "teacher")
MAPPINGS = [name for name, key in RUN_KEYS.items() if key.default == {}]  # The user names the keys below these.
CLASS_KEYS = ("model.mixers", "model.feed_forward", "objective.kind", "optimizer.kind", "callbacks.classes")

Settings = dict[str, Any]  # by dotted key
Values = dict[str, Any]  # nested by section


def inherit(values: Values, given: Collection[str], ranks: int) -> Values:
    """Returns a command's values, with the stored value for each key that the command has not `given`."""
    folder, parent = (x if isinstance(x, str) else None for x in (values["run"]["dir"], values["run"]["branch_from"]))
    start = find_start(folder, parent, values["run"]["branch_step"])
    stored = _of_checkpoint(start, ranks) if start else _of_unsaved_run(folder, given)
    for key in MAPPINGS:
        section, name = key.split(".")
        if key in given and not values[section].get(name):  # The command has emptied it, with {}, null or ~.
            values = values | {section: values[section] | {name: {}}}
            stored = {inner: value for inner, value in stored.items() if not inner.startswith(f"{key}.")}
    if stored and isinstance(values["data"]["sources"], dict):
        stored = _with_inherited_data(stored, values["data"], given, may_change=start is None or start.is_parent)
    own = dict(settings_in(values))
    stored = _without(stored, _options_of_replaced_plugins(stored, own, given))
    excluded = {*given, *OF_ONE_PROCESS, *(key for key, plain in ALTERNATIVES.items() if plain in given)}
    inherited = {
        key: value
        for key, value in stored.items()
        if find_key(key) and key not in excluded and value not in ({}, own.get(key, _unset(key)))
    }
    if source := (start.run if start else folder and user_path(folder, "run.dir")):
        refuse_code_inside(_import_paths(inherited), source)
    if inherited:
        log.info("Stored:   %s", " ".join(f"{key}={as_typed(value)}" for key, value in inherited.items()))
    merged = own | inherited
    if start and start.is_parent:
        merged["run.branch_step"] = start.manifest.step  # A parent that is still running must not move the start.
    in_stored_order = {key: merged[key] for key in stored if key in merged}  # A mixture depends on its sources' order.
    return nested(in_stored_order | merged)


def with_paths_found(values: Values, start: Start) -> Values:
    """Rewrites the paths in a checkpoint's config so that they hold from this working folder, also after a move."""

    def found(value: Any) -> Any:
        if not isinstance(value, str):
            return [found(item) for item in value] if isinstance(value, list) else value
        if value.startswith(SCHEME):
            return value if value == SCHEME else SCHEME + found(value.removeprefix(SCHEME))
        place = start.find(value)
        return value if place == os.path.abspath(value) else place

    return nested({key: found(value) if is_path(key) else value for key, value in settings_in(values)})


def is_path(key: str) -> bool:
    """Tells whether a key's value may name a file that the run reads."""
    return key.rpartition(".")[2] in PATH_NAMES or key.startswith(SETS)


def _unset(key: str) -> Any:
    """Returns the stored value that says nothing. For a plug-in's option, null may differ from the default."""
    return {} if key.startswith(PLUGIN_OPTIONS) else None


def _import_paths(settings: Settings) -> list[str]:
    values = (settings.get(key) for key in CLASS_KEYS)
    return [str(name) for x in values for name in (x if isinstance(x, list) else [x]) if "." in str(name)]


def _of_checkpoint(start: Start, ranks: int) -> Settings:
    """Reads the settings from a checkpoint, and not from config.yaml, so that a failed attempt passes none on."""
    saved = start.manifest
    values = with_paths_found(saved.asked or saved.config, start)
    settings = _without(dict(settings_in(values)) if saved.asked else _as_asked(values), BEGINNING)
    # What a count of tokens came to depends on where the run began, which only the resolved config reflects.
    settings |= {key: value for key, value in settings_in(saved.config) if key in ALTERNATIVES.values()}
    if saved.ranks != ranks:
        settings = _without(settings, OF_ONE_RANK_COUNT)
    return _without(settings, {"run.skip_steps"}) if start.is_parent else settings


def _of_unsaved_run(folder: str | None, given: Collection[str]) -> Settings:
    """Reads the config.yaml of a run that stopped before its first save, unless the command describes a new run."""
    if folder is None:
        return {}
    run = user_path(folder, "run.dir")
    if (run / BRANCH).is_file():
        is_new = "run.branch_from" in given or "run.init_from" in given
    else:
        is_new = any(key.partition(".")[0] in ("model", "data", "experiment") for key in given)
    values = {} if is_new else _read_config(run)
    if not values or ("run.init_from" in given and not values["run"]["init_from"]):
        return {}
    cwd = os.fsdecode((run / CWD).read_bytes()) if (run / CWD).is_file() else None
    values["run"]["dir"] = values["run"]["dir"] or folder
    unsaved = Start(run.absolute(), Manifest(0, 0, 1, values, corpus="", tokenizer="", files={}, cwd=cwd))
    settings = dict(settings_in(with_paths_found(nested(_as_asked(values)), unsaved)))
    settings |= {f"run.{key}": unsaved.began_from(key, None) for key in ("init_from", "branch_from")}
    return _without(settings, {"checkpoint.enabled", *(["run.init_step"] if "run.init_from" in given else [])})


def _read_config(run: Path) -> Values:
    if not (run / CONFIG).is_file() or not (run / LOCK).exists():
        return {}
    try:
        return with_defaults(yaml.safe_load((run / CONFIG).read_bytes()))
    except (yaml.YAMLError, AttributeError, TypeError):
        raise RunError(
            f"{run / CONFIG} is damaged, and there is no checkpoint. Give the run's whole command."
        ) from None


def _as_asked(resolved: Values) -> Settings:
    """Removes from a resolved config what the run probably chose by itself."""
    settings = _without(dict(settings_in(resolved)), CHOSEN_BY_DEFAULT)
    origin, parent = settings.get("run.init_from"), settings.get("run.branch_from")
    suppliers = (origin, f"{origin}/{TOKENIZER}", f"{parent}/{TOKENIZER}")
    if settings.get("data.tokenizer") in suppliers:  # The export or the parent may be gone.
        settings.pop("data.tokenizer", None)
    return settings


def _options_of_replaced_plugins(stored: Settings, own: Settings, given: Collection[str]) -> list[str]:
    """Lists the stored options of a section in which the command names none of the stored classes."""
    sections = []
    for key in ("objective.kind", "optimizer.kind", "callbacks.classes"):
        then, now = (x if isinstance(x, list) else [x] for x in (stored.get(key), own.get(key)))
        if key in given and not any(name in now for name in then):
            sections.append(key.partition(".")[0] + ".options.")
    return [key for key in stored if key.startswith(tuple(sections))]


def _with_inherited_data(stored: Settings, own: Values, given: Collection[str], may_change: bool) -> Settings:
    """Keeps those of the stored data sources that go with the command's own.

    A new branch `may_change` its data, so its sources join the stored ones. A resumed run must keep its tokens, so new
    names or paths can only describe the same data again.
    """
    data = nested(stored)["data"]
    sources, named = dict(data.get("sources") or {}), own["sources"]
    single = {key: data[key] for key in ("path", *SOURCE_OPTIONS) if key in data}
    dropped: Collection[str] = ()
    if own["path"] is not None:
        sources = {}
        if may_change and not _is_same_path(own["path"], single.get("path")):
            dropped = (*SOURCE_OPTIONS, "text_column")
    elif named:
        dropped = ("path", *SOURCE_OPTIONS)
        if may_change and not sources and "data.path" not in given and not data.get("recall_pairs"):
            sources = {SINGLE_SOURCE: single | {"path": single.get("path") or STANDARD_LIBRARY}}
        if may_change:
            sources = _joined(sources, named)
        elif all(source is None or name in sources for name, source in named.items()):
            sources = {name: source for name, source in sources.items() if named.get(name, source) is not None}
        else:
            sources = {}
    others = {key: value for key, value in stored.items() if not key.startswith(SOURCES)}
    return _without(others, [f"data.{key}" for key in dropped]) | dict(settings_in(sources, SOURCES))


def _joined(sources: Values, named: Values) -> Values:
    """Returns what a branch keeps of its parent's sources, given those that its command names."""
    kept = dict(sources)
    for name, source in named.items():
        if source is None:
            if kept.pop(name, None) is None:
                raise ConfigError(f"The parent has no source {name} to remove. Its sources are {', '.join(sources)}.")
        elif isinstance(source, dict) and (path := source.get("path")):
            twin = next((other for other in kept if _is_same_path(path, kept[other].get("path"))), None)
            if name in kept and twin != name:
                kept[name] = {key: value for key, value in kept[name].items() if key == "weight"}
            elif twin and twin not in named and all(source.get(key) is None for key in SOURCE_OPTIONS):
                kept = {name if other == twin else other: value for other, value in kept.items()}  # It is renamed.
    return kept


def _is_same_path(a: Any, b: Any) -> bool:
    return len({os.path.realpath(os.path.expanduser(str(path).replace("\0", ""))) for path in (a, b)}) == 1


def _without(settings: Settings, keys: Collection[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}
