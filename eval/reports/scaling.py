"""The tables and the figure of `tnl fit`."""

from pathlib import Path
from typing import Any

from matplotlib.ticker import EngFormatter

from ...common import markdown
from ...common.figures import panels, series_style
from ...common.files import json_text, writing_together

INTRODUCTION = "Loss = E + A / parameters^alpha + B / tokens^beta. Each range in brackets is a 90% interval.\n"


def write_report(results: dict[str, Any], out: Path) -> None:
    """Writes `fit.json`, `fit.md` and `fit.png`."""
    ladders = results["ladders"]
    parts = [INTRODUCTION, _laws_table(ladders), _points_table(ladders)]
    parts += [_needs_table(ladders, index, loss) for index, loss in enumerate(results["losses"])]
    if ladders[0]["prediction"]:
        parts.append(_predictions_table(ladders))
    with writing_together({out / "fit.json": json_text(results), out / "fit.md": "\n".join(parts)}):
        _draw(ladders, out / "fit.png")


def _laws_table(ladders: list[dict[str, Any]]) -> str:
    rows = []
    for ladder in ladders:
        law = ladder["law"]
        cells = [f"{law[name]['value']:.4g}" if name in "AB" else _with_interval(law[name], ".3f") for name in law]
        rows.append([ladder["label"], *cells])
    return markdown.table(["Law", *ladders[0]["law"]], rows)


def _points_table(ladders: list[dict[str, Any]]) -> str:
    rows = [
        [
            ladder["label"],
            *(f"{point[name]:,}" for name in ("parameters", "tokens", "batch_tokens", "seeds")),
            f"{point['lr']:.3g}",
            f"{point['flops']:.2e}",
            f"{point['loss']:.4f}",
            f"{point['fitted'] / point['loss'] - 1:+.1%}",
        ]
        for ladder in ladders
        for point in ladder["points"]
    ]
    header = ["Runs", "Parameters", "Tokens", "Batch", "Seeds", "Learning rate", "FLOPs", "Loss", "The law's error"]
    return markdown.table(header, rows)


def _needs_table(ladders: list[dict[str, Any]], index: int, loss: float) -> str:
    """Tabulates each ladder's cheapest run for a loss and, if there are several, its share of the first one's FLOPs."""

    def cells(need: dict[str, Any] | None) -> list[str]:
        if need is None:
            return ["never", "", "", ""]
        share = _with_interval(need["of_first"], ".2f") if "of_first" in need else ""
        return [f"{need['parameters']:.3g}", f"{need['tokens']:.3g}", _with_interval(need["flops"], ".2e"), share]

    header = [f"To a loss of {loss:.4f}", "Parameters", "Tokens", "FLOPs", f"Times those of {ladders[0]['label']}"]
    columns = len(header) - (len(ladders) == 1)
    rows = [[ladder["label"], *cells(ladder["needed"][index])][:columns] for ladder in ladders]
    return markdown.table(header[:columns], rows)


def _predictions_table(ladders: list[dict[str, Any]]) -> str:
    rows = []
    for ladder in ladders:
        run = ladder["prediction"]
        scale = [f"{run['parameters']:,}", f"{run['tokens']:,}", f"{run['flops']:.2e}", f"{run['times_largest']:,.1f}"]
        rows.append([ladder["label"], *scale, _with_interval(run["loss"], ".4f")])
    return markdown.table(["The planned run", "Parameters", "Tokens", "FLOPs", "Times the largest run's", "Loss"], rows)


def _with_interval(estimate: dict[str, float | None], style: str) -> str:
    value, least, most = ("no limit" if x is None else format(x, style) for x in estimate.values())
    return f"{value} ({least} to {most})"


def _draw(ladders: list[dict[str, Any]], path: Path) -> None:
    with panels(path, 1, "Marks are runs, lines the law at each size, and bars the planned run's interval") as [axis]:
        for index, ladder in enumerate(ladders):
            style, points = series_style(index), ladder["points"]
            axis.plot([x["flops"] for x in points], [x["loss"] for x in points], ls="", label=ladder["label"], **style)
            for size in {point["parameters"] for point in points}:
                line = [(x["flops"], x["fitted"]) for x in points if x["parameters"] == size]
                axis.plot(*zip(*line), color=style["color"], lw=0.8)
            if run := ladder["prediction"]:
                axis.plot(run["flops"], run["loss"]["value"], mfc="none", **style)
                axis.vlines(run["flops"], run["loss"]["least"], run["loss"]["most"], color=style["color"])
        axis.set(xscale="log", xlabel="Training FLOPs", ylabel="Final validation loss")
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
