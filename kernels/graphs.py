"""Functions of tensors that never move, recorded as CUDA graphs."""

from collections.abc import Callable, Hashable

import torch


class Graphs:
    """The functions leave their results in such tensors and run in turn, so their graphs share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, function: Callable[[], object]) -> None:
        """Replays the graph with this key. The first call runs eagerly, which compiles it, and then records it."""
        with torch.cuda.device(self._device):
            if key in self._graphs:
                self._graphs[key].replay()
                return
            function()
            graph = torch.cuda.CUDAGraph()
            stream = torch.cuda.Stream()  # PyTorch's own is on the device that first recorded anything
            with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
                function()
            self._graphs[key] = graph
