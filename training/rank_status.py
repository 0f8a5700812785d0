"""The collective at the end of each step, in which every rank learns the status of all others."""

from typing import NamedTuple

import torch

from .reporting.stragglers import RankTimes
from .world import World


class RankStatus(NamedTuple):
    stop_cause: int  # This is the value of `StopRequest.cause`.
    has_failed_write: bool
    arrival: RankTimes


def all_gather_status(world: World, own: RankStatus) -> list[RankStatus]:
    """Returns the status of every rank. All ranks must call it together."""
    if world.size == 1:
        return [own]
    row = [own.stop_cause, own.has_failed_write, *own.arrival]
    table = torch.zeros(world.size, len(row), dtype=torch.float32)
    table[world.rank] = torch.tensor(row, dtype=torch.float32)
    rows = world.sum(table.to(world.device)).tolist()
    return [RankStatus(int(cause), bool(has_failed), RankTimes(*seconds)) for cause, has_failed, *seconds in rows]
