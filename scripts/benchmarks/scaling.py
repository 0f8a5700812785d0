"""`tnl bench scaling`."""

from dataclasses import dataclass

from ...common.errors import ConfigError
from ...common.markdown import read_plain
from ...common.options import REQUIRED, between, option
from ...common.paths import output_folder
from ...configs.catalogue import preset_names
from ...configs.presets import preset_config
from ...eval.options import LENGTH
from ..terminal.options import parse

GPU_DEFAULTS = ("tnl_1b", 2048)  # the model and the length
CPU_DEFAULTS = ("tnl_tiny", 64)
RATE = between(1e-3, 1e9)


@dataclass
class Options:
    """TGS by the number of ranks. Under a launcher it measures that number. Alone, it measures one and predicts more.

    Each command adds to the results in out. Keys with a dot, such as parallel.zero_stage=3, go to the training config.
    """

    out: str = option(REQUIRED, "the folder for scaling.json, scaling.md and scaling.png")
    model: str | None = option(None, "a preset; by default tnl_1b, or tnl_tiny when measuring a CPU")
    length: int | None = option(None, "of a sequence; by default 2,048, or 64 when measuring a CPU", LENGTH)
    batch: int = option(512, "sequences in a step, over all ranks", between(1, 2**16))
    steps: int = option(3, "time this many", between(1, 10_000))
    ranks: list[int] = option([8, 16, 32, 64], "predict for these", between(2, 4096))
    tgs: float | None = option(None, "predict from this speed of one GPU, and measure nothing", RATE)
    node_ranks: int = option(8, "for a prediction: the GPUs in a node", between(1, 4096))
    inside_gbyte: float = option(450.0, "the GB/s from a GPU to the others of its node", RATE)
    links: int = option(8, "from a node to the others", between(1, 4096))
    link_gbit: float = option(400.0, "the Gb/s of each", RATE)
    efficiency: float = option(0.8, "the share of those rates that collectives reach", between(0.01, 1))
    hop_microseconds: float = option(5.0, "the latency from one rank to the next", between(0, 1e6))


def main(words: list[str]) -> None:
    overrides = [word for word in words if "." in word.partition("=")[0]]
    options = parse(Options, [word for word in words if word not in overrides])
    out = output_folder(options.out, "out")
    from ...eval.benchmarks.scaling.network import Network
    from ...eval.benchmarks.scaling.study import Study
    from ...training.world import World

    world = World.find()
    if world.size > 1 and options.tgs:
        raise ConfigError("tgs is for a prediction, which takes one process. Leave out either tgs or the launcher.")
    model, length = GPU_DEFAULTS if world.on_gpu or options.tgs else CPU_DEFAULTS
    name = options.model or model
    if name not in (presets := preset_names()["model"]):
        raise ConfigError(f"There is no preset model={name}. Choose one of {', '.join(presets)}.")
    shape = [f"train.seq_len={options.length or length}", f"train.batch_size={options.batch}"]
    study = Study(name, preset_config(name, *shape, *overrides), out)
    if world.size > 1:
        study.measure(world, options.steps)
    else:
        counts = sorted(set(options.ranks))
        study.check_counts(counts)
        network = Network(**{key: getattr(options, key) for key in Network.__dataclass_fields__})
        tgs = options.tgs or study.measure(world, options.steps)
        study.predict(counts, tgs, is_stated=options.tgs is not None, network=network)
    if world.is_main:
        print(f"\n{read_plain(out / 'scaling.md')}\nThe figure is {out / 'scaling.png'}")
