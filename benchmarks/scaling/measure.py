"""Measures or predicts the training speed on several ranks, and adds that to the results in a folder."""

import statistics
from contextlib import closing
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from ...common.errors import ConfigError
from ...common.files import write_json
from ...configs.catalogue import preset_names
from ...configs.checks import check
from ...configs.presets import preset_config
from ...configs.schema import Config
from ...training.environment import describe_environment
from ...training.planning.forecast.traffic import Network, step_collectives
from ...training.planning.forecast.work import micro_batches
from ...training.planning.memory import meta_model
from ...training.planning.plan import choose_micro_batch, resolve
from ...training.planning.recomputation import with_common_recomputation
from ...training.reporting.metrics import Stopwatch
from ...training.step.engine import Engine
from ...training.world import World
from ..tgs.measure import FORMAT_VERSION, WARM_STEPS, read_results
from ..tgs.steps import random_batch, timed_step
from . import Options
from .report import Results, write_report

GPU_DEFAULTS = ("tnl_1b", 2048)  # the model and the length
CPU_DEFAULTS = ("tnl_tiny", 64)


def run(options: Options, out: Path, *overrides: str) -> None:
    """Measures the launched ranks. A single process also predicts larger numbers, at the same global batch."""
    world = World.find()
    if world.size > 1 and options.tgs:
        raise ConfigError("tgs is for a prediction, which takes one process. Leave out either tgs or the launcher.")
    model, length = GPU_DEFAULTS if world.on_gpu or options.tgs else CPU_DEFAULTS
    name = options.model or model
    if name not in (presets := preset_names()["model"]):
        raise ConfigError(f"There is no preset model={name}. Choose one of {', '.join(presets)}.")
    shape = [f"train.seq_len={options.length or length}", f"train.batch_size={options.batch}"]
    counts = sorted(set(options.ranks)) if world.size == 1 else []
    config = preset_config(name, *shape, *overrides, ranks=min(counts, default=None))
    results = _open(out / "scaling.json", _setup(name, config))
    for ranks in counts:
        check(config, ranks)

    tgs = options.tgs or _measure(config, world, options.steps)
    if not options.tgs:
        others = [point for point in results["measured"] if point["ranks"] != world.size]
        results["measured"] = [*others, {"ranks": world.size, "tgs": tgs, **describe_environment(world.device)}]
    if world.size == 1:
        network = Network(**{field.name: getattr(options, field.name) for field in fields(Network)})
        points = [_predict(config, ranks, tgs, network) for ranks in counts]
        results["prediction"] = {
            "tgs": tgs,
            "is_stated": bool(options.tgs),
            "network": asdict(network),
            "points": points,
        }
    if world.is_main:
        write_json(out / "scaling.json", results)
        write_report(results, out)


def _measure(config: Config, world: World, steps: int) -> float:
    """Times whole steps on the ranks that were launched, and returns their median TGS."""
    if world.size == 1:  # A prediction starts from the speed of one GPU that holds everything.
        config = replace(config, parallel=replace(config.parallel, experts=1, sequence=1))
    config = resolve(config, world, vocabulary=0)
    world.connect(config.parallel.timeout_minutes)
    config = with_common_recomputation(config, world)
    try:
        with closing(Engine(config, world)) as engine:
            batch = random_batch(engine, config.train.micro_batch_size or 1, config.train.seq_len)
            batches, stopwatch = [batch] * micro_batches(config, world.size), Stopwatch(engine)
            speeds = [timed_step(engine, batches, stopwatch)["tgs"] for _ in range(WARM_STEPS + steps)]
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"The model does not fit on {world.size} GPUs. Launch more, or state one GPU's speed with tgs=N."
        ) from None
    return statistics.median(speeds[WARM_STEPS:])


def _predict(config: Config, ranks: int, tgs: float, network: Network) -> dict[str, Any]:
    """Predicts the TGS on a number of ranks from that of one GPU."""
    # An FP8 run sends as many bytes as a bf16 one.
    precision = "bf16" if config.train.precision in ("auto", "fp8") else config.train.precision
    rows = choose_micro_batch(config.train, config.parallel, ranks)
    recompute = "none" if config.train.recompute == "auto" else config.train.recompute
    config = replace(
        config, train=replace(config.train, precision=precision, micro_batch_size=rows, recompute=recompute)
    )
    collectives, passes = step_collectives(config, meta_model(config.model), ranks), micro_batches(config, ranks)
    working = config.train.batch_size * config.train.seq_len / ranks / tgs
    waiting = network.waiting_seconds(collectives, working / passes)
    return {
        "ranks": ranks,
        "tgs": tgs * working / (working + waiting),
        "micro_batches": passes,
        "sent_bytes": sum(collective.calls * collective.sent for collective in collectives),
        "waiting_seconds": waiting,
    }


def _setup(name: str, config: Config) -> dict[str, Any]:
    """Returns what all results in one folder share: the batch, and each setting that is not the default."""
    settings = {
        f"{section}.{key}": value
        for section in ("model", "train", "optimizer", "parallel")
        for key, value in asdict(getattr(config, section)).items()
        if value != getattr(getattr(Config(), section), key)
    }
    return {"model": name, "batch": config.train.batch_size, "length": config.train.seq_len, "settings": settings}


def _open(path: Path, setup: dict[str, Any]) -> Any:
    if not path.exists():
        return {"version": FORMAT_VERSION, "setup": setup, "measured": [], "prediction": None}
    results = read_results(path, partial(TypeAdapter(Results).validate_python, strict=True))
    if results["setup"] != setup:
        raise ConfigError(f"{path} holds the results of other settings. Restore those, or choose another out folder.")
    return results
