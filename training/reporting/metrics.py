"""Times a step, and sends its metrics to the run folder, the terminal and wandb."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ...configs.schema import Config
from ...data.sampling.stream import Batch
from ..hardware import mfu_peak
from ..saving.run_folder import RunFolder
from ..slow_work import slow_work
from ..step.engine import Engine
from .display import Display
from .tracker import Tracker


class Stopwatch:
    """Measures throughput. A lap is all the time since the previous one, including data loading and logging."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._peak_flops = mfu_peak(engine.world.device, engine.config.train.precision)
        self.restart()

    def restart(self) -> None:
        self._start = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves a block's time out of the current lap."""
        start = time.perf_counter()
        yield
        self._start += time.perf_counter() - start

    def lap(self, batches: Sequence[Batch], flops_per_token: float) -> dict[str, Any]:
        """Returns the speed metrics of the last step. On a GPU, a lap may include the previous update, not its own."""
        now = time.perf_counter()
        seconds = now - self._start
        self._start = now
        tokens = sum(batch.input_ids.numel() for batch in batches) / self._engine.mesh.sequence_ranks
        tgs = tokens / seconds
        flops, peak = tgs * flops_per_token, self._peak_flops
        return {
            "seconds": seconds,
            "tgs": tgs,
            "mfu": flops / peak if peak and flops <= peak else None,  # A peak measured on a busy GPU is too low.
            "peak_memory_gib": self._engine.take_peak_memory_gib(),
        }


class Reporter:
    """Sends each step's metrics to the run folder, wandb and the terminal. Only rank 0 has one."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder = folder
        with slow_work():
            self._tracker = Tracker(config.wandb, folder.path, asdict(config), x_axis="step")
        self._display = Display(config.train.steps)

    def report(self, metrics: dict[str, Any], durable: bool) -> None:
        self._folder.record(metrics, durable)
        self._tracker.log(metrics)
        self._display.show(metrics)

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        self._display.close()
        with slow_work():
            self._tracker.close(failed=error is not None)


def tracing(path: Path | None) -> AbstractContextManager:
    """Writes a Chrome trace of the block, which Perfetto opens."""
    if path is None:
        return nullcontext()
    return torch.profiler.profile(on_trace_ready=lambda profile: profile.export_chrome_trace(str(path)))
