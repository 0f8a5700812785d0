"""The tables and the figure of a comparison."""

from pathlib import Path
from typing import Any

from matplotlib.ticker import EngFormatter

from ...common import markdown
from ...common.figures import panels, series_style
from ...common.files import json_text, writing_together
from .scores import draw_positions

AXES = {"tokens": "Tokens", "seconds": "Seconds of training steps"}
DIFFERENT_TEXTS = "These runs validated on different texts, so their losses do not rank them."


def write_report(results: dict[str, Any], out: Path) -> None:
    """Writes `compare.json`, `compare.md` and `compare.png`."""
    runs = results["runs"]
    tables = [_ends_table(runs)]
    if not results["is_one_text"]:
        tables.append(f"{DIFFERENT_TEXTS}\n")
    if results["best"]:
        tables.append(_choices_table(runs, results["best"]))
    tables += [_needs_table(runs, index, loss) for index, loss in enumerate(results.get("losses", []))]
    with writing_together({out / "compare.json": json_text(results), out / "compare.md": "\n".join(tables)}):
        _draw(runs, out / "compare.png")


def write_positions(results: dict[str, Any], out: Path) -> None:
    """Writes `compare.json`, `compare.md` and `compare.png` for losses by position."""
    scores = results["scores"]
    labels = [score["label"] for score in scores]
    losses = [{bucket["first"]: f"{bucket['loss']:.4f}" for bucket in score["by_position"]} for score in scores]
    rows = [[f"{first:,}", *(own.get(first, "") for own in losses)] for first in sorted(set().union(*losses))]
    table = markdown.table(["Tokens of context, from", *labels], rows, text_columns=0)
    with (
        writing_together({out / "compare.json": json_text(results), out / "compare.md": table}),
        panels(out / "compare.png", 1, "Each point is a mean over the positions since the one before") as [axis],
    ):
        draw_positions(axis, scores, labels)


def _ends_table(runs: list[dict[str, Any]]) -> str:
    """Tabulates where each curve ends."""
    header = ["Run", "Seeds", "Tokens", "Seconds", "Loss", "Range"]
    rows = []
    for run in runs:
        end = run["curve"][-1]
        spread = f"{end['least']:.4f}-{end['most']:.4f}" if len(run["seeds"]) > 1 else ""
        figures = [f"{end['tokens']:,}", f"{end['seconds']:,.0f}", f"{end['mean']:.4f}"]
        rows.append([run["label"], str(len(set(run["seeds"]))), *figures, spread])
    if any("accuracy" in run for run in runs):
        header.append("Accuracy")
        for row, run in zip(rows, runs):
            row.append(f"{run['accuracy']:.1%}" if "accuracy" in run else "")
    return markdown.table(header, rows)


def _needs_table(runs: list[dict[str, Any]], index: int, loss: float) -> str:
    """Tabulates what each run needed to reach one loss, and its seconds as a fraction of the slowest's."""
    needs = [run["needed"][index] for run in runs]
    slowest = max((need["seconds"] for need in needs if need), default=0)

    def cells(need: dict[str, Any] | None) -> list[str]:
        if need is None:
            return ["not reached", "", ""]
        share = f"{need['seconds'] / slowest:.0%}" if slowest else ""
        prefix = "at most " if need["is_bound"] else ""
        return [prefix + text for text in (f"{need['tokens']:,}", f"{need['seconds']:,.1f}", share)]

    rows = [[run["label"], *cells(need)] for run, need in zip(runs, needs)]
    return markdown.table([f"To a loss of {loss:.4f}", "Tokens", "Seconds", "Of the slowest"], rows)


def _choices_table(runs: list[dict[str, Any]], key: str) -> str:
    """Tabulates each run's loss at each value of `key`, with the chosen one in bold."""
    values = sorted({value for run in runs for value in run["tried"]}, key=_numbers_first)

    def cell(run: dict[str, Any], value: str) -> str:
        if value not in run["tried"]:
            return ""
        text = "unfinished" if run["tried"][value] is None else f"{run['tried'][value]:.4f}"
        return markdown.bold(text) if value == run["chosen"] else text

    rows = [[run["label"], *(cell(run, value) for value in values)] for run in runs]
    return markdown.table([f"Loss at {key} =", *values], rows)


def _numbers_first(value: str) -> tuple[float, str]:
    try:
        return float(value), value
    except ValueError:
        return float("inf"), value


def _draw(runs: list[dict[str, Any]], path: Path) -> None:
    with panels(path, 2, "Means over seeds, with their range shaded") as axes:
        for axis, (key, name) in zip(axes, AXES.items()):
            for index, run in enumerate(runs):
                curve = {field: [point[field] for point in run["curve"]] for field in run["curve"][0]}
                style = series_style(index)
                axis.plot(curve[key], curve["mean"], label=run["label"], **style)
                axis.fill_between(curve[key], curve["least"], curve["most"], color=style["color"], alpha=0.2, lw=0)
            axis.set(xlabel=name, xlim=(0, None))
        axes[0].set_ylabel("Validation loss")
        axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
