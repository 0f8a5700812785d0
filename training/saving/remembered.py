"""The settings that a run folder lends to a command that resumes it."""

import glob
import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from ...common.paths import user_path
from ...configs.keys import SETS, SOURCES, as_typed, find_key
from ...configs.load import nested, settings_in
from ...configs.schema import with_defaults
from ...data.origins.packages import SCHEME
from ..errors import RunError
from .run_folder import CONFIG, LOCK, TOKENIZER
from .start import find_start

log = logging.getLogger(__name__)

OF_ONE_PROCESS = {"run.dir", "run.dry", "run.max_hours", "run.stop_at_step", "train.profile", "train.profile_step"}
OF_ONE_BRANCH = {"run.branch_from", "run.branch_step", "run.skip_steps"}
OF_ONE_RANK_COUNT = {"train.micro_batch_size", "parallel.sequence"}
CHOSEN_BY_DEFAULT = {"train.micro_batch_size", "train.recompute", "train.compile", "train.cuda_graph"}
OF_ONE_SOURCE = {"data.path", "data.subset", "data.split", "data.max_tokens"}
PATH_NAMES = ("path", "validation_path", "tokenizer", "init_from", "branch_from", "chat_template", "tasks")

Settings = dict[str, Any]  # by dotted key


def inherit(values: dict[str, Any], given: Collection[str], ranks: int) -> dict[str, Any]:
    """A command's nested values, in which each key that it has not `given` has the value of the run in `run.dir`.

    Until a branch has a checkpoint, those are its parent's.
    """
    own = dict(settings_in(values))
    stored = _without_replaced_text(_stored(values["run"], given, ranks), own, given)
    lent = {
        key: value
        for key, value in stored.items()
        if find_key(key) and key not in given and key not in OF_ONE_PROCESS and value not in ({}, own.get(key))
    }
    if lent:
        log.info("Stored:   %s", " ".join(f"{key}={as_typed(value)}" for key, value in lent.items()))
    merged = own | lent
    in_stored_order = {key: merged[key] for key in stored if key in merged}  # that of the sources is part of a mixture
    return nested(in_stored_order | merged)


def as_seen_from_here(values: dict[str, Any], cwd: str | None) -> dict[str, Any]:
    """A stored config's nested values, whose relative paths started from `cwd`."""
    if cwd is None or cwd == os.getcwd():
        return values
    return nested({key: _as_seen_from(cwd, key, value) for key, value in settings_in(values)})


def _stored(run: dict[str, Any], given: Collection[str], ranks: int) -> Settings:
    """The settings of the newest checkpoint, so that those of an attempt that failed are not passed on."""
    folder, parent = (run[key] if isinstance(run[key], str) else None for key in ("dir", "branch_from"))
    start = find_start(folder, parent, run["branch_step"])
    if start is None:
        describes_a_run = any(key.partition(".")[0] in ("model", "data", "experiment") for key in given)
        if folder is None or describes_a_run:
            return {}
        return _without(_as_asked(_read_config(user_path(folder, "run.dir"))), {"checkpoint.enabled"})
    saved = start.manifest
    values = as_seen_from_here(saved.asked or saved.config, saved.cwd)
    settings = dict(settings_in(values)) if saved.asked else _as_asked(values)
    if saved.ranks != ranks:
        settings = _without(settings, OF_ONE_RANK_COUNT)
    if start.is_parent:
        names_other_text = "data.path" in given
        settings = _without(
            settings, OF_ONE_BRANCH | (OF_ONE_SOURCE | {"data.text_column"} if names_other_text else set())
        )
    return settings


def _read_config(run: Path) -> dict[str, Any]:
    if not (run / CONFIG).is_file() or not (run / LOCK).exists():
        return {}
    try:
        return with_defaults(yaml.safe_load((run / CONFIG).read_bytes()))
    except (yaml.YAMLError, AttributeError, TypeError):
        raise RunError(
            f"{run / CONFIG} is damaged, and there is no checkpoint. Give the run's whole command."
        ) from None


def _as_asked(resolved: dict[str, Any]) -> Settings:
    """A resolved config, without what the run probably chose by itself."""
    settings = _without(dict(settings_in(resolved)), CHOSEN_BY_DEFAULT)
    lenders = (settings.get("run.init_from"), f"{settings.get('run.branch_from')}/{TOKENIZER}")
    if settings.get("data.tokenizer") in lenders:  # the export or the parent may be gone
        settings.pop("data.tokenizer", None)
    return settings


def _without_replaced_text(stored: Settings, own: Settings, given: Collection[str]) -> Settings:
    """Leaves out the stored sources if the command names its text in another way."""
    their_sources = {key for key in stored if key.startswith(SOURCES)}
    if own["data.path"] is not None:
        return _without(stored, their_sources)
    if any(key.startswith(SOURCES) and key not in stored for key in given):
        return _without(stored, their_sources | OF_ONE_SOURCE)
    return stored


def _as_seen_from(cwd: str, key: str, value: Any) -> Any:
    """A relative path as it was meant there. A hub name, which names no file there, stays as it is."""
    if key.rpartition(".")[2] not in PATH_NAMES and not key.startswith(SETS):
        return value
    if not isinstance(value, str):
        return [_as_seen_from(cwd, key, item) for item in value] if isinstance(value, list) else value
    if value.startswith(SCHEME) and value != SCHEME:
        return SCHEME + _as_seen_from(cwd, key, value.removeprefix(SCHEME))
    is_there = Path(cwd, value).exists() or glob.glob(value, root_dir=cwd, recursive=True)
    return os.path.join(cwd, value) if is_there else value


def _without(settings: Settings, keys: Collection[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}
