"""Measures the tokens per GPU per second (TGS) of the trainer's own step, for several models and lengths."""

import gc
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from ...common.errors import ConfigError
from ...common.files import write_json
from ...configs.presets import preset_config
from ...configs.schema import Config
from ...training.environment import describe_environment
from ...training.hardware import describe_mfu_peak, has_fp8
from ...training.planning.plan import resolve
from ...training.planning.recomputation import with_common_recomputation
from ...training.reporting.tracker import Tracker
from ...training.step.engine import Engine
from ...training.world import World
from . import Options
from .report import write_report
from .steps import LEARNING_RATE, measure_length, random_batch

log = logging.getLogger(__name__)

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
FORMAT_VERSION = 1
WARM_STEPS = 2  # A new model takes this many untimed steps, which compile and allocate.

Point = dict[str, Any]


@dataclass
class _StoredPoint:
    model: str
    length: int
    recompute: str
    tgs: float = 0.0
    peak_memory_gib: float = 0.0


@dataclass
class _Stored:
    """The parts of `tgs.json` that resuming a benchmark and its report rely on."""

    setup: dict[str, Any]
    configs: dict[str, Any]
    points: list[_StoredPoint]


def run(options: Options, out: Path, *overrides: str) -> None:
    """Adds each missing point to `out/tgs.json` as soon as it is measured, and then draws the report."""
    world = World.find()
    models, default_lengths = (PAPER_MODELS, PAPER_LENGTHS) if world.on_gpu else (CPU_MODELS, CPU_LENGTHS)
    names = options.models or models + (FP8_MODELS if has_fp8(world.device) else [])
    configs = {name: _config(name, overrides) for name in names}
    lengths = sorted(set(options.lengths or default_lengths))
    options = replace(options, tokens=options.tokens or max(default_lengths))
    first = next(iter(configs.values()))
    world.connect(first.parallel.timeout_minutes)
    setup = describe_environment(world.device) | {"ranks": world.size, "tokens": options.tokens}
    results = _open_results(out, setup, configs)
    world.on_main(lambda: out.mkdir(parents=True, exist_ok=True))
    tracker = Tracker(first.wandb, out, setup, x_axis="length") if world.is_main else None
    for name, config in configs.items():
        done = {point["length"] for point in results["points"] if point["model"] == name}
        results["configs"][name] = _identity(config)
        for point in measure_model(config, [n for n in lengths if n not in done], options, world):
            results["points"].append({"model": name, **point})
            log.info("%-24s %7d  %s", name, point["length"], _summary(point))
            if tracker is not None:
                write_json(out / "tgs.json", results)
                measured = {f"{name}/{key}": point[key] for key in ("tgs", "mfu", "peak_memory_gib") if key in point}
                tracker.log({"length": point["length"], **measured})
    if tracker is not None:
        write_report(results, out)
        tracker.close()


def _config(name: str, overrides: tuple[str, ...]) -> Config:
    """Composes the training config for a name such as `llama_1b+cudnn+fp8`."""
    preset, *variants = name.split("+")
    if not set(variants) <= set(KERNELS):
        raise ConfigError(f"In {name}, the kernel must be +lightning1 or +cudnn, and the precision +fp8.")
    return preset_config(preset, *overrides, *(setting for variant in variants for setting in KERNELS[variant]))


def measure_model(config: Config, lengths: list[int], options: Options, world: World) -> Iterator[Point]:
    """Measures each length on one engine, with the recomputation that a step of `options.tokens` needs."""
    if not lengths:
        return
    largest_step = replace(config.train, seq_len=options.tokens or 1, micro_batch_size=1, batch_size=world.size)
    config = with_common_recomputation(resolve(replace(config, train=largest_step), world, vocabulary=0), world)
    shared = {
        "recompute": config.train.recompute,
        "fused": config.train.fused,
        "compiled": config.train.compile,
        "cuda_graph": config.train.cuda_graph,
        "mfu_of": describe_mfu_peak(world.device, config.train.precision),
    }
    pending = list(lengths)
    while pending:
        try:
            for point in _measure_on_one_engine(config, list(pending), options, world):
                pending.pop(0)
                yield point | shared
        except torch.OutOfMemoryError:  # it leaves the engine in mid-step, so the next length gets a new one
            length = pending.pop(0)
            yield {"length": length, "sequences": options.rows(length), "out_of_memory": True, **shared}
        gc.collect()
        torch.cuda.empty_cache()
        torch.compiler.reset()


def _measure_on_one_engine(config: Config, lengths: list[int], options: Options, world: World) -> Iterator[Point]:
    with closing(Engine(config, world)) as engine:
        for _ in range(WARM_STEPS):
            engine.step([random_batch(engine, options.rows(lengths[0]), lengths[0])], LEARNING_RATE)
        for length in lengths:
            yield measure_length(engine, options, length)


def _identity(config: Config) -> dict[str, Any]:
    """Returns the settings that a model's speed depends on."""
    train = {
        key: getattr(config.train, key)
        for key in ("precision", "recompute", "fused", "compile", "memory_limit_gib", "segment_len", "cuda_graph")
    }
    return {"model": asdict(config.model), "train": train, "parallel": asdict(config.parallel)}


def _with_new_keys(identity: dict[str, Any]) -> dict[str, Any]:
    """Gives a stored identity the defaults of the keys that were added since."""
    return {section: defaults | identity[section] for section, defaults in _identity(Config()).items()}


def _validate(results: Any) -> None:
    for identity in TypeAdapter(_Stored).validate_python(results).configs.values():
        _with_new_keys(identity)


def _open_results(out: Path, setup: dict[str, Any], configs: dict[str, Config]) -> dict[str, Any]:
    path = out / "tgs.json"
    if not path.exists():
        return {"version": FORMAT_VERSION, "setup": setup, "configs": {}, "points": []}
    results = read_results(path, _validate)
    stored = dict.fromkeys(setup) | results["setup"]
    changes = [f"{key} was {old}" for key, old in stored.items() if setup.get(key) != old]
    changes += [
        f"{name} had other settings"
        for name, config in configs.items()
        if name in results["configs"] and _with_new_keys(results["configs"][name]) != _identity(config)
    ]
    if changes:
        raise ConfigError(f"{path} holds other measurements: {'; '.join(changes)}. Choose another out folder.")
    return results


def read_results(path: Path, validate: Callable[[Any], Any]) -> dict[str, Any]:
    """Reads the results that an earlier command left, to add to them. `validate` raises if they are damaged."""
    try:
        results = json.loads(path.read_bytes())
        if (version := results.get("version", 0)) <= FORMAT_VERSION:
            validate(results)
            return results
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ConfigError(f"{path} is damaged. Remove it to measure again, or choose another out folder.") from None
    raise ConfigError(f"{path} has format version {version}, which is newer than this tnl. Upgrade tnl.")


def _summary(point: Point) -> str:
    if point.get("out_of_memory"):
        return "out of memory"
    mfu = f"MFU {point['mfu']:.0%}  " if point["mfu"] else ""
    return (
        f"{point['tgs']:>9,.0f} TGS  {mfu}{point['peak_memory_gib']:.1f} GiB  "
        f"recompute={point['recompute']}  {', '.join(point['kernels'])}"
    )
