"""Joins runs into curves of validation loss: seeds are averaged, and a swept setting is chosen."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from ..common.errors import ConfigError, RunError
from ..configs.keys import check_key
from ..configs.presets import preset_defaults
from .reports.comparison import DIFFERENT_TEXTS, write_report
from .runs import Run, Settings, flat_settings, identity, read_seeds

log = logging.getLogger(__name__)


class Point(NamedTuple):
    """One validation loss, summarised over the seeds of a run."""

    tokens: int
    seconds: float
    mean: float
    least: float
    most: float
    flops: float | None


@dataclass
class Group:
    """Runs that differ only in their seed."""

    settings: Settings
    runs: list[Run] = field(default_factory=list)
    tried: dict[str, float | None] = field(default_factory=dict)  # the loss at each value that it was chosen among


def compare(runs: list[Path], out: Path, best: str | None = None, losses: Sequence[float] = ()) -> None:
    """Writes `compare.json`, `.md` and `.png`. Of runs that differ only in the key `best`, the lowest loss stays.

    Each run gets the tokens, FLOPs and seconds that it needed for `losses`, by default the worst final one.
    """
    groups = [Group(settings, seeds) for settings, seeds in read_seeds(runs)]
    members = [run for group in groups for run in group.runs]
    check_one_tokenizer({str(run.path): run.tokenizer for run in members})
    is_one_text = len({run.held_out for run in members}) == 1
    if not is_one_text and (best or losses):
        raise RunError(f"{DIFFERENT_TEXTS} Leave out best and loss, or give the runs one data.validation_path.")
    if best is not None:
        _check_best(best, groups)
        groups = [_choose(candidates, best) for candidates in _differing_only_in(best, groups)]
    groups = _with_curves(groups)
    labels = _labels([{key: x for key, x in group.settings.items() if key != best} for group in groups])
    curves = [_curve(group.runs) for group in groups]
    if not losses and len(curves) > 1 and is_one_text:
        losses = [max(curve[-1].mean for curve in curves)]
    entries = [_entry(group, label, curve, best) for group, label, curve in zip(groups, labels, curves)]
    for entry, curve in zip(entries, curves):
        entry["needed"] = [_needed(curve, loss) for loss in losses]
    results = {"version": 1, "best": best, "losses": list(losses), "is_one_text": is_one_text, "runs": entries}
    write_report(results, [[run.training_losses for run in group.runs] for group in groups], out)


def check_one_tokenizer(tokenizers: dict[str, Any]) -> None:
    """Refuses to compare losses per token unless all folders, which are the keys, have the same tokenizer."""
    for first, other in pairwise(tokenizers):
        if tokenizers[other] != tokenizers[first]:
            raise RunError(
                f"{first} and {other} have different tokenizers, so their losses per token cannot be compared. "
                "Compare the bits per byte that `tnl eval data=...` gives for each."
            )


def _check_best(key: str, groups: list[Group]) -> None:
    shared = [name for name in groups[0].settings if name != "name" and all(name in other.settings for other in groups)]
    check_key(key, shared)
    if key not in shared:
        raise ConfigError(f"best={key} lies within a source. Set best=data.sources.")


def _entry(group: Group, label: str, curve: list[Point], best: str | None) -> dict[str, Any]:
    """Describes a group for `compare.json`."""
    entry: dict[str, Any] = {
        "label": label,
        "seeds": [run.seed for run in group.runs],
        "parameters": group.runs[0].parameters,
        "active_parameters": group.runs[0].active_parameters,
        "curve": [point._asdict() for point in curve],
        "tasks": _last_task_scores(group.runs),
    }
    if all(curve[-1].tokens in run.accuracies for run in group.runs):
        entry["accuracy"] = mean(run.accuracies[curve[-1].tokens] for run in group.runs)
    if best is not None:
        entry |= {"chosen": str(group.settings[best]), "tried": group.tried}
    return entry


def _last_task_scores(runs: list[Run]) -> dict[str, float]:
    """Averages the seeds' task scores at the last point where all have some, and adds that point's `tokens`."""
    if (tokens := max(set.intersection(*(set(run.tasks) for run in runs)), default=None)) is None:
        return {}
    names = [name for name in runs[0].tasks[tokens] if all(name in run.tasks[tokens] for run in runs)]
    return {"tokens": tokens} | {name: mean(run.tasks[tokens][name] for run in runs) for name in names}


def _needed(curve: list[Point], loss: float) -> dict[str, Any] | None:
    """Interpolates where a curve first falls to `loss`, or returns None if it never does.

    If the first validation is that low already, its tokens and seconds are only a bound.
    """
    index = next((index for index, point in enumerate(curve) if point.mean <= loss), None)
    if index is None:
        return None
    before, after = curve[max(index - 1, 0)], curve[index]
    share = (before.mean - loss) / (before.mean - after.mean) if index else 1.0
    return {
        "tokens": round(before.tokens + share * (after.tokens - before.tokens)),
        "seconds": before.seconds + share * (after.seconds - before.seconds),
        "flops": before.flops and after.flops and before.flops + share * (after.flops - before.flops),
        "is_bound": index == 0 and after.mean < loss,
    }


def _differing_only_in(key: str, groups: list[Group]) -> list[list[Group]]:
    """Sorts the groups into lists within which all settings but `key` agree."""
    families = defaultdict(list)
    for group in groups:
        families[identity(group.settings, ignored=key)].append(group)
    if len(families) == len(groups) and len({str(group.settings[key]) for group in groups}) > 1:
        others = [name for name in _varying([group.settings for group in groups]) if name != key]
        raise RunError(f"No two runs differ in {key} alone: {', '.join(others)} differ too. Leave best out.")
    return list(families.values())


def _varying(groups: list[Settings]) -> list[str]:
    """Returns the keys in which any group differs from the first."""
    return [key for key, value in groups[0].items() if any(other.get(key) != value for other in groups)]


def _with_curves(groups: list[Group]) -> list[Group]:
    """Leaves out the runs that never validated."""
    for group in groups:
        for run in group.runs:
            if not run.validations:
                log.warning("%s has no val_loss, and is left out.", run.path)
        group.runs = [run for run in group.runs if run.validations]
    if not any(group.runs for group in groups):
        raise RunError("No run has a val_loss yet. Train with validation.every set.")
    return [group for group in groups if group.runs]


def _choose(candidates: list[Group], key: str) -> Group:
    """Returns the candidate with the lowest loss, over the seeds that all have and where the longest run ended.

    A run that diverged or stopped before then loses.
    """
    seeds = set.intersection(*({run.seed for run in group.runs} for group in candidates))
    if not seeds:
        raise RunError(
            f"The {candidates[0].settings['name']} runs share no run.seed, so {key} cannot be chosen fairly."
        )
    contest = [[run for run in group.runs if run.seed in seeds] for group in candidates]
    end = max((tokens for runs in contest for run in runs for tokens in run.validations), default=0)
    losses = [mean(run.validations.get(end, (0, math.inf))[1] for run in runs) for runs in contest]
    winner = candidates[losses.index(min(losses))]
    for group, loss in zip(candidates, losses):
        winner.tried[str(group.settings[key])] = loss if loss < math.inf else None
    return winner


def _labels(groups: list[Settings]) -> list[str]:
    """Labels each run with its name and the settings in which it differs from both its namesakes and its preset."""
    presets = {name: flat_settings(preset_defaults(name)) for name in {group["name"] for group in groups}}
    labels = []
    for own in groups:
        name = own["name"]
        namesakes = [other for other in groups if other["name"] == name]
        keys = [key for key in _varying([own, *namesakes]) if own[key] != presets[name].get(key)]
        labels.append(" ".join([name, *(f"{_short(key, own)}={own[key]}" for key in keys)]))
    return labels


def _short(key: str, settings: Settings) -> str:
    """Drops the key's section, unless another section has a key of that name."""
    leaf = key.partition(".")[2]
    return key if sum(other.endswith(f".{leaf}") for other in settings) > 1 else leaf


def _curve(runs: list[Run]) -> list[Point]:
    """Makes a point at each token count where every seed was validated."""
    points = []
    for tokens in sorted(set.intersection(*(set(run.validations) for run in runs))):
        seconds, losses = zip(*(run.validations[tokens] for run in runs))
        flops = mean(run.flops[tokens] for run in runs) if all(tokens in run.flops for run in runs) else None
        points.append(Point(tokens, mean(seconds), mean(losses), min(losses), max(losses), flops))
    if not points:
        names = ", ".join(str(run.path) for run in runs)
        raise RunError(f"{names}: no step has a val_loss in each. Give them one validation.every.")
    end = max(max(run.validations) for run in runs)
    for run in runs:
        if max(run.validations) < end:
            log.warning("%s ends early, and so does the curve of its seeds.", run.path)
    return points
