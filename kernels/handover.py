"""Lets an op skip a pass over memory by working with the fused matmul before it or after it.

The two know nothing of each other, so one leaves a note on the tensor between them. A note is only a shortcut. Where
none arrives, as under `torch.compile` or through a view, both ops do their usual work.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Slot(NamedTuple):
    """The place in which a matmul's backward pass reads the gradient of its result."""

    rows: Tensor  # [N, width], whose rows may lie apart
    scale: Tensor | None = None  # In FP8, the rows hold the gradient divided by this.


def offer_slot(x: Tensor, open_slot: Callable[[], Slot]) -> None:
    """Offers the op that reads x a slot for the gradient of x. `open_slot` returns it, during the backward pass."""
    vars(x)["open_slot"] = open_slot


def take_slot(x: Tensor) -> Callable[[], Slot] | None:
    """Takes any offer on x. An op that opens the slot must fill it, and returns no gradient of x."""
    return None if torch.compiler.is_compiling() else vars(x).pop("open_slot", None)


def attach_peaks(y: Tensor, peaks: Tensor) -> None:
    """Attaches to y a small tensor that has the same largest magnitude."""
    if not torch.compiler.is_compiling() and not y.is_inference():
        vars(y)["peaks"] = (y._version, peaks)


def peaks_of(y: Tensor) -> Tensor:
    """Returns what `attach_peaks` attached to y if y has not changed since, and otherwise y."""
    version, peaks = vars(y).pop("peaks", (None, y))
    return peaks if peaks is y or version == y._version else y
