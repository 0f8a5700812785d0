"""`tnl bench scan`."""

from dataclasses import dataclass

from ...common.markdown import read_plain
from ...common.options import REQUIRED, option
from ...common.paths import output_folder
from ..terminal.options import parse


@dataclass
class Options:
    """Measures `linear_scan` beside a copy. On a CPU it measures the PyTorch path, at small sizes."""

    out: str = option(REQUIRED, "the folder for scan.json and scan.md")


def main(words: list[str]) -> None:
    options = parse(Options, words)
    out = output_folder(options.out, "out")
    from ...eval.benchmarks.scan_speed import run_benchmark

    run_benchmark(out)
    print(read_plain(out / "scan.md"))
