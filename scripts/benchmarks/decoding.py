"""`tnl bench decoding`."""

from dataclasses import dataclass

from ...common.markdown import read_plain
from ...common.options import REQUIRED, between, option
from ...common.paths import output_folder
from ...configs.presets import preset_config
from ...inference.options import BATCH, LENGTH
from ..terminal.options import parse

GPU_DEFAULTS = ["tnl_0.4b", "llama_0.4b"], [100, 100_000]
CPU_DEFAULTS = ["tnl_tiny", "llama_tiny"], [256, 4096]


@dataclass
class Options:
    """Measures the decoder's time per token and the state's size, by the batch and by the prompt's length."""

    out: str = option(REQUIRED, "the folder for decoding.json and decoding.md")
    models: list[str] = option([], "presets; by default tnl_0.4b and llama_0.4b, or tiny on a CPU")
    lengths: list[int] = option([], "by default 100 and 100,000, or 256 and 4,096 on a CPU", LENGTH)
    tokens: int = option(64, "timed after each prompt", between(2, 100_000))
    batches: list[int] = option([], "by default 1 and 64, or 1 and 8 on a CPU", BATCH)


def main(words: list[str]) -> None:
    options = parse(Options, words)
    out = output_folder(options.out, "out")
    import torch

    from ...eval.benchmarks.decoding import run_benchmark

    names, lengths = GPU_DEFAULTS if torch.cuda.is_available() else CPU_DEFAULTS
    models = {name: preset_config(name).model for name in options.models or names}
    batches = options.batches or [1, 64 if torch.cuda.is_available() else 8]
    run_benchmark(models, sorted(set(options.lengths or lengths)), options.tokens, out, batches)
    print(read_plain(out / "decoding.md"))
