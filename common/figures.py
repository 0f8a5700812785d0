"""Gives all figures the same style."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.text import Text
from matplotlib.ticker import NullLocator

from .files import replacing

# Okabe and Ito's colours and a grey, which colour-blind readers can tell apart. Markers tell them apart in grey.
COLOURS = ("#0072B2", "#E69F00", "#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#000000", "#999999")
MARKERS = "os^Dv<>P"
DPI = 170
TICK_RATIO = 1.9  # ticks that are closer than this factor would overlap
LABEL_WIDTH = 60  # A label is wrapped after this many characters.
CAPTION_WIDTH = 110
LEAST_AXES_INCHES = 3.0
NO_LABEL = re.compile(r"|_nolegend_|_(child|container)\d+")  # matplotlib gives these labels to unlabelled parts.
STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "lines.linewidth": 1.8,
    "lines.markersize": 4.5,
}


@contextmanager
def panels(path: Path, count: int, title: str) -> Iterator[list[Any]]:
    """Yields a row of axes with one legend above them, saved when the block ends. Labels and titles are plain text."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(max(6.5, 4.2 * count), 3.9), layout="constrained")
        axes = list(figure.subplots(1, count, squeeze=False)[0])
        yield axes
        for axis in axes:
            _show_as_typed(axis.title, axis.get_title())
        caption = figure.supxlabel("", fontsize=8.5, color="#555555")
        _show_as_typed(caption, title, CAPTION_WIDTH)
        _make_room(figure, [caption, *_legend(figure, axes)])
        with replacing(Path(path)) as file:
            figure.savefig(file, format=Path(path).suffix[1:], dpi=DPI)


def _legend(figure: Figure, axes: list[Any]) -> list[Artist]:
    """Adds the legend, if anything has a label. matplotlib's own would leave out a name that starts with `_`."""
    parts = [part for axis in axes for part in (*axis.lines, *axis.patches, *axis.collections, *axis.containers)]
    by_label = {part.get_label(): part for part in parts if not NO_LABEL.fullmatch(part.get_label() or "")}
    if not by_label:
        return []
    columns = min(len(by_label), 2 * len(axes), 4)
    legend = figure.legend(by_label.values(), [""] * len(by_label), loc="outside upper center", ncols=columns)
    for text, label in zip(legend.get_texts(), by_label):
        _show_as_typed(text, label)
    return [legend]


def _show_as_typed(text: Text, typed: str, width: int = LABEL_WIDTH) -> None:
    """Sets a label as plain, wrapped text. A character that the font lacks is spelt as a Python escape."""
    glyphs = get_font(findfont(text.get_fontproperties())).get_charmap()
    legible = "".join(char if ord(char) in glyphs else char.encode("unicode_escape").decode() for char in typed)
    text.set(text="\n".join(textwrap.wrap(legible, width, drop_whitespace=False)), parse_math=False)


def _make_room(figure: Figure, parts: list[Artist]) -> None:
    """Enlarges the figure where what stands above and below the axes would be cut off or crowd them out."""
    boxes = [part.get_window_extent() for part in parts]
    width = max(box.width for box in boxes) / figure.dpi * 1.05
    height = sum(box.height for box in boxes) / figure.dpi + LEAST_AXES_INCHES
    figure.set_size_inches(max(figure.get_figwidth(), width), max(figure.get_figheight(), height))


def series_style(index: int) -> dict[str, Any]:
    """Returns the colour and the marker of a figure's n-th line. Earlier lines lie on top."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "zorder": 10 - index / 10}


def length_axis(axis: Any, lengths: Sequence[int], label: str = "Sequence length") -> None:
    """Makes the x axis logarithmic, with a tick at each length that has room for one."""
    axis.set_xscale("log", base=2)
    ticks: list[int] = []
    for length in sorted(set(lengths), reverse=True):
        if not ticks or ticks[-1] / length >= TICK_RATIO:
            ticks.append(length)
    axis.set_xticks(ticks, [short_length(length) for length in ticks], fontsize=9)
    axis.xaxis.set_minor_locator(NullLocator())
    axis.set_xlabel(label)


def short_length(length: int) -> str:
    """Formats a length briefly, such as 2M, 92K or 1,000."""
    if length % 2**20 == 0:
        return f"{length >> 20}M"
    return f"{length >> 10}K" if length % 1024 == 0 else f"{length:,}"
