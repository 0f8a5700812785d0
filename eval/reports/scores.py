"""The tables and figures of `tnl eval`, drawn from its results alone."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from ...common import markdown
from ...common.figures import length_axis, panels, series_style, short_length
from ...common.files import write_json, writing_together

RESULTS = "results.json"
FIGURES = {"perplexity": "loss_by_position.png"} | {x: f"{x}.png" for x in ("passkey", "needle", "unseen_needle")}


def write_report(results: dict[str, Any], out: Path) -> None:
    """Writes `results.json` and `results.md`."""
    with writing_together({out / "results.md": tables(results)}):
        write_json(out / RESULTS, results)


def draw_figures(results: dict[str, Any], out: Path) -> None:
    for part in FIGURES:
        draw = _draw_sources if part == "perplexity" else _draw_grid
        if results.get(part):
            with panels(out / FIGURES[part], 1, results["model"]) as (axis,):
                draw(axis, results[part])
        else:
            (out / FIGURES[part]).unlink(missing_ok=True)  # it would show the results that were overwritten


def tables(results: dict[str, Any]) -> str:
    """Returns a table for each part that has scores."""
    passkey = partial(_grid_table, corner="Passkey depth", cell_format="{accuracy:.0%}")
    needle = partial(_grid_table, cell_format="{accuracy:.0%} ({loss:.1f})")
    parts: Any = {
        "perplexity": _perplexity_table,
        "context": _context_table,
        "passkey": passkey,
        "needle": partial(needle, corner="Needle depth: found (loss)"),
        "unseen_needle": partial(needle, corner="Unseen needle depth: found (loss)"),
        "ruler": _ruler_table,
        "tasks": _task_table,
    }
    return "\n".join(table(results[part]) for part, table in parts.items() if results.get(part))


def _perplexity_table(scores: list[dict[str, Any]]) -> str:
    rows = [
        [
            score["data"],
            f"{score['window']:,}" if score["window"] else "whole",
            f"{score['documents']:,}",
            f"{score['tokens']:,}",
            f"{score['loss']:.4f}",
            f"{score['perplexity']:.4f}",
            f"{score['bits_per_byte']:.4f}",
        ]
        for score in scores
    ]
    return markdown.table(["Text", "Window", "Documents", "Tokens", "Loss", "Perplexity", "Bits per byte"], rows)


def _context_table(scores: list[dict[str, Any]]) -> str:
    rows = [
        [
            score["data"],
            f"{short_length(score['least']) if score['least'] else 0}-{short_length(score['most'])}",
            f"{score['tokens']:,}",
            f"{score['loss']:.4f}",
            f"{score['gain']:.4f}",
            f"{score['gain_stderr']:.4f}" if score["gain_stderr"] else "",
        ]
        for score in scores
    ]
    return markdown.table(["Text", "Context", "Same tokens", "Loss", "Gain", "Standard error"], rows, text_columns=2)


def _ruler_table(cells: list[dict[str, Any]]) -> str:
    by_task: dict[str, list[float]] = {}
    for cell in cells:
        by_task.setdefault(cell["task"], []).append(cell["score"])
    by_task["Mean"] = [mean(column) for column in zip(*by_task.values())]
    rows = [[task, *(f"{score:.1%}" for score in scores)] for task, scores in by_task.items()]
    return markdown.table(["RULER task", *dict.fromkeys(short_length(cell["length"]) for cell in cells)], rows)


def _grid(cells: list[dict[str, Any]]) -> tuple[list[int], list[float], list[list[dict[str, Any]]]]:
    """Returns the lengths, the depths, and a row of cells for each depth."""
    by_place = {(cell["length"], cell["depth"]): cell for cell in cells}
    lengths = sorted({cell["length"] for cell in cells})
    depths = sorted({cell["depth"] for cell in cells})
    return lengths, depths, [[by_place[length, depth] for length in lengths] for depth in depths]


def _grid_table(cells: list[dict[str, Any]], corner: str, cell_format: str) -> str:
    lengths, depths, grid = _grid(cells)
    rows = [[f"{depth:g}", *(cell_format.format(**cell) for cell in row)] for depth, row in zip(depths, grid)]
    return markdown.table([corner, *map(short_length, lengths)], rows)


def scored_tasks(tasks: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replaces each group that has no score of its own with its tasks."""
    return [entry for task in tasks for entry in ([task] if task["metrics"] else task.get("parts", []))]


