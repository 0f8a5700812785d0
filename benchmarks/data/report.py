"""The table of a data benchmark."""

from typing import Any

from ...common import markdown

HEADER = ["", "Tokens", "Seconds", "Million tokens/s", "Of the bare speed", "CPU seconds", "Peak MiB"]


def report(results: dict[str, Any]) -> str:
    """Returns the text of `data.md`."""
    setup = results["setup"]
    source, scaled = results["source"], results["scaled"]
    runs = {
        "Bare tokenizer": results["bare"],
        "Preparing the source": source,
        f"Preparing {setup['scale']} times as much": scaled,
        "Loader, one source": results["loader"]["one_source"],
        "Loader, mixture of two": results["loader"]["two_sources"],
    }
    rows = [_row(name, run, results["bare"]) for name, run in runs.items()]
    return (
        f"{markdown.escape(setup['processor'])}, {setup['workers']} workers, "
        f"tokenizer {markdown.escape(setup['tokenizer'])}, "
        f"{source['documents']:,} documents:\n\n{markdown.table(HEADER, rows)}\n"
        f"{setup['scale']} times the input takes {scaled['seconds'] / source['seconds']:.1f} times as long and "
        f"{scaled['peak_memory_mib'] / source['peak_memory_mib'] - 1:.1%} more memory. "
        f"Loading the libraries and the tokenizer alone peaks at {setup['memory_at_start_mib']:,.0f} MiB.\n"
    )


def _row(name: str, run: dict[str, Any], bare: dict[str, Any]) -> list[str]:
    speed, bare_speed = (x["tokens"] / x["seconds"] for x in (run, bare))
    tokenises = "cpu_seconds" in run
    return [
        name,
        f"{run['tokens']:,}",
        f"{run['seconds']:.2f}",
        f"{speed / 1e6:.2f}",
        f"{speed / bare_speed:.0%}" if tokenises else "",
        f"{run['cpu_seconds']:.1f}" if tokenises else "",
        f"{run['peak_memory_mib']:,.0f}" if "peak_memory_mib" in run else "",
    ]
