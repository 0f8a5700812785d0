"""Times an engine's training steps on random tokens."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...common.errors import ConfigError
from ...configs.schema import Config
from ...data.sampling.stream import Batch
from ...training.feeding.loader import pin
from ...training.hardware import take_peak_memory_gib
from ...training.reporting.metrics import Stopwatch
from ...training.step.engine import Engine
from . import Options

LEARNING_RATE = 1e-6  # Any learning rate takes the same work, and this one cannot diverge.
AGREEMENT = 0.01  # A length's first step is warm if its speed is this close to the second's.
LONG_STEP = 2.0  # With `steps=1`, a first step of this many seconds is warm if it set nothing up.


def measure_length(engine: Engine, options: Options, length: int) -> dict[str, Any]:
    """Returns one point of the benchmark, from an engine that has taken its first steps."""
    world = engine.world
    batches = [random_batch(engine, options.rows(length), length)]
    take_peak_memory_gib(world.device)
    laps = _laps(engine, batches, options)
    speeds = [lap["tgs"] for lap in laps]
    return {
        "length": length,
        "sequences": options.rows(length),
        "tgs": statistics.median(speeds),
        "tgs_min": min(speeds),
        "tgs_max": max(speeds),
        "steps": len(laps),
        "mfu": statistics.median(lap["mfu"] for lap in laps) if all(lap["mfu"] for lap in laps) else None,
        "peak_memory_gib": max(lap["peak_memory_gib"] for lap in laps),
        "kernels": engine.model.kernel_names(world.device, engine.dtype),
    }


def _laps(engine: Engine, batches: list[Batch], options: Options) -> list[dict[str, Any]]:
    """Times as many steps as the options ask for. The first at a new length counts only if it was warm."""
    device = engine.world.device
    stopwatch = Stopwatch(engine)
    if options.steps == 1 and engine.world.on_gpu and not _prepares_each_shape(engine.config):
        torch.cuda.synchronize(device)
        with _noting_set_up(device) as set_up:
            stopwatch.restart()
            first = timed_step(engine, batches, stopwatch)
        if engine.world.on_main(lambda: first["seconds"] >= max(LONG_STEP, options.seconds) and not set_up):
            torch.cuda.synchronize(device)  # The optimizer's update would otherwise fall into the next lap.
            share = first["seconds"] / (first["seconds"] + stopwatch.lap(batches, 0.0)["seconds"])
            return [first | {"tgs": share * first["tgs"], "mfu": first["mfu"] and share * first["mfu"]}]
    else:
        first = timed_step(engine, batches, stopwatch)
    second = timed_step(engine, batches, stopwatch)
    laps = [first, second] if abs(first["tgs"] / second["tgs"] - 1) <= AGREEMENT else [second]
    while len(laps) < options.steps or sum(lap["seconds"] for lap in laps) < options.seconds:
        laps.append(timed_step(engine, batches, stopwatch))
    return laps


def _prepares_each_shape(config: Config) -> bool:
    """Tells whether a first step may capture, trace or build a cuDNN plan, none of which `_noting_set_up` sees."""
    return bool(config.train.cuda_graph or config.train.compile) or config.model.softmax_kernel == "cudnn"


@contextmanager
def _noting_set_up(device: torch.device) -> Iterator[list[str]]:
    """Lists the slow work inside the block that a later step would not repeat: compiling, and freeing cached memory."""
    from triton import knobs

    found: list[str] = []
    retries = torch.cuda.memory_stats(device).get("num_alloc_retries")
    with knobs.runtime.scope():
        knobs.runtime.jit_post_compile_hook = lambda **_: found.append("compilation")
        yield found
    if torch.cuda.memory_stats(device).get("num_alloc_retries") != retries:
        found.append("allocation")


def timed_step(engine: Engine, batches: list[Batch], stopwatch: Stopwatch) -> dict[str, Any]:
    """Takes a step and returns rank 0's timing of it, so that all ranks agree on when to stop."""
    if engine.step(batches, LEARNING_RATE).skipped:
        raise ConfigError("A step had non-finite gradients and was skipped, so its time would not count the optimizer.")
    lap = stopwatch.lap(batches, engine.flops_per_token(batches))
    return engine.world.on_main(lambda: lap)


def random_batch(engine: Engine, rows: int, length: int) -> Batch:
    """Makes one micro-batch of random tokens, in which each sequence is one document."""
    ids = torch.randint(engine.model.config.vocab_size, (rows, length + 1))
    cu_seqlens = torch.arange(rows + 1, dtype=torch.int32) * length
    batch = Batch(input_ids=ids[:, :-1].contiguous(), labels=ids[:, 1:].contiguous(), cu_seqlens=cu_seqlens)
    return pin(batch, engine.world.device)
