"""Describes how one of tnl's tensors is computed from the stored tensors of another layout."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Shapes = dict[str, tuple[int, ...]]  # of tensors, by their names


class Source(NamedTuple):
    parts: Shapes  # the stored tensors that it needs
    convert: Callable[..., Tensor]  # takes those, in their order


def stacked(parts: Shapes) -> Source:
    """Returns a source that stacks the rows of its parts. A single part is taken as it is."""
    return Source(parts, lambda *tensors: torch.cat(tensors) if len(tensors) > 1 else tensors[0])


def own_sources(shapes: Shapes) -> dict[str, Source]:
    """Returns the sources for files in our own layout."""
    return {name: stacked({name: shape}) for name, shape in shapes.items()}
