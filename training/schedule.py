"""The learning rate and the sequence length, as functions of the step alone."""

import math

from ..configs.schema import Schedule, Train


def learning_rate(step: int, steps: int, peak: float, schedule: Schedule) -> float:
    """Returns the learning rate of a step. Steps count from 1 to `steps`."""
    if step <= schedule.warmup_steps:
        return peak * step / schedule.warmup_steps
    start = schedule.warmup_steps
    if schedule.kind == "wsd":
        start = max(start, steps - round(steps * schedule.decay_fraction))
    progress = max(0, step - start) / max(1, steps - start)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if schedule.kind == "cosine" else 1 - progress
    return peak * (schedule.final_ratio + (1 - schedule.final_ratio) * remaining)


def sequence_length(step: int, train: Train) -> int:
    return next((length for last, length in train.length_warmup if step <= last), train.seq_len)
