"""Times short pieces of work. On a GPU it counts device time from a cold cache, or wall-clock time."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

FEWEST_RUNS = 3
MOST_RUNS = 20
ENOUGH_MS = 100  # After `FEWEST_RUNS`, timing ends once the runs add up to this.
STEADY_MS = 400  # A wall-clock time is the mean over calls that last this long in all.
COPY_SCALE = 4  # a copy of this many times a tensor is long enough to reach the full bandwidth
FILLER_BYTES = 2**30  # This is larger than any GPU's cache.
FILLER_WRITES = 12  # This many writes keep the GPU busy while Python queues the passes, which hides CPU overhead.

Passes = Sequence[Callable[[], Any]]


class Timing(NamedTuple):
    """The times of several runs, in milliseconds."""

    median: float
    least: float
    most: float


def forward_and_backward(forward: Callable[[], Tensor], inputs: Sequence[Tensor], grad: Tensor) -> Passes:
    outputs: list[Tensor] = []  # This carries the output from the forward pass to the backward pass.
    return [lambda: outputs.append(forward()), lambda: torch.autograd.grad(outputs.pop(), inputs, grad)]


def time_passes(passes: Passes, device: torch.device) -> list[Timing]:
    """Returns the timing of each pass, and then of their sum. The first run warms up and is not counted."""
    time_once = _gpu_ms if device.type == "cuda" else _cpu_ms
    time_once(passes, device)
    runs: list[list[float]] = []
    totals: list[float] = []
    while len(runs) < FEWEST_RUNS or (len(runs) < MOST_RUNS and sum(totals) < ENOUGH_MS):
        runs.append(time_once(passes, device))
        totals.append(sum(runs[-1]))
    each_pass = [[run[index] for run in runs] for index in range(len(passes))]
    return [Timing(statistics.median(times), min(times), max(times)) for times in (*each_pass, totals)]


def clock_ms(passes: Passes, device: torch.device) -> float:
    """Returns the passes' wall-clock time when they are called in a loop, which includes their CPU overhead."""

    def mean_ms(runs: int) -> float:
        start = time.perf_counter()
        for run in list(passes) * runs:
            run()
        torch.cuda.synchronize(device)
        return 1000 * (time.perf_counter() - start) / runs

    return mean_ms(max(1, int(STEADY_MS / mean_ms(1))))


def move_ms(x: Tensor) -> float:
    """Returns the time to read or to write x once, at the bandwidth of a large copy."""
    source = torch.cat([x] * COPY_SCALE)
    target = torch.empty_like(source)
    copy, _ = time_passes([lambda: target.copy_(source)], x.device)
    return copy.median / (2 * COPY_SCALE)  # a copy reads and writes


def _cpu_ms(passes: Passes, device: torch.device) -> list[float]:
    moments = [time.perf_counter()]
    for run in passes:
        run()
        moments.append(time.perf_counter())
    return [1000 * (end - start) for start, end in pairwise(moments)]


def _gpu_ms(passes: Passes, device: torch.device) -> list[float]:
    filler = torch.empty(FILLER_BYTES, dtype=torch.uint8, device=device)
    for _ in range(FILLER_WRITES):
        filler.zero_()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(passes) + 1)]
    events[0].record()
    for run, event in zip(passes, events[1:]):
        run()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]
