"""Hands each feed-forward layer what it counted in a step on all ranks, such as the tokens that chose each expert."""

import torch
from torch import Tensor

from ...model.feed_forward import FeedForward
from ...model.modeling import TnlForCausalLM
from ..world import World


class LayerCounts:
    """The counts are integers, so their sums do not depend on how a step is split between passes and ranks."""

    def __init__(self, model: TnlForCausalLM, world: World) -> None:
        self._layers: list[FeedForward] = [block.mlp for block in model.model.layers]
        self._world = world
        self._counts: dict[int, Tensor] = {}
        self._names: list[str] = []
        self._values = torch.empty(0)
        for layer in self._layers:
            layer.is_stepped = True

    def gather(self, counts: dict[int, Tensor]) -> None:
        """Sums this rank's counts, by layer, over all ranks, and starts to copy their metrics to the CPU."""
        if not counts:
            return
        sums = self._world.sum(torch.cat([x.flatten() for x in counts.values()]))
        parts = sums.split([x.numel() for x in counts.values()])
        self._counts = {layer: part.view_as(x) for (layer, x), part in zip(counts.items(), parts)}
        metrics = {
            f"{name}/{layer}": value.float()
            for layer, x in self._counts.items()
            for name, value in self._layers[layer].count_metrics(x).items()
        }
        self._names = list(metrics)
        if metrics:
            self._values = torch.stack(list(metrics.values())).to("cpu", non_blocking=True)

    def end_step(self, skipped: bool) -> dict[str, float]:
        """Lets the layers update their buffers, and returns the metrics. The CPU must have waited since `gather`."""
        for layer, counts in () if skipped else self._counts.items():
            self._layers[layer].after_step(counts)
        return dict(zip(self._names, self._values.tolist()))
