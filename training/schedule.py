"""The learning rate and the sequence length, as functions of the step alone."""

import math

from ..configs.schema import Schedule, Train


def learning_rate(step: int, steps: int, peak: float, schedule: Schedule) -> float:
    """Returns the learning rate of a step. Steps count from 1 to `steps`.

    A restart divides them into two cycles, each of which has its own warmup and decay.
    """
    restart = schedule.restart_step
    if restart is None or step <= restart:
        return _rate_in_cycle(step, restart or steps, schedule.warmup_steps, peak, schedule)
    return _rate_in_cycle(step - restart, steps - restart, schedule.rewarmup_steps or 0, peak, schedule)


def _rate_in_cycle(step: int, steps: int, warmup_steps: int, peak: float, schedule: Schedule) -> float:
    if step <= warmup_steps:
        return peak * step / warmup_steps
    start = warmup_steps
    if schedule.kind == "wsd":
        start = max(start, steps - round(steps * schedule.decay_fraction))
    progress = max(0, step - start) / max(1, steps - start)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if schedule.kind == "cosine" else 1 - progress
    return peak * (schedule.final_ratio + (1 - schedule.final_ratio) * remaining)


def sequence_length(step: int, train: Train) -> int:
    return next((length for last, length in train.length_warmup if step <= last), train.seq_len)
