"""`tnl bench tgs`."""

from dataclasses import dataclass

from ...common.errors import ConfigError
from ...common.markdown import read_plain
from ...common.options import NOT_NEGATIVE, REQUIRED, at_least, option
from ...common.paths import output_folder
from ...configs.presets import preset_config
from ...configs.schema import Config
from ...eval.options import LENGTH
from ..terminal.options import parse

PAPER_LENGTHS = [1024, 2048, 4096, 8192, 16384, 32768, 65536, 81920, 94208]
PAPER_MODELS = [
    name.format(size) for size in ("0.4b", "1b", "3b") for name in ("tnl_{}", "tnl_{}+lightning1", "llama_{}")
]
CPU_LENGTHS = [256, 512, 1024, 2048, 4096]
CPU_MODELS = ["tnl_tiny", "tnl_tiny+lightning1", "llama_tiny"]
FP8_MODELS = [f"{model}+fp8" for model in PAPER_MODELS if "+" not in model]
KERNELS = {
    "": [],
    "lightning1": ["model.linear_kernel=lightning1"],
    "cudnn": ["model.softmax_kernel=cudnn"],
    "fp8": ["train.precision=fp8"],
}


@dataclass
class Options:
    """Times whole training steps. The same command again measures only what is missing.

    Keys with a dot, such as train.memory_limit_gib=78, go to every model's training config.
    """

    out: str = option(REQUIRED, "the folder for tgs.json, tgs.md and tgs.png")
    models: list[str] = option(
        [], "presets, with any of +lightning1, +cudnn and +fp8; by default the paper's nine, and six in FP8"
    )
    lengths: list[int] = option([], "by default the paper's nine, 1,024 to 94,208", LENGTH)
    tokens: int | None = option(None, "per step and GPU; by default 94,208, or 4,096 on a CPU", LENGTH)
    steps: int = option(2, "time at least this many steps at each point", at_least(2))
    seconds: float = option(1.5, "and for at least this long", NOT_NEGATIVE)


def main(words: list[str]) -> None:
    overrides = [word for word in words if "." in word.partition("=")[0]]
    options = parse(Options, [word for word in words if word not in overrides])
    out = output_folder(options.out, "out")
    from ...eval.benchmarks.throughput import Protocol, run_benchmark
    from ...training.hardware import has_fp8
    from ...training.world import World

    world = World.find()
    default_models = PAPER_MODELS if world.on_gpu else CPU_MODELS
    if has_fp8(world.device):
        default_models = default_models + FP8_MODELS
    default_lengths = PAPER_LENGTHS if world.on_gpu else CPU_LENGTHS
    configs = {name: _config(name, overrides) for name in options.models or default_models}
    protocol = Protocol(tokens=options.tokens or max(default_lengths), steps=options.steps, seconds=options.seconds)
    run_benchmark(configs, sorted(set(options.lengths or default_lengths)), protocol, out)
    if world.is_main:
        print(f"\n{read_plain(out / 'tgs.md')}\nThe figure is {out / 'tgs.png'}")


def _config(name: str, overrides: list[str]) -> Config:
    """The training config of a name such as `llama_1b+cudnn+fp8`."""
    preset, *variants = name.split("+")
    if not set(variants) <= set(KERNELS):
        raise ConfigError(f"In {name}, the kernel must be +lightning1 or +cudnn, and the precision +fp8.")
    return preset_config(preset, *overrides, *(setting for variant in variants for setting in KERNELS[variant]))
