"""Counts a run's parameters and the FLOPs that it has trained with, which scaling laws are fitted to."""

from collections.abc import Sequence
from typing import Any

from ...model.architecture import Architecture
from ..planning.memory import meta_model


def has_count(line: dict[str, Any]) -> bool:
    """Tells whether a line of metrics has the tokens and the FLOPs so far. Earlier releases logged no FLOPs."""
    return isinstance(line.get("tokens"), int) and isinstance(line.get("flops"), float)


class ComputeCounter:
    """Adds up a run's FLOPs, from its `earlier` metrics on. Tokens that those lack cost as much as the next step's."""

    def __init__(self, architecture: Architecture, earlier: Sequence[dict[str, Any]]) -> None:
        model = meta_model(architecture)
        self._sizes: dict[str, float] = {"parameters": model.num_parameters()}
        if model.active_parameters() < model.num_parameters():
            self._sizes["active_parameters"] = model.active_parameters()
        self._tokens, self._flops = 0, 0.0
        for line in filter(has_count, earlier):
            self._tokens, self._flops = line["tokens"], line["flops"]

    def count(self, tokens: int, flops_per_token: float) -> dict[str, float]:
        """Returns the metrics of a step that has brought the run to `tokens`."""
        self._flops += (tokens - self._tokens) * flops_per_token
        self._tokens = tokens
        return self._sizes | {"flops": self._flops}
