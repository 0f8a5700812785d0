"""The tables and figures of a kernel benchmark."""

from pathlib import Path
from typing import Any

from ...common import markdown
from ...common.figures import length_axis, panels, series_style
from ...common.files import write_text

FLOOR = "Memory floor"  # This names the time that a kernel's memory traffic alone would take.
OTHER_OPS = {
    "delta": "The gated delta rule",
    "kda": "Kimi Delta Attention",
    "gla": "Gated linear attention",
    "mamba": "Mamba's selective scan",
}
LENGTH_PANELS = {"forward_ms": "Forward, ms", "backward_ms": "Backward, ms", "extra_gib": "Extra memory, GiB"}
WALL_CLOCK = "ms by the clock, called eagerly"

Row = dict[str, Any]


def write_report(results: dict[str, Any], out: Path) -> None:
    """Writes `kernels.md`, and the figures of the studies that were made."""
    setup = results["setup"]
    caption = f"{setup['device']}, {setup['dtype']}, {setup['heads']} heads of {setup['head_size']}"
    sections = [f"{markdown.escape(caption)}. Forward plus backward:\n"]
    if rows := results.get("cases"):
        sections += [_cases_table(rows), *_times_table(WALL_CLOCK, rows, "clock_ms")]
    if rows := results.get("chunks"):
        sections.append(_chunks_table(rows))
    for study, title in OTHER_OPS.items():
        if rows := results.get(study):
            forward = _times_table("ms, forward alone", rows, "forward_ms")
            sections += [f"{title}:\n", _cases_table(rows), *forward, *_times_table(WALL_CLOCK, rows, "clock_ms")]
    write_text(out / "kernels.md", "\n".join(sections))
    if rows := results.get("lengths"):
        _draw_lengths(rows, out / "kernels.png", f"{caption}, {max(row['length'] for row in rows):,} tokens a call")
    if rows := results.get("accuracy"):
        _draw_accuracy(rows, out / "accuracy.png", f"{setup['device']}, {setup['dtype']} against fp64")


def _grouped(rows: list[Row], key: str) -> dict[Any, list[Row]]:
    """Groups the rows by their value of `key`, in the order in which the values occur."""
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def _chunks_table(rows: list[Row]) -> str:
    cells = [row.get("failure") or f"{row['total_ms']:.2f}" for row in rows]
    return markdown.table(["Chunk", *(str(row["chunk"]) for row in rows)], [["ms", *cells]])


def _cases_table(rows: list[Row]) -> str:
    floors = {(row["rows"], row["length"]): row["total_ms"] for row in rows if row["kernel"] == FLOOR}
    body = []
    for kernel, own in _grouped(rows, "kernel").items():
        cells = dict.fromkeys(floors, "")
        for row in own:
            shape = row["rows"], row["length"]
            cells[shape] = row.get("failure") or f"{row['total_ms']:.2f} ({row['total_ms'] / floors[shape]:.2f}×)"
        extra = max(row.get("extra_tensors", 0) for row in own)
        body.append([kernel, *cells.values(), f"{extra:.1f}" if extra else ""])
    return markdown.table(["ms (× the floor)", *(f"{b} × {t:,}" for b, t in floors), "Extra tensors"], body)


def _times_table(title: str, rows: list[Row], key: str) -> list[str]:
    """Returns one table of the rows that have this time, or none if no row has."""
    rows = [row for row in rows if key in row]
    shapes = list(dict.fromkeys((row["rows"], row["length"]) for row in rows))
    body = []
    for kernel, own in _grouped(rows, "kernel").items():
        times = {(row["rows"], row["length"]): f"{row[key]:.2f}" for row in own}
        body.append([kernel, *(times.get(shape, "") for shape in shapes)])
    return [markdown.table([title, *(f"{b} × {t:,}" for b, t in shapes)], body)] if rows else []


def _draw_lengths(rows: list[Row], path: Path, caption: str) -> None:
    keys = [key for key in LENGTH_PANELS if any(key in row for row in rows)]
    kernels = _grouped(rows, "kernel")
    styles = {name: series_style(index) for index, name in enumerate(name for name in kernels if name != FLOOR)}
    styles[FLOOR] = {"color": "#777777", "linestyle": "--", "linewidth": 1.2}
    with panels(path, len(keys), caption) as axes:
        for axis, key in zip(axes, keys):
            for name, style in styles.items():
                if measured := [row for row in kernels[name] if key in row]:
                    axis.plot([row["length"] for row in measured], [row[key] for row in measured], label=name, **style)
            length_axis(axis, [row["length"] for row in rows])
            axis.set_title(LENGTH_PANELS[key], fontweight="bold")
            if key.endswith("_ms"):
                axis.set_yscale("log")
            else:
                axis.set_ylim(bottom=0)


def _draw_accuracy(rows: list[Row], path: Path, caption: str) -> None:
    with panels(path, 1, caption) as [axis]:
        for index, (slope, own) in enumerate(_grouped(rows, "slope").items()):
            label = f"Slope 1/{1 / slope:g}" if slope else "No decay"
            positions = [row["position"] for row in own]
            axis.plot(positions, [row["error"] for row in own], label=label, **series_style(index))
        length_axis(axis, [row["position"] for row in rows], "Position")
        axis.set(ylabel="Relative error of the outputs", ylim=(0, 1.5 * max(row["error"] for row in rows)))
