"""Divides a query's keys into far blocks and a recent window. Blocks are counted from the start of their document."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

LANES = 4  # Block b is in lane `b % LANES`, and the selector takes equally many blocks from each lane.
BLOCK_SIZES = (16, 32, 64)
NO_RANK = -(2**31)  # The selector ranks every far block above this.
SMALLEST_SCALE = 1e-30  # It rounds q and k to int8 by their largest value, or by this if they are all zero.


class Budget(NamedTuple):
    """The most that a query sees. It sees all of its document if that is no more than `keys`."""

    window: int  # the keys of the recent blocks. The last of those is the query's own, which it sees up to itself
    picks: int  # the far blocks
    block: int  # the keys of a block

    @property
    def keys(self) -> int:
        return self.window + self.picks * self.block

    def check(self) -> None:
        if self.block not in BLOCK_SIZES:
            raise ValueError(f"A block must have one of {BLOCK_SIZES} keys, not {self.block}")
        if self.window < 1 or self.window % self.block:
            raise ValueError(f"The window must be a positive multiple of the block, {self.block}, not {self.window}")
        if self.picks < 1 or self.picks % LANES:
            raise ValueError(f"The picks must be a positive multiple of {LANES}, not {self.picks}")

    def far_blocks(self, lengths: Tensor) -> Tensor:
        """Returns how many blocks lie before the window of queries that have `lengths` keys, their own among them."""
        return torch.where(lengths > self.keys, (lengths - self.window + self.block - 1) // self.block, 0)


class FarBlocks(NamedTuple):
    """Numbers the far blocks of all documents on one axis, whose length depends on no tensor's values."""

    counts: Tensor  # int32 [N]: how many far blocks each query has
    firsts: Tensor  # int32 [N]: the number of the first block of its document, a multiple of LANES
    starts: Tensor  # int32 [blocks]: the first key of each block, or -1 if no query has a far block of that number

    @classmethod
    def of(cls, start: Tensor, stop: Tensor, keys: int, budget: Budget) -> "FarBlocks":
        """Finds the blocks among so many `keys`, where query i has the keys from `start[i]` up to `stop[i]`."""
        counts = budget.far_blocks(stop - start)
        firsts = _first_number(start, budget)
        numbers = torch.arange(block_numbers(keys, budget), dtype=torch.int32, device=start.device)
        last_query = (torch.searchsorted(firsts, numbers, right=True) - 1).clamp(min=0)  # of each number's document
        within = numbers - firsts[last_query]
        exists = (within >= 0) & (within < counts[last_query])
        return cls(counts, firsts, torch.where(exists, start[last_query] + within * budget.block, -1))


def block_numbers(keys: int, budget: Budget) -> int:
    """Returns the length of the axis on which `FarBlocks` numbers the blocks of so many keys."""
    return _first_number(keys, budget) + LANES


def _first_number(start: Any, budget: Budget) -> Any:
    """A document that has far blocks is longer than the budget, so the second term leaves it room to fill its lanes."""
    return LANES * (start // (LANES * budget.block) + start // budget.keys)
