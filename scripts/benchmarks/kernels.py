"""`tnl bench kernels`."""

from dataclasses import dataclass

from ...common.errors import ConfigError
from ...common.markdown import read_plain
from ...common.options import REQUIRED, between, one_of, option
from ...common.paths import output_folder
from ...eval.options import LENGTH
from ..terminal.options import parse

STUDIES = ["cases", "delta", "gla", "mamba", "lengths", "chunks", "accuracy"]


@dataclass
class Options:
    """Measures our kernels beside their peers. On a CPU it measures the PyTorch paths, at small sizes."""

    out: str = option(REQUIRED, "the folder for kernels.json, kernels.md and the figures")
    studies: list[str] = option(STUDIES, "delta, gla and mamba time those ops; chunks needs a GPU", one_of(*STUDIES))
    lengths: list[int] = option([], "of the study of lengths; by default 1K to 128K", LENGTH)
    heads: int = option(8, "of the attention", between(1, 4096))
    head_size: int = option(128, "of queries, keys and values", between(1, 4096))


def main(words: list[str]) -> None:
    options = parse(Options, words)
    if not options.studies:
        raise ConfigError(f"studies is empty. List some of {', '.join(STUDIES)}.")
    out = output_folder(options.out, "out")
    from ...eval.benchmarks.kernel_studies import run_benchmark

    run_benchmark(options.studies, sorted(set(options.lengths)), options.heads, options.head_size, out)
    print(f"\n{read_plain(out / 'kernels.md')}\nThe figures are in {out}")