def named_scores(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Flattens rows into scores named `TASK/METRIC`, with the shots in the task's name if it has any."""
    scores: dict[str, float] = {}
    for row in scored_tasks(rows):
        task = f"{row['task']}-{row['shots']}shot" if row["shots"] else row["task"]
        scores |= {f"{task}/{name}": float(x) for name, x in row["metrics"].items() if "_stderr" not in name}
    return scores


def comparable_scores(results: dict[str, Any]) -> dict[str, float]:
    """Returns the scores that hold across tokenizers. A name says what was scored, to keep unlike scores apart."""
    scores = {f"{x['data']}/bits_per_byte, of {x['bytes']:,} bytes": x["bits_per_byte"] for x in results["perplexity"]}
    for task in scored_tasks(results.get("tasks", [])):
        scores |= {f"{name}, of {task['items']:,} items": x for name, x in named_scores([task]).items()}
    for part in ("passkey", "needle", "unseen_needle", "ruler"):
        for length in sorted({cell["length"] for cell in results.get(part, [])}):
            cells = [cell for cell in results[part] if cell["length"] == length]
            name = f"{part} at {short_length(length)}" + (f", of {len(cells)} tasks" if part == "ruler" else "")
            scores[name] = mean(cell["score" if part == "ruler" else "accuracy"] for cell in cells)
    return {name: float(score) for name, score in scores.items()}


def _task_table(tasks: list[dict[str, Any]]) -> str:
    rows = [row for task in scored_tasks(tasks) for row in _metric_rows(task)]
    table = markdown.table(["Task", "Metric", "Shots", "Items", "Score", "Standard error"], rows, text_columns=2)
    return table + "".join(
        f"\n{markdown.escape(task['task'])}: {task['truncated']:,} of its {task['items']:,} items lost the start of "
        f"their prompt to window={task['window']}.\n"
        for task in tasks
        if task.get("truncated")
    )


def _metric_rows(task: dict[str, Any]) -> list[list[str]]:
    """Makes a row for each metric, beside its standard error: `acc_stderr,FILTER` belongs to `acc,FILTER`."""
    rows = []
    for name, value in task["metrics"].items():
        metric, comma, selection = name.partition(",")
        if not metric.endswith("_stderr"):
            error = task["metrics"].get(f"{metric}_stderr{comma}{selection}")
            error_cell = "" if error is None else f"{error:.4f}"
            rows.append([task["task"], name, f"{task['shots']:,}", f"{task['items']:,}", f"{value:.4f}", error_cell])
    return rows


def _draw_sources(axis: Any, scores: list[dict[str, Any]]) -> None:
    names = [Path(score["data"]).name for score in scores]
    labels = [name if name and names.count(name) == 1 else score["data"] for score, name in zip(scores, names)]
    draw_positions(axis, scores, labels)


def draw_positions(axis: Any, scores: list[dict[str, Any]], labels: list[str]) -> None:
    """Draws a curve of loss against context for each score."""
    for index, (score, label) in enumerate(zip(scores, labels)):
        positions = [bucket["last"] for bucket in score["by_position"]]
        losses = [bucket["loss"] for bucket in score["by_position"]]
        axis.plot(positions, losses, label=label, **series_style(index))
    longest = max(score["by_position"][-1]["last"] for score in scores)
    powers_of_four = [2**power for power in range(0, longest.bit_length(), 2)]
    length_axis(axis, powers_of_four, "Tokens of context")
    axis.set_ylabel("Loss (nats per token)")


def _draw_grid(axis: Any, cells: list[dict[str, Any]]) -> None:
    lengths, depths, grid = _grid(cells)
    accuracies = [[cell["accuracy"] for cell in row] for row in grid]
    image = axis.imshow(accuracies, vmin=0, vmax=1, cmap="cividis", aspect="auto")
    axis.figure.colorbar(image, label="Share of keys found")
    axis.set_xticks(range(len(lengths)), map(short_length, lengths))
    axis.set_yticks(range(len(depths)), [f"{depth:g}" for depth in depths])
    axis.set(xlabel="Prompt length", ylabel="Depth of the key")
    axis.grid(False)
