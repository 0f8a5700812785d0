"""Runs the studies of the kernels, at sizes that suit a GPU or a CPU."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import ConfigError
from ...common.files import write_json
from ...training.environment import describe_environment, dtype_name
from ...training.world import World
from . import STUDIES, Options
from .report import Row, write_report
from .studies import Bench


class Sizes(NamedTuple):
    cases: list[tuple[int, int]]  # the batch size and the sequence length of each case
    lengths: list[int]
    chunks: int | None  # the length of the study of chunks, which needs a GPU
    accuracy: int


GPU_SIZES = Sizes(
    cases=[(92, 1024), (12, 8192), (1, 94208)],
    lengths=[2**n for n in range(10, 18)],
    chunks=94208,
    accuracy=2**20,
)
CPU_SIZES = Sizes(cases=[(4, 512), (1, 2048)], lengths=[256, 512, 1024, 2048], chunks=None, accuracy=2**13)


def run(options: Options, out: Path) -> None:
    """Adds each study to `kernels.json` when it ends, and then writes the report."""
    if not options.studies:
        raise ConfigError(f"studies is empty. List some of {', '.join(STUDIES)}.")
    world = World.find()
    bench = Bench(world.device, options.heads, options.head_size)
    sizes = GPU_SIZES if world.on_gpu else CPU_SIZES
    pending: dict[str, Iterable[Row]] = {  # a study measures only when its rows are asked for
        "cases": bench.cases(sizes.cases),
        "delta": bench.delta(sizes.cases),
        "kda": bench.kda(sizes.cases),
        "gla": bench.gla(sizes.cases),
        "mamba": bench.mamba(sizes.cases),
        "lengths": bench.lengths(sorted(set(options.lengths)) or sizes.lengths),
        "chunks": bench.chunks(sizes.chunks) if sizes.chunks else [],
        "accuracy": bench.accuracy(sizes.accuracy),
    }
    inputs = {"dtype": dtype_name(bench.dtype), "heads": options.heads, "head_size": options.head_size}
    results: dict[str, Any] = {"version": 1, "setup": describe_environment(world.device) | inputs}
    for study in dict.fromkeys(options.studies):
        results[study] = list(pending[study])
        write_json(out / "kernels.json", results)
    write_report(results, out)
