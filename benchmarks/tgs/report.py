"""The table and the figure of a TGS benchmark."""

from pathlib import Path
from typing import Any

from matplotlib.ticker import FuncFormatter

from ...common import markdown
from ...common.figures import length_axis, panels, series_style, short_length
from ...common.files import write_text

THOUSANDS = FuncFormatter(lambda y, _: f"{y / 1000:g}k" if y else "0")
FP8 = "+fp8"
FAMILIES = {
    "tnl": "TNL, Lightning Attention-2",
    "tnl+lightning1": "TNL, Lightning Attention-1",
    "llama": "LLaMA, FlashAttention-2",
    "llama+cudnn": "LLaMA, cuDNN attention",
    "sparse": "Lightning with sparse attention",
    "selective": "TNL, decay per token",
    "hybrid": "Hybrid",
    "delta": "Gated DeltaNet",
    "delta_hybrid": "Gated DeltaNet with softmax",
    "kda": "KDA",
    "kda_hybrid": "KDA with latent attention",
    "mamba2": "Mamba-2",
    "gla": "GLA",
    "mamba": "Mamba",
    "griffin": "Griffin",
    "s5": "S5",
    "rwkv": "RWKV-4",
    "hgrn": "HGRN",
    "tnn": "TNN",
}

Point = dict[str, Any]  # A point that ran out of memory has no "tgs".
Panel = dict[str, list[Point]]  # one size's points, by family and in the order of their lengths


def family_and_size(model: str) -> tuple[str, str]:
    """Splits a name such as `llama_0.4b+cudnn` into `llama+cudnn` and `0.4b`."""
    preset, plus, kernel = model.partition("+")
    family, _, size = preset.rpartition("_")
    return family + plus + kernel, size


def _label(family: str) -> str:
    base = family.removesuffix(FP8)
    return FAMILIES.get(base, base) + (", FP8" if base != family else "")


def write_report(results: dict[str, Any], out: Path) -> None:
    """Writes `tgs.md` and `tgs.png`, and `long.png` if a sequence is longer than a step's usual tokens."""
    setup = results["setup"]
    points = sorted(results["points"], key=lambda point: point["length"])
    families = list(dict.fromkeys([*FAMILIES, *(family_and_size(point["model"])[0] for point in points)]))
    sizes = _by_size(points, families)

    steps = f"{setup['ranks']} x {setup['device']}, whole training steps"
    caption = f"{steps} of up to {setup['tokens']:,} tokens a device"
    if setup["device"] == "CPU":
        caption += ", all on PyTorch's CPU kernels"
    table = _table(sizes, _lengths(points))
    write_text(out / "tgs.md", f"{markdown.escape(caption)}. Tokens per GPU per second:\n\n{table}")
    with panels(out / "tgs.png", len(sizes), caption) as axes:
        for axis, (size, panel) in zip(axes, sizes.items()):
            _draw_size(axis, size, panel, families)
        axes[0].set_ylabel("Tokens per GPU per second")
    if any(point["length"] > setup["tokens"] for point in points):
        _draw_long(sizes, _lengths(points), out / "long.png", steps)


def _by_size(points: list[Point], families: list[str]) -> dict[str, Panel]:
    """Groups the points into a panel for each size, with its families in the given order."""
    sizes: dict[str, Panel] = {}
    for point in points:
        family, size = family_and_size(point["model"])
        sizes.setdefault(size, {}).setdefault(family, []).append(point)
    return {size: {name: panel[name] for name in families if name in panel} for size, panel in sizes.items()}


def _lengths(points: list[Point]) -> list[int]:
    return sorted({point["length"] for point in points})


def _series(points: list[Point], key: str) -> dict[int, float]:
    """Maps each length to a measurement, where there is one."""
    return {point["length"]: point[key] for point in points if key in point}


def _table(sizes: dict[str, Panel], lengths: list[int]) -> str:
    rows = []
    for size, panel in sizes.items():
        for family, points in panel.items():
            speeds = {point["length"]: f"{point['tgs']:,.0f}" if "tgs" in point else "OOM" for point in points}
            peak = max(_series(points, "peak_memory_gib").values(), default=None)
            recompute = ", ".join(dict.fromkeys(point["recompute"] for point in points))
            cells = [speeds.get(length, "") for length in lengths]
            rows.append([size.upper(), _label(family), recompute, *cells, f"{peak:.1f}" if peak else ""])
    header = ["Size", "Model", "Recompute", *map(short_length, lengths), "Peak GiB"]
    return markdown.table(header, rows, text_columns=3)


def _draw_size(axis: Any, size: str, panel: Panel, families: list[str]) -> None:
    """Draws speed against length, with a cross on the axis where memory ran out."""
    for family, points in panel.items():
        in_bf16 = family.removesuffix(FP8)
        style = series_style(families.index(in_bf16 if in_bf16 in families else family))
        if in_bf16 != family:
            style |= {"linestyle": "--", "markerfacecolor": "white"}
        if family == "llama+cudnn":
            style |= {"linestyle": ":", "linewidth": 1.2}
        speeds = _series(points, "tgs")
        axis.plot(list(speeds), list(speeds.values()), label=_label(family), **style)
        if failed := [point["length"] for point in points if "tgs" not in point]:
            axis.plot(failed, [0] * len(failed), "x", color=style["color"], clip_on=False)
    for precision, side in (("", 0.92), (FP8, 1.0)):  # TNL is compared with the LLaMA of its precision.
        ours, theirs = (_series(panel.get(family + precision, []), "tgs") for family in ("tnl", "llama"))
        _mark_ratio(axis, ours, theirs, side)
    length_axis(axis, [point["length"] for points in panel.values() for point in points])
    axis.set_ylim(0, axis.get_ylim()[1] * 1.04)
    axis.yaxis.set_major_formatter(THOUSANDS)
    axis.set_title(size.upper() if size[:1].isdigit() else size, fontweight="bold")


def _mark_ratio(axis: Any, ours: dict[int, float], theirs: dict[int, float], side: float) -> None:
    """Marks the ratio of two curves at their longest common length, with an arrow at `side` times that length."""
    length = max(ours.keys() & theirs.keys(), default=None)
    if length is None:
        return
    arrow = {"arrowstyle": "<->", "color": "#555555", "shrinkA": 5, "shrinkB": 5, "linewidth": 0.9}
    axis.annotate("", xy=(side * length, ours[length]), xytext=(side * length, theirs[length]), arrowprops=arrow)
    axis.annotate(
        f"{ours[length] / theirs[length]:.1f}×",
        xy=(side * length, 0.85 * ours[length] + 0.15 * theirs[length]),
        xytext=(-5, 0),
        textcoords="offset points",
        ha="right",
        fontweight="bold",
    )


def _draw_long(sizes: dict[str, Panel], lengths: list[int], path: Path, caption: str) -> None:
    """Draws speed beside memory, for lengths that need segments."""
    lines = {
        f"{_label(family)}, {size.upper()}": points for size, panel in sizes.items() for family, points in panel.items()
    }
    measures = {"tgs": "Tokens per GPU per second", "peak_memory_gib": "Peak memory, GiB"}
    with panels(path, len(measures), caption) as axes:
        for axis, (key, title) in zip(axes, measures.items()):
            for index, (name, points) in enumerate(lines.items()):
                values = _series(points, key)
                axis.plot(list(values), list(values.values()), label=name, **series_style(index))
            length_axis(axis, lengths)
            axis.set(ylabel=title, ylim=(0, axis.get_ylim()[1] * 1.1))
        axes[0].yaxis.set_major_formatter(THOUSANDS)
