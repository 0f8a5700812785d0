"""Keeps the states of a batch in static tensors, as a CUDA graph needs them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..mixer import State


class Slots(NamedTuple):
    """The decoder's preallocated states. A sequence's slot is one row of every tensor, which a step overwrites."""

    states: list[State]  # of each layer, in the form that its mixer's `empty_slots` gives
    positions: Tensor  # int64 [rows]: how many tokens each sequence has so far

    @classmethod
    def empty(cls, blocks: Sequence[Any], rows: int, capacity: int, device: torch.device) -> "Slots":
        """Allocates the slots. `capacity` is the most tokens that a sequence may have, if some state grows."""
        states = [block.empty_slots(rows, capacity, device) for block in blocks]
        return cls(states, torch.zeros(rows, dtype=torch.int64, device=device))

    def view(self, start: int, stop: int) -> "Slots":
        return Slots([tuple(x[start:stop] for x in state) for state in self.states], self.positions[start:stop])

    def tensors(self) -> list[Tensor]:
        return [self.positions, *(x for state in self.states for x in state)]

    def fill(self, row: int, blocks: Sequence[Any], states: Sequence[State], length: int) -> None:
        """Copies one sequence's states after `length` tokens into a slot. Without states, the slot starts anew."""
        slot = self.view(row, row + 1)
        slot.positions.fill_(length)
        for layer, (block, own) in enumerate(zip(blocks, slot.states)):
            block.fill_slot(own, states[layer] if length else None, length)

    def move(self, source: int, target: int) -> None:
        for x in self.tensors():
            x[target].copy_(x[source])
