"""Sorts the (query, block) pairs by block, so that one program can hold a block's keys and stream its queries.

The pairs of one key head are numbered in the order `[N, H / G, picks]`. A *task* is up to `TASK_PAIRS` pairs of one
block, so a block that every query picks is spread over many programs. No shape depends on a tensor's values.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .budget import FarBlocks

TASK_PAIRS = 2048


def sorted_pairs(picks: Tensor, far: FarBlocks, key_heads: int) -> Tensor:
    """Returns int32 `[G, pairs + blocks + 1]`: each key head's pairs by block, and then the bounds of each block's."""
    blocks = len(far.starts)
    dtype = torch.int16 if key_heads * (blocks + 1) < 2**15 else torch.int32  # It halves the passes of a radix sort.
    labels = torch.arange(key_heads * (blocks + 1), dtype=dtype, device=picks.device).view(key_heads, -1)
    numbers = torch.where(picks >= 0, picks + far.firsts[:, None, None], blocks)
    by_head = numbers.view(len(picks), key_heads, -1).transpose(0, 1).to(dtype, memory_format=torch.contiguous_format)
    ordered, order = (by_head.flatten(1) + labels[:, :1]).flatten().sort(stable=True)
    pairs = picks.numel() // key_heads
    table = picks.new_empty(key_heads, pairs + blocks + 1)
    earlier = torch.arange(key_heads, device=picks.device)[:, None] * pairs
    torch.sub(order.view(key_heads, pairs), earlier, out=table[:, :pairs])
    table[:, pairs:] = torch.searchsorted(ordered, labels) - earlier
    return table


class Tasks(NamedTuple):
    bounds: Tensor  # int32 [G, blocks + 1]: of each block's tasks
    blocks: Tensor  # int32 [G, tasks]: the block of each task. The spare tasks have the number after the last block

    @classmethod
    def of(cls, table: Tensor, blocks: int) -> "Tasks":
        """Cuts the result of `sorted_pairs` into tasks."""
        pairs = table.shape[1] - blocks - 1
        ends = ((table[:, pairs:].diff() + TASK_PAIRS - 1) // TASK_PAIRS).cumsum(1, dtype=torch.int32)
        tasks = torch.arange(blocks + pairs // TASK_PAIRS, dtype=torch.int32, device=table.device)
        owners = torch.searchsorted(ends, tasks.repeat(len(table), 1), right=True, out_int32=True)
        return cls(F.pad(ends, (1, 0)), owners)
