"""The table and the figure of a run's scores against its tokens."""

from pathlib import Path
from typing import Any

from ...common import markdown
from ...common.figures import panels, series_style
from ...common.files import write_json, writing_together

SERIES = "series.json"


def write_series(series: dict[str, Any], out: Path) -> None:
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
