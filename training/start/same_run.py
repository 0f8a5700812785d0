"""Checks that a config can continue from a checkpoint, either as the same run or as a branch of it."""

from pathlib import Path

from ...artifacts.checkpoint.folder import Manifest
from ...common.errors import RunError
from ...common.options import OnResume
from ...configs.keys import RUN_KEYS
from ...configs.schema import Config
from ...model.stack import changed_options
from ..feeding.text import TokenSource
from ..hardware import DTYPES
from .earlier_targets import has_earlier_targets
from .finding import Start


def check_same_run(run: Path, saved: Manifest, config: Config, mixture: TokenSource) -> None:
    """Refuses a checkpoint whose model, optimizer or data is not this config's."""
    keys = _keys_that(OnResume.REFUSED, OnResume.IN_BRANCH)
    if is_cut_into_rows(saved):
        keys.append("train.seq_len")
    changes = _incompatibilities(saved, config, mixture, keys)
    is_other_corpus = saved.corpus != mixture.fingerprint and not has_earlier_targets(Start(run, saved), config)
    if saved.tokenizer == mixture.tokenizer_fingerprint and is_other_corpus:
        data = saved.config["data"]
        key = "sources" if data["sources"] else "path"
        changes.append(f"the corpus has other tokens or weights (data.{key} was {data[key] or 'not set'})")
    if changes:
        can_branch = not _incompatibilities(saved, config, mixture, _keys_that(OnResume.REFUSED))
        raise RunError(
            f"{run} holds another run: {'; '.join(changes)}. Restore those settings to resume it, or set a new run.dir."
            + (f" With run.branch_from={run}, the new run continues this one." if can_branch else "")
        )


def check_branch(parent: Path, saved: Manifest, config: Config, mixture: TokenSource) -> None:
    """Refuses a branch that does not fit the checkpoint. It may use any data that has the same tokenizer."""
    if changes := _incompatibilities(saved, config, mixture, _keys_that(OnResume.REFUSED)):
        raise RunError(
            f"This cannot be a branch of {parent}: {'; '.join(changes)}. Leave those settings out. "
            "To keep only the weights, start from them with run.init_from."
        )


def is_cut_into_rows(saved: Manifest) -> bool:
    """Tells whether a checkpoint's rows are shuffled or packed, so that their order depends on their length."""
    return bool(saved.config["data"]["shuffle_rows"] or saved.origin.get("by_rows")) or saved.chat is not None


def changed_settings(saved: Manifest, config: Config) -> list[str]:
    """Describes the changed settings that a resumed run or a branch has accepted, but that alter its result."""
    return _changes(saved, config, _keys_that(OnResume.WARNS, OnResume.IN_BRANCH))


def _incompatibilities(saved: Manifest, config: Config, mixture: TokenSource, keys: list[str]) -> list[str]:
    """Describes any changes to `keys`, to the weights' dtype and to the tokenizer."""
    if DTYPES[saved.config["train"]["precision"]] != DTYPES[config.train.precision]:
        keys = [*keys, "train.precision"]
    changes = _changes(saved, config, keys)
    if saved.tokenizer != mixture.tokenizer_fingerprint:
        was = saved.config["data"]["tokenizer"] or "not set"
        changes.append(f"the tokenizer is not the same (data.tokenizer was {was})")
    return changes


def _keys_that(*on_resume: OnResume) -> list[str]:
    return [name for name, key in RUN_KEYS.items() if key.option.on_resume in on_resume]


def _changes(saved: Manifest, config: Config, keys: list[str]) -> list[str]:
    changes = []
    for key in keys:
        section, name = key.split(".")
        then = saved.config[section][name]
        now = getattr(getattr(config, section), name)
        if key == "model.options":
            changes += changed_options(then, config.model)
        elif then != now:
            changes.append(f"{key} was {then} and is now {now}")
    return changes
