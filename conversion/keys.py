"""Sorts the arguments of a conversion that are keys of `tnl train` by the runs that they are for."""

from collections.abc import Sequence
from typing import Any

from ..common.errors import ConfigError
from ..common.options import OnResume
from ..configs.counts import ALTERNATIVES
from ..configs.keys import find_key
from ..model.architecture import KERNEL_OPTIONS
from .options import RUNS

OWN_KEYS = (
    "run.init_from", "run.init_step", "run.branch_from", "run.branch_step", "run.stop_at_step", "checkpoint.enabled",
    "data.tokenizer", "data.end_token", "data.recall_pairs", "experiment", "objective.options.layers",
)  # fmt: skip
OF_ONE_RUN = ("train.tokens", "objective.kind")
OF_SHORT_RUNS = ("train.seq_len", "train.batch_size", "train.micro_batch_size")  # The long run has its own.
OF_ALL_RUNS = ("run.dir", "run.dry", "run.max_hours")

Keys = dict[str, Any]  # values as they are typed, by dotted key


class TypedKeys:
    """The `key=value` arguments for the runs: those that are `shared`, and each run's `own`, without their prefix."""

    def __init__(self, words: Sequence[str]) -> None:
        self.shared: Keys = {}
        self.own: dict[str, Keys] = {run: {} for run in RUNS}
        for word in words:
            typed, _, value = word.lstrip("+").partition("=")
            run, _, key = typed.partition(".")
            if run not in RUNS:
                run, key = "", typed
            _check_key(run, key, typed)
            (self.own[run] if run else self.shared)[key] = value
        self.of_conversion = {key: x for key, x in self.shared.items() if key in OF_ALL_RUNS}
        self.of_student = {key: x for key, x in self.shared.items() if _is_of_student(key)}

    def of_run(self, run: str) -> Keys:
        """Returns the keys for one run, where its own override the shared ones."""
        others = {*self.of_conversion, *self.of_student, *(OF_SHORT_RUNS if run == "long" else ())}
        return overridden({key: x for key, x in self.shared.items() if key not in others}, self.own[run])


def as_words(keys: Keys) -> list[str]:
    return [f"{key}={value}" for key, value in keys.items()]


def _check_key(run: str, key: str, typed: str) -> None:
    if key in OWN_KEYS or (run, key) in (("align", "objective.kind"), ("long", "train.seq_len")):
        advice = "Set context instead." if key == "train.seq_len" else "Leave it out."
        raise ConfigError(f"A conversion sets {typed} by itself. {advice}")
    if not run and key in OF_ONE_RUN:
        whole = ", or tokens for all runs together" if key == "train.tokens" else ""
        raise ConfigError(f"{key} differs between the runs. Set it for one, as in distill.{key}{whole}.")
    if run and (key in OF_ALL_RUNS or key == "model" or (_is_of_student(key) and run != "long")):
        raise ConfigError(f"{key} belongs to the whole conversion. Set it without the prefix {run}.")


def overridden(keys: Keys, by: Keys) -> Keys:
    """Merges two sets of keys. A key also displaces another that says the same in other units, or names other text."""
    displaced = {other for pair in ALTERNATIVES.items() if by.keys() & pair for other in pair}
    if by.keys() & {"data", "data.path"}:
        displaced |= {key for key in keys if key.startswith("data.sources.")}
        displaced |= {"data", "data.path", "data.subset", "data.split", "data.max_tokens", "data.text_column"}
    elif any(key.startswith("data.sources.") for key in by):
        displaced |= {"data", "data.path", "data.subset", "data.split", "data.max_tokens"}
    return {key: value for key, value in keys.items() if key not in displaced} | by


def size_or(typed: str | None, default: int) -> int:
    """Reads a size that a default depends on. Composing the config refuses any value that this passes over."""
    return int(typed) if typed and typed.isdecimal() and int(typed) > 0 else default


def _is_of_student(key: str) -> bool:
    return key.startswith("model.") and key.removeprefix("model.") not in KERNEL_OPTIONS


def changes_the_result(key: str) -> bool:
    """Tells whether a run's weights depend on a key by more than rounding."""
    declared = find_key(key)  # A preset has no declaration.
    is_of_resources = key == "objective.options.shard_teacher" or key.startswith("parallel.")
    return not is_of_resources and (
        not declared or key in ALTERNATIVES or declared.option.on_resume is not OnResume.FREE
    )
