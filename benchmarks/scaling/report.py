"""The table and the figure of a scaling study. Predictions and measurements never share a column or a line."""

from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from ...common import markdown
from ...common.figures import COLOURS, panels
from ...common.files import write_text


class Measured(TypedDict):
    ranks: int
    tgs: float
    device: str


class Predicted(TypedDict):
    ranks: int
    tgs: float
    micro_batches: int
    sent_bytes: float
    waiting_seconds: float


class Prediction(TypedDict):
    tgs: float  # the speed of one GPU
    is_stated: bool  # whether the user stated that speed instead of measuring it
    network: dict[str, float]
    points: list[Predicted]


class Results(TypedDict):
    setup: dict[str, Any]
    measured: list[Measured]
    prediction: Prediction | None


def write_report(results: Results, out: Path) -> None:
    setup, prediction = results["setup"], results["prediction"]
    measured = sorted(results["measured"], key=lambda point: point["ranks"])
    title = f"{setup['model']}, steps of {setup['batch']:,} x {setup['length']:,} tokens"
    parts = [f"{markdown.escape(title)}.\n"]
    if measured:
        parts.append(_measured_table(measured))
    if prediction:
        parts += [_assumptions(prediction), _predicted_table(prediction)]
    write_text(out / "scaling.md", "\n".join(parts))

    with panels(out / "scaling.png", 1, title) as [axis]:
        lines: dict[str, Any] = {"measured": measured, "predicted": prediction["points"] if prediction else []}
        for (label, points), colour, style in zip(lines.items(), COLOURS, ("o-", "s--")):
            if points:
                axis.plot([x["ranks"] for x in points], [x["tgs"] for x in points], style, color=colour, label=label)
        axis.set_xscale("log", base=2)
        axis.xaxis.set_major_formatter("{x:,g}")
        axis.set(xlabel="Ranks", ylabel="Tokens per GPU per second", ylim=(0, 1.1 * axis.get_ylim()[1]))


def _measured_table(points: list[Measured]) -> str:
    fewest = points[0]
    rows = [[x["device"], f"{x['ranks']:,}", f"{x['tgs']:,.0f}", f"{x['tgs'] / fewest['tgs']:.1%}"] for x in points]
    return markdown.table(["Device", "Ranks", "Measured TGS", "Of the first row"], rows)


def _assumptions(prediction: Prediction) -> str:
    network = prediction["network"]
    return (
        f"A prediction, not a measurement. One GPU: {prediction['tgs']:,.0f} TGS, "
        f"{'as stated' if prediction['is_stated'] else 'as measured'}. "
        f"A node: {network['node_ranks']} GPUs, {network['inside_gbyte']:g} GB/s between them, "
        f"and {network['links']} x {network['link_gbit']:g} Gb/s to the others. "
        f"Collectives reach {network['efficiency']:.0%} of those bandwidths, "
        f"and take {network['hop_microseconds']:g} microseconds a hop.\n"
    )


def _predicted_table(prediction: Prediction) -> str:
    rows = [
        [
            f"{point['ranks']:,}",
            f"{point['micro_batches']:,}",
            f"{point['sent_bytes'] / 1e6:,.0f}",
            f"{point['waiting_seconds'] * 1e3:,.1f}",
            f"{point['tgs']:,.0f}",
            f"{point['tgs'] / prediction['tgs']:.1%}",
        ]
        for point in prediction["points"]
    ]
    header = ["Ranks", "Micro-batches", "MB that a rank sends", "ms of waiting", "Predicted TGS", "Of one GPU"]
    return markdown.table(header, rows, text_columns=0)
