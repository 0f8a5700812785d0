"""Scores every kept checkpoint of a run, for `tnl eval step=all`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...artifacts.checkpoint.folder import read_manifest
from ...artifacts.checkpoint.reading import find_checkpoint, steps_with_weights
from ...common import markdown
from ...common.figures import panels, series_style
from ...common.files import write_json, writing_together
from ...common.paths import user_path
from ..options import EvalOptions
from ..reports.scores import named_scores
from .evaluation import evaluate

SERIES = "series.json"


def evaluate_series(options: EvalOptions, out: Path) -> dict[str, Any]:
    """Scores each checkpoint into a folder of its own under `out`, and after each writes the series so far."""
    run = user_path(options.model, "model")
    series: dict[str, Any] = {"model": options.model, "points": []}
    for step in steps_with_weights(run):
        tokens = read_manifest(find_checkpoint(run, step)).tokens
        results = evaluate(replace(options, step=step), out / f"step_{step}")
        series["points"].append({"step": step, "tokens": tokens, "scores": _headline_scores(results)})
        _write_series(series, out)
    return series


def _headline_scores(results: dict[str, Any]) -> dict[str, float]:
    scores = {f"{score['data']}/loss": score["loss"] for score in results["perplexity"]}
    scores |= {f"{row['data']}/context_gain": row["gain"] for row in results["context"]}  # The longest range is last.
    if cells := results["ruler"]:
        scores["ruler/accuracy"] = sum(cell["score"] for cell in cells) / len(cells)
    for part in ("passkey", "needle", "unseen_needle"):
        if cells := results[part]:
            scores[f"{part}/accuracy"] = sum(cell["accuracy"] for cell in cells) / len(cells)
    return scores | named_scores(results["tasks"])


def _write_series(series: dict[str, Any], out: Path) -> None:
    """Writes `series.json`, `series.md` and `series.png`, which has a panel for each metric."""
    with writing_together({out / "series.md": series_table(series)}):
        write_json(out / SERIES, series)

    points = series["points"]
    parts = {name: name.rpartition("/")[::2] for name in points[0]["scores"]}  # what was scored, and by which metric
    subjects = list(dict.fromkeys(subject for subject, _ in parts.values()))
    metrics = list(dict.fromkeys(metric for _, metric in parts.values()))
    with panels(out / "series.png", max(1, len(metrics)), series["model"]) as axes:
        for name, (subject, metric) in parts.items():
            axis = axes[metrics.index(metric)]
            tokens, scores = zip(*((point["tokens"], point["scores"][name]) for point in points))
            axis.plot(tokens, scores, label=subject, **series_style(subjects.index(subject)))
            axis.set(title=metric, xlabel="Tokens")


def series_table(series: dict[str, Any]) -> str:
    names = list(series["points"][0]["scores"])
    rows = [
        [f"{point['step']:,}", f"{point['tokens']:,}", *(f"{point['scores'][name]:.4f}" for name in names)]
        for point in series["points"]
    ]
    return markdown.table(["Step", "Tokens", *names], rows, text_columns=0)
