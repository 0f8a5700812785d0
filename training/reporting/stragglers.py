"""Finds the slowest rank. Collectives make a step equally long on all ranks, so each times its work before them."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..step.engine import Engine


class RankTimes(NamedTuple):
    """The seconds that a rank took to reach two points of a step."""

    compute_start: float = 0.0  # The rank starts its first forward pass.
    first_collective: float = 0.0  # The rank may have to wait for the others.


class RankTimer:
    """Times this rank from `restart` to the start of its computation and to its first collective.

    The first collective is the loss reduction after all backward passes. ZeRO-2 and ZeRO-3 communicate during the
    backward pass, so there the end of the first forward pass stands for it. The start of computation shows a delay that
    ZeRO-3's all-gathers would hide. On a GPU both points are CUDA events, which do not block the CPU.
    """

    def __init__(self, engine: Engine) -> None:
        self._world = engine.world
        self._start: Any = None
        self._timestamps: dict[str, Any] = {}  # The keys are the fields of `RankTimes`.
        if self._world.size > 1:
            engine.before_passes = lambda: self._record("compute_start")
            engine.after_passes = lambda: self._record("first_collective")
            if engine.config.parallel.zero_stage >= 2 or engine.config.parallel.experts > 1:
                engine.model.register_forward_hook(lambda *_: self._record("first_collective"), prepend=True)
        self.restart()

    def restart(self) -> None:
        if self._world.size > 1:
            self._start = self._timestamp()
            self._timestamps = {}

    def arrival(self) -> RankTimes:
        """Returns the step's times. Call it after reading the loss, when the GPU has passed both points."""
        return RankTimes(**{point: self._seconds_to(timestamp) for point, timestamp in self._timestamps.items()})

    def _record(self, point: str) -> None:
        if point not in self._timestamps:
            self._timestamps[point] = self._timestamp()

    def _seconds_to(self, timestamp: Any) -> float:
        return self._start.elapsed_time(timestamp) / 1000 if self._world.on_gpu else timestamp - self._start

    def _timestamp(self) -> Any:
        if not self._world.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def slowest_rank(rank_times: Sequence[RankTimes]) -> dict[str, float]:
    """Returns the rank that lagged furthest behind the median at either point, and its lag. One rank has neither."""
    if len(rank_times) == 1:
        return {}
    lags = [(max(times) - statistics.median_low(times), times.index(max(times))) for times in zip(*rank_times)]
    lag, rank = max(lags)
    return {"slowest_rank": rank, "slowest_rank_lag": lag}
