"""Describes how a router turns logits into choices and weights."""

from typing import NamedTuple

LEAST_SUM = 1e-20  # This keeps a sum of sigmoids that have all underflowed from being 0.


class Rule(NamedTuple):
    active: int  # K, the experts that a token chooses
    softmax: bool  # The scores are the softmax of the logits, and otherwise their sigmoids.
    normalise: bool  # The chosen scores are divided by their sum.
    scale: float  # This then multiplies them.
