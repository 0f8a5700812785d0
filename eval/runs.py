"""Reads what a comparison needs from a run's folder: its settings, its compute and its scores."""

import json
import logging
import math
import os
import shlex
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import yaml

from ..artifacts.run_files import CONFIG, METRICS, TOKENIZER
from ..common.errors import RunError
from ..configs.schema import with_defaults
from ..data.tokenizer import Encoder

log = logging.getLogger(__name__)

# Runs that agree in these settings differ only in their seed.
SECTIONS = ("model", "data", "train", "objective", "optimizer", "schedule", "parallel")
HELD_OUT_KEYS = ("path", "sources", "subset", "split", "text_column", "max_tokens", "validation_fraction")
SIZE_METRICS = ("parameters", "active_parameters")

Settings = dict[str, Any]  # by keys such as optimizer.lr, and "name"


class Run(NamedTuple):
    path: Path
    seed: int
    validations: dict[int, tuple[float, float]]  # by tokens: the seconds so far, and the loss
    training_losses: dict[int, float]  # by tokens, at each step
    accuracies: dict[int, float]  # by tokens, in a run on associative recall
    tokenizer: str  # its fingerprint or, if the run's folder lacks it, its name
    held_out: str  # the settings that decide which text it validates on
    validation_tokens: int  # how much of that text
    flops: dict[int, float]  # by tokens, at each validation. Earlier releases logged neither these nor the parameters.
    parameters: int | None
    active_parameters: int | None
    tasks: dict[int, dict[str, float]]  # by tokens, the scores of `validation.tasks`
    final_tokens: int | None  # None until it has taken all of `train.steps`


Seeds = tuple[Settings, list[Run]]  # runs that differ only in their seed, and the settings that they share


def read_seeds(paths: list[Path]) -> list[Seeds]:
    """Reads each run once, however many paths lead to it, and joins those whose settings agree."""
    groups: dict[str, Seeds] = {}
    for path in dict.fromkeys(Path(os.path.realpath(path)) for path in paths):
        settings, run = read_run(path)
        groups.setdefault(identity(settings), (settings, []))[1].append(run)
    return list(groups.values())


def identity(settings: Settings, ignored: str | None = None) -> str:
    """Returns a text that is the same for all settings that agree in every key but `ignored`."""
    return json.dumps(settings | {str(ignored): None}, sort_keys=True, default=str)


def read_run(path: Path) -> tuple[Settings, Run]:
    if not (path / CONFIG).is_file() or not (path / METRICS).is_file():
        holds_runs = any(path.glob(f"*/{METRICS}"))
        advice = f"Name the runs in it: {shlex.quote(str(path))}/*" if holds_runs else "Name the folders of runs."
        raise RunError(f"{path} has no {CONFIG} and {METRICS}. {advice}")
    config = _read_config(path)
    settings = flat_settings(config) | {"name": config["run"]["name"]}
    lines = _read_steps(path)
    validated = [line for line in lines if _is_finite(line.get("val_loss"))]
    trained = [line for line in lines if _is_finite(line.get("tokens")) and _is_finite(line.get("loss"))]
    accuracies = {line["tokens"]: line["val_accuracy"] for line in validated if _is_finite(line.get("val_accuracy"))}
    data = config["data"]
    tokenizer = Encoder(str(path / TOKENIZER)).fingerprint if (path / TOKENIZER).is_dir() else str(data["tokenizer"])
    held_out = json.dumps(data["validation_path"] or [data[key] for key in HELD_OUT_KEYS], sort_keys=True)
    last = lines[-1] if lines else {}
    parameters, active = (last[key] if isinstance(last.get(key), int) else None for key in SIZE_METRICS)
    return settings, Run(
        path=path,
        seed=config["run"]["seed"],
        validations=_validations(lines),
        training_losses={line["tokens"]: line["loss"] for line in trained},
        accuracies=accuracies,
        tokenizer=tokenizer,
        held_out=held_out,
        validation_tokens=config["validation"]["tokens"],
        flops={line["tokens"]: line["flops"] for line in validated if _is_finite(line.get("flops"))},
        parameters=parameters,
        active_parameters=active or parameters,
        tasks={line["tokens"]: scores for line in lines if "tokens" in line and (scores := _task_scores(line))},
        final_tokens=last.get("tokens") if last.get("step") == config["train"]["steps"] else None,
    )


def _task_scores(line: dict[str, Any]) -> dict[str, float]:
    return {key.removeprefix("task/"): x for key, x in line.items() if key.startswith("task/") and _is_finite(x)}


def flat_settings(config: dict[str, Any]) -> Settings:
    settings = {f"{section}.{key}": value for section in SECTIONS for key, value in config[section].items()}
    return settings | {"run.init_from": config["run"]["init_from"]}


def _read_config(run: Path) -> dict[str, Any]:
    try:
        stored = yaml.safe_load((run / CONFIG).read_bytes())
        if isinstance(stored["run"]["name"], str) and isinstance(stored["run"]["seed"], int):
            return _with_plain_paths(with_defaults(stored))
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError):
        pass
    raise _damaged(run / CONFIG, "it is not the settings of a run")


def _with_plain_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Spells the paths of the data in one way, so that `./corpus/` and `corpus` count as the same text."""
    for keys in (config["data"], *config["data"]["sources"].values()):
        keys |= {key: os.path.normpath(keys[key]) for key in ("path", "validation_path") if keys.get(key)}
    return config


def _validations(lines: list[dict[str, Any]]) -> dict[int, tuple[float, float]]:
    """Returns the time and loss at each validation. The first step and damaged lines count as a median step."""
    typical = median(line["seconds"] for line in lines) if lines else 0.0
    seconds = [typical, *(now["seconds"] + typical * (now["step"] - last["step"] - 1) for last, now in pairwise(lines))]
    return {
        line["tokens"]: (elapsed, line["val_loss"])
        for line, elapsed in zip(lines, accumulate(seconds))
        if _is_finite(line.get("val_loss"))
    }


def _read_steps(run: Path) -> list[dict[str, Any]]:
    """Reads each step's metrics, and checks the numbers that a curve needs."""
    path = run / METRICS
    *whole_lines, _unfinished = path.read_bytes().split(b"\n")
    lines = [line for line in map(_parse_step, whole_lines) if line is not None]
    if unread := len(whole_lines) - len(lines):
        log.warning("%d line(s) of %s cannot be read. The curve lacks their losses.", unread, path)
    for line in lines:
        if "seconds" not in line:
            raise RunError(f"{path} does not record the seconds of each step. Leave that run out.")
        if not _is_finite(line["seconds"]) or not isinstance(line.get("val_loss"), int | float | None):
            raise _damaged(path, f"the seconds or the val_loss of step {line['step']} is no number")
        if line.get("val_loss") is not None and not _is_finite(line.get("tokens")):
            raise _damaged(path, f"step {line['step']} has no count of tokens")
    return lines


def _parse_step(line: bytes) -> dict[str, Any] | None:
    """Parses a line of metrics, or returns None if it is damaged. The line need not have a training loss."""
    try:
        metrics = json.loads(line)
        return metrics if isinstance(metrics["step"], int) else None
    except (ValueError, KeyError, TypeError):
        return None


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _damaged(path: Path, fault: str) -> RunError:
    return RunError(f"{path} is damaged: {fault}. Restore the file, or leave that run out.")
