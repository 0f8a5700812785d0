"""Validation loss of several runs against tokens and against time, with the spread over seeds."""

import json
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import yaml

from ..training.errors import RunError
from ..training.run_folder import CONFIG, METRICS, read_metrics
from .figures import markdown_table, panels, series_style

SECTIONS = ("model", "data", "train", "optimizer", "schedule", "parallel")  # runs that agree in these are seeds of one


class Point(NamedTuple):
    tokens: int
    seconds: float
    mean: float
    least: float
    most: float


def compare(runs: list[Path], out: Path) -> None:
    """Writes `compare.md` and `compare.png`."""
    groups: dict[str, list[Path]] = defaultdict(list)
    for run in runs:
        groups[json.dumps(_settings(run), sort_keys=True)].append(run)
    labels = _labels([json.loads(key) for key in groups])
    curves = {label: _curve(seeds) for label, seeds in zip(labels, groups.values())}
    rows = []
    for (label, curve), seeds in zip(curves.items(), groups.values()):
        end = curve[-1]
        spread = f"{end.least:.4f}-{end.most:.4f}" if len(seeds) > 1 else ""
        rows.append([label, str(len(seeds)), f"{end.tokens:,}", f"{end.seconds:,.0f}", f"{end.mean:.4f}", spread])
    out.mkdir(parents=True, exist_ok=True)
    (out / "compare.md").write_text(markdown_table(["Run", "Seeds", "Tokens", "Seconds", "Loss", "Range"], rows))
    with panels(out / "compare.png", 2, "Means over seeds, with their range shaded") as axes:
        for axis, key, name in zip(axes, ("tokens", "seconds"), ("Tokens", "Seconds of training steps")):
            for index, (label, curve) in enumerate(curves.items()):
                x, style = [getattr(point, key) for point in curve], series_style(index)
                axis.plot(x, [point.mean for point in curve], label=label, **style)
                band = ([point.least for point in curve], [point.most for point in curve])
                axis.fill_between(x, *band, color=style["color"], alpha=0.2, linewidth=0)
            axis.set_xlabel(name)
        axes[0].set_ylabel("Validation loss")


def _settings(run: Path) -> dict[str, Any]:
    if not (run / CONFIG).is_file() or not (run / METRICS).is_file():
        raise RunError(f"{run} has no {CONFIG} and {METRICS}. Name the folders of runs.")
    config = yaml.safe_load((run / CONFIG).read_text())
    values = {f"{section}.{key}": value for section in SECTIONS for key, value in config[section].items()}
    return values | {"name": config["run"]["name"]}


def _labels(groups: list[dict[str, Any]]) -> list[str]:
    """A run's name, and the settings in which it differs from others of that name."""
    labels = []
    for own in groups:
        namesakes = [other for other in groups if other["name"] == own["name"]]
        differing = [key for key in own if any(other.get(key) != own[key] for other in namesakes)]
        labels.append(" ".join([own["name"], *(f"{key.partition('.')[2]}={own[key]}" for key in differing)]))
    return labels


def _curve(seeds: list[Path]) -> list[Point]:
    """At the token counts where every seed was validated."""
    runs = [_validations(run) for run in seeds]
    points = []
    for tokens in sorted(set.intersection(*map(set, runs))):
        seconds, losses = zip(*(run[tokens] for run in runs))
        points.append(Point(tokens, mean(seconds), mean(losses), min(losses), max(losses)))
    if not points:
        raise RunError(
            f"{', '.join(map(str, seeds))}: no step has a val_loss in each. Train with validation.every set."
        )
    return points


def _validations(run: Path) -> dict[int, tuple[float, float]]:
    lines = read_metrics(run)
    elapsed = accumulate(line["seconds"] for line in lines)
    return {
        line["tokens"]: (t, line["val_loss"]) for line, t in zip(lines, elapsed) if line.get("val_loss") is not None
    }
