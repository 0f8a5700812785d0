"""The tables of the decoding and serving benchmarks."""

from typing import Any

from ...common import markdown

HEADER = ["Model", "Prompt", "Batch", "ms per token", "Quartiles", "Floor ms", "Tokens/s", "Time ratio", "State MiB"]
SERVING_HEADER = [
    "Model", "Clients", "Decoder tokens/s", "Served tokens/s", "Share", "Range",
    "Document", "First question ms", "Second ms",
]  # fmt: skip


def table(points: list[dict[str, Any]]) -> str:
    """A row for each point. Its ratio is to the first prompt of the same model and batch."""
    rows = []
    for point in points:
        row = [point["model"], f"{point['prompt']:,}", f"{point['batch']:,}"]
        if "ms_per_token" not in point:
            rows.append([*row, "out of memory", *[""] * (len(HEADER) - 4)])
            continue
        kin = (other for other in points if all(other[key] == point[key] for key in ("model", "batch")))
        first = next(other for other in kin if "ms_per_token" in other)
        low, high = point["ms_quartiles"]
        row += [f"{point['ms_per_token']:.2f}", f"{low:.2f}-{high:.2f}", f"{point['floor_ms']:.2f}"]
        row += [f"{point['tokens_per_second']:,.0f}", f"{point['ms_per_token'] / first['ms_per_token']:.3f}"]
        rows.append([*row, f"{point['cache_bytes'] / 2**20:,.1f}"])
    return markdown.table(HEADER, rows)


def serving_table(results: dict[str, Any]) -> str:
    bare, served = results["decoder_tokens_per_second"], results["served_tokens_per_second"]
    row = [results["model"], f"{results['clients']:,}", f"{bare:,.0f}", f"{served:,.0f}", f"{served / bare:.0%}"]
    row += [f"{min(results['served_repeats']) / bare:.0%}-{max(results['served_repeats']) / bare:.0%}"]
    row += [f"{results['document']:,}", *(f"{1000 * seconds:,.0f}" for seconds in results["first_token_seconds"])]
    return markdown.table(SERVING_HEADER, [row])
