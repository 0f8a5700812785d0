"""Describes how the choices of a batch are laid out as rows, grouped by expert."""

from typing import NamedTuple

import torch
from torch import Tensor

TILES = {"triton": 128, "torch": 1}  # Each backend pads an expert's rows to a multiple of this.


class Plan(NamedTuple):
    """The rows of N tokens with K choices each among E experts. All tensors are int32, and -1 stands for none.

    An expert's rows are in the order of their tokens. The rows from `bounds[-1]` on are unused, and no step reads them.
    """

    slots: Tensor  # [N, K], the row of each choice
    choices: Tensor  # [rows], the choice `token * K + k` of each row, or -1 for padding
    tile_experts: Tensor  # [rows / tile], the expert of each tile
    bounds: Tensor  # [E + 1], each expert's first row, and then the end of the last one's


def empty_plan(chosen: Tensor, experts: int, tile: int, count: int | None = None) -> Plan:
    """Allocates a plan with room for any routing. `count` is how many of `chosen` are not -1, by default all."""
    count = chosen.numel() if count is None else count
    tiles = (count + (tile - 1) * torch.sym_min(experts, count)) // tile + 1
    shapes = (chosen.shape, (tiles * tile,), (tiles,), (experts + 1,))
    return Plan(*(chosen.new_empty(shape, dtype=torch.int32) for shape in shapes))
