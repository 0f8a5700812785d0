"""Captures functions of static tensors as CUDA graphs."""

from collections.abc import Callable, Hashable

import torch


class Graphs:
    """Holds CUDA graphs that share one memory pool, as they run in turn and write their results to static tensors."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, function: Callable[[], object]) -> None:
        """Replays the graph with this key. The first call runs eagerly, which compiles it, and then captures it."""
        with torch.cuda.device(self._device):
            if key in self._graphs:
                self._graphs[key].replay()
                return
            function()
            graph = torch.cuda.CUDAGraph()
            stream = torch.cuda.Stream()  # PyTorch's default is on the device that captured first.
            with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
                function()
            self._graphs[key] = graph
