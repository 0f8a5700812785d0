"""The cache of `generate(cache_implementation="static")`, under which transformers compiles a token's step."""

from typing import Any

import torch

from .cache import TnlCache
from .slots import Slots


class TnlStaticCache(TnlCache):
    """Takes the prefill as any cache does. `settle` then moves its states into slots, which each step overwrites."""

    is_compileable = True

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.slots: Slots | None = None

    def settle(self, model: Any) -> None:
        """Moves the states into slots. The model reuses those, since new addresses would need a new CUDA graph."""
        assert self.offsets is not None
        blocks, rows = model.model.layers, len(self.offsets)
        wanted = (rows, 0 if model.model.is_recurrent else self.capacity, model.dtype, model.device)
        kind, slots = getattr(model, "_static_slots", (None, None))
        if slots is None or kind != wanted:
            slots = Slots.empty(blocks, rows, self.capacity, model.device)
            for x in slots.tensors():
                torch._dynamo.mark_static_address(x)
            model._static_slots = (wanted, slots)
        for row, length in enumerate(self.offsets.tolist()):
            slots.fill(row, blocks, [tuple(x[row : row + 1] for x in state) for state in self.states], length)
        self.slots = slots
        self.states = []
