"""Converts the keys that restate another key in other units, such as a run's length in tokens instead of steps."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from ..common.errors import ConfigError
from .schema import Config

# Each of these keys is an alternative to the key that it maps to.
ALTERNATIVES = {
    "train.tokens": "train.steps",
    "train.batch_tokens": "train.batch_size",
    "schedule.warmup_fraction": "schedule.warmup_steps",
    "schedule.decay_steps": "schedule.decay_fraction",
}
# By convention a run of 300B tokens is decimal, while a batch of 4M is 2,048 sequences of 2,048 tokens.
BASES = {"tokens": 1000, "batch_tokens": 1024}
POWERS = {"": 0, "K": 1, "M": 2, "B": 3, "G": 3, "T": 4}
COUNT = re.compile(r"(?P<number>\d[\d_]{0,30}\.?\d{0,30}(e\+?\d\d?)?) ?(?P<suffix>[KMBGT]?)", re.IGNORECASE)


def with_whole_counts(train: dict[str, Any]) -> dict[str, Any]:
    """Returns the values of the `train` section with counts such as 300B and 300e9 parsed to integers."""
    spelt = [name for name in BASES if isinstance(train.get(name), str | float)]
    return train | {name: read_count(f"train.{name}", str(train[name])) for name in spelt}


def read_count(key: str, text: str) -> int:
    """Parses a count such as 300B. Its suffix is decimal, unless the key's name ends in `batch_tokens`."""
    match = COUNT.fullmatch(text)
    base = BASES.get(key.rpartition(".")[2], 1000)
    count = Decimal(match["number"]) * base ** POWERS[match["suffix"].upper()] if match else None
    if count is None or count != count.to_integral_value():
        raise ConfigError(f"{key} must be a whole number, as in 4194304, 300e9 or 4M, not {text}.")
    return int(count)


def displaced_by(overrides: Iterable[str]) -> list[str]:
    """Returns the overrides that a command implies. For example, `train.steps` unsets a preset's `train.tokens`."""
    typed = {name.lstrip("+"): value for name, _, value in (word.partition("=") for word in overrides)}
    implied = []
    for key, plain in ALTERNATIVES.items():
        if plain in typed and typed.get(key, "null") != "null":
            raise ConfigError(f"{key} and {plain} say the same thing in two ways. Leave one out.")
        if plain in typed and key not in typed:
            implied.append(f"{key}=null")
    return implied


def with_counts(config: Config, step: int = 0, tokens: int = 0) -> Config:
    """Derives steps, batch size and schedule from their alternatives, in a run that is at `step` and `tokens`."""
    train, schedule = config.train, config.schedule
    if train.batch_tokens is not None:
        if train.batch_tokens % train.seq_len:
            raise ConfigError(
                f"train.batch_tokens={train.batch_tokens} must be a multiple of train.seq_len={train.seq_len}. "
                f"Set it to {max(1, round(train.batch_tokens / train.seq_len)) * train.seq_len}."
            )
        train = replace(train, batch_size=train.batch_tokens // train.seq_len)
    if train.tokens is not None:
        steps_left = math.ceil(max(train.tokens - tokens, 0) / (train.batch_size * train.seq_len))
        train = replace(train, steps=step + steps_left)
    if schedule.warmup_fraction is not None:
        schedule = replace(schedule, warmup_steps=round(schedule.warmup_fraction * train.steps))
    if schedule.decay_steps is not None:
        scheduled_steps = max(1, train.steps - (schedule.restart_step or 0))
        schedule = replace(schedule, decay_fraction=min(1.0, schedule.decay_steps / scheduled_steps))
    return replace(config, train=train, schedule=schedule)
