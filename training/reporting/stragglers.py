"""Finds the slowest rank. A step takes all ranks equally long, so each times only what comes before its waiting."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..step.engine import Engine


class RankTimes(NamedTuple):
    """The seconds that a rank took to two points of a step."""

    compute_start: float = 0.0  # to the start of its passes
    first_collective: float = 0.0  # to where it may have to wait for the others


class RankTimer:
    """Times this rank from `restart` to two points of a step: the start of its passes, and where it meets the others.

    Ranks meet after all passes, to reduce the loss. From ZeRO-2 on they meet within a backward pass, so the second
    point is the end of the first forward pass. The first point shows a late start where an earlier collective would
    hide it, as under ZeRO-3. On a GPU both are CUDA events, and the host waits for neither.
    """

    def __init__(self, engine: Engine) -> None:
        self._world = engine.world
        self._start: Any = None
        self._moments: dict[str, Any] = {}  # by the fields of `RankTimes`
        if self._world.size > 1:
            engine.before_passes = lambda: self._note("compute_start")
            engine.after_passes = lambda: self._note("first_collective")
            if engine.config.parallel.zero_stage >= 2:
                engine.model.register_forward_hook(lambda *_: self._note("first_collective"), prepend=True)
        self.restart()

    def restart(self) -> None:
        if self._world.size > 1:
            self._start = self._moment()
            self._moments = {}

    def arrival(self) -> RankTimes:
        """Call it after the step, when the host has the loss and the device is therefore past both points."""
        return RankTimes(**{point: self._seconds_to(moment) for point, moment in self._moments.items()})

    def _note(self, point: str) -> None:
        if point not in self._moments:
            self._moments[point] = self._moment()

    def _seconds_to(self, moment: Any) -> float:
        return self._start.elapsed_time(moment) / 1000 if self._world.on_gpu else moment - self._start

    def _moment(self) -> Any:
        if not self._world.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def slowest_rank(arrivals: Sequence[RankTimes]) -> dict[str, float]:
    """The metrics for the rank that came to a point furthest behind the median rank. One rank alone has none."""
    if len(arrivals) == 1:
        return {}
    lags = [(max(times) - statistics.median_low(times), times.index(max(times))) for times in zip(*arrivals)]
    lag, rank = max(lags)
    return {"slowest_rank": rank, "slowest_rank_lag": lag}
