"""Scores every kept checkpoint of a run, for `tnl eval step=all`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...artifacts.checkpoint.folder import read_manifest
from ...artifacts.checkpoint.reading import find_checkpoint, steps_with_weights
from ...common.paths import user_path
from ..options import EvalOptions
from ..reports.series import write_series
from .evaluation import evaluate
from .harness import named_scores


def evaluate_series(options: EvalOptions, out: Path) -> dict[str, Any]:
    """Scores each checkpoint into a folder of its own under `out`, and after each writes the series so far."""
    run = user_path(options.model, "model")
    series: dict[str, Any] = {"model": options.model, "points": []}
    for step in steps_with_weights(run):
        tokens = read_manifest(find_checkpoint(run, step)).tokens
        results = evaluate(replace(options, step=step), out / f"step_{step}")
        series["points"].append({"step": step, "tokens": tokens, "scores": _headline_scores(results)})
        write_series(series, out)
    return series


def _headline_scores(results: dict[str, Any]) -> dict[str, float]:
    scores = {f"{score['data']}/loss": score["loss"] for score in results["perplexity"]}
    for part in ("passkey", "needle"):
        if cells := results[part]:
            scores[f"{part}/accuracy"] = sum(cell["accuracy"] for cell in cells) / len(cells)
    return scores | named_scores(results["tasks"])
