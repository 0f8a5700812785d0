"""The tables and the figure of a comparison."""

from pathlib import Path
from typing import Any

from matplotlib.ticker import EngFormatter

from ...common import markdown
from ...common.figures import panels, series_style
from ...common.files import json_text, writing_together
from .scores import draw_positions

AXES = {"tokens": "Tokens", "flops": "Training FLOPs", "seconds": "Seconds of training steps"}
DIFFERENT_TEXTS = "These runs validated on different texts, so their losses do not rank them."
DIFFERENT_TOKENIZERS = "These models have different tokenizers, so their losses by position cannot be compared."
EARLY_SHARE = 0.05  # The y axis of the training loss is scaled without this first share of each run's steps.

TrainingLosses = list[list[dict[int, float]]]  # for each run of a comparison and each of its seeds, by tokens


def write_report(results: dict[str, Any], training: TrainingLosses, out: Path) -> None:
    """Writes `compare.json`, `compare.md` and `compare.png`. Only the figure has the training losses."""
    runs = results["runs"]
    tables = [_ends_table(runs)]
    if not results["is_one_text"]:
        tables.append(f"{DIFFERENT_TEXTS}\n")
    if any(run["tasks"] for run in runs):
        tables.append(_scores_table("Task", {run["label"]: run["tasks"] for run in runs}))
    if results["best"]:
        tables.append(_choices_table(runs, results["best"]))
    tables += [_needs_table(runs, index, loss) for index, loss in enumerate(results.get("losses", []))]
    with writing_together({out / "compare.json": json_text(results), out / "compare.md": "\n".join(tables)}):
        _draw(runs, training, out / "compare.png")


def write_scored_models(results: dict[str, Any], out: Path) -> None:
    """Writes `compare.json` and `compare.md` for folders of `tnl eval`, and `compare.png` of any losses by position."""
    scores = results["scores"]
    labels = [score["label"] for score in scores]
    tables = [_scores_table("Score", results["models"])]
    if scores:
        losses = [{bucket["first"]: f"{bucket['loss']:.4f}" for bucket in score["by_position"]} for score in scores]
        rows = [[f"{first:,}", *(own.get(first, "") for own in losses)] for first in sorted(set().union(*losses))]
        tables.append(markdown.table(["Tokens of context, from", *labels], rows, text_columns=0))
    if not results["is_one_tokenizer"]:
        tables.append(f"{DIFFERENT_TOKENIZERS}\n")
    with writing_together({out / "compare.json": json_text(results), out / "compare.md": "\n".join(tables)}):
        if scores:
            with panels(out / "compare.png", 1, "Each point is a mean over the positions since the one before") as axes:
                draw_positions(axes[0], scores, labels)
        else:
            (out / "compare.png").unlink(missing_ok=True)  # It would show the comparison that was overwritten.


def _scores_table(corner: str, columns: dict[str, dict[str, float]]) -> str:
    """Tabulates scores, with a column for each model and a row for each name that any of them has."""

    def cell(score: float | None) -> str:
        return "" if score is None else f"{score:,}" if isinstance(score, int) else f"{score:.4f}"

    names = dict.fromkeys(name for scores in columns.values() for name in scores)
    rows = [[name, *(cell(scores.get(name)) for scores in columns.values())] for name in names]
    return markdown.table([corner, *columns], rows)


def _ends_table(runs: list[dict[str, Any]]) -> str:
    """Tabulates where each curve ends. A column that no run has a value for is left out."""
    rows = []
    for run in runs:
        end, total, active = run["curve"][-1], run["parameters"], run["active_parameters"]
        rows.append(
            {
                "Run": run["label"],
                "Seeds": str(len(set(run["seeds"]))),
                "Parameters": total and f"{total:,}",
                "Active": f"{active:,}" if active != total else None,
                "Tokens": f"{end['tokens']:,}",
                "FLOPs": end["flops"] and f"{end['flops']:.2e}",
                "Seconds": f"{end['seconds']:,.0f}",
                "Loss": f"{end['mean']:.4f}",
                "Range": f"{end['least']:.4f}-{end['most']:.4f}" if len(run["seeds"]) > 1 else "",
                "Accuracy": f"{run['accuracy']:.1%}" if "accuracy" in run else None,
            }
        )
    header = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    return markdown.table(header, [[row[name] or "" for name in header] for row in rows])


def _needs_table(runs: list[dict[str, Any]], index: int, loss: float) -> str:
    """Tabulates what each run needed to reach one loss, and its seconds as a fraction of the slowest's."""
    needs = [run["needed"][index] for run in runs]
    slowest = max((need["seconds"] for need in needs if need), default=0)
    has_flops = any(need and need["flops"] for need in needs)

    def cells(need: dict[str, Any] | None) -> list[str]:
        if need is None:
            return ["not reached", *[""] * (2 + has_flops)]
        flops = [f"{need['flops']:.2e}" if need["flops"] else ""] * has_flops
        share = f"{need['seconds'] / slowest:.0%}" if slowest else ""
        prefix = "at most " if need["is_bound"] else ""
        return [text and prefix + text for text in (f"{need['tokens']:,}", *flops, f"{need['seconds']:,.1f}", share)]

    rows = [[run["label"], *cells(need)] for run, need in zip(runs, needs)]
    header = [f"To a loss of {loss:.4f}", "Tokens", *["FLOPs"] * has_flops, "Seconds", "Of the slowest"]
    return markdown.table(header, rows)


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


def _draw(runs: list[dict[str, Any]], training: TrainingLosses, path: Path) -> None:
    known = {key: name for key, name in AXES.items() if all(x[key] is not None for run in runs for x in run["curve"])}
    has_training = any(losses for seeds in training for losses in seeds)
    caption = "Validation losses are means over seeds, with their range shaded"
    with panels(path, len(known) + has_training, caption) as axes:
        for axis, (key, name) in zip(axes, known.items()):
            for index, run in enumerate(runs):
                curve = {field: [point[field] for point in run["curve"]] for field in run["curve"][0]}
                style = series_style(index)
                axis.plot(curve[key], curve["mean"], label=run["label"], **style)
                axis.fill_between(curve[key], curve["least"], curve["most"], color=style["color"], alpha=0.2, lw=0)
            axis.set(xlabel=name, xlim=(0, None))
        axes[0].set_ylabel("Validation loss")
        axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
        if has_training:
            _draw_training(axes[-1], training)


def _draw_training(axis: Any, training: TrainingLosses) -> None:
    """Draws the loss of every step without smoothing, on a scale that the first steps' high losses do not flatten."""
    later: list[float] = []
    for index, seeds in enumerate(training):
        for by_tokens in seeds:
            losses = list(by_tokens.values())
            axis.plot(list(by_tokens), losses, **series_style(index) | {"marker": "", "lw": 0.6})
            later += losses[int(EARLY_SHARE * len(losses)) :]
    low, high = min(later), max(later)
    margin = 0.05 * (high - low or 1)
    axis.set(xlabel=AXES["tokens"], xlim=(0, None), ylabel="Training loss", ylim=(low - margin, high + margin))
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
