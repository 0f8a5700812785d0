"""Defines the cache, which holds the layers' states between forward passes."""

import torch
from torch import Tensor

from ..mixer import State


class TnlCache:
    """Each layer's state after the tokens seen so far. Where the mixers' states are fixed, so is its size.

    A forward pass updates the cache that it is given. `copy.copy(cache)` is a snapshot.
    """

    is_compileable = False
    is_croppable = False

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states: list[State] = []
        self.offsets: Tensor | None = None  # the real tokens seen by each row or document
        self.columns = 0  # the input columns seen, padding included
        self.origins: Tensor | None = None  # where the caller's position_ids put each row's first token, if not at 0

    def advance(self, states: list[State], lengths: Tensor, columns: int) -> None:
        self.states = states
        self.offsets = lengths.long() if self.offsets is None else self.offsets + lengths
        self.columns += columns

    def note_positions(self, position_ids: Tensor, real: Tensor) -> None:
        """Remembers how the caller numbered the tokens `[B, T]` that the cache has just advanced over."""
        assert self.offsets is not None
        last = position_ids.gather(1, real.cumsum(1).argmax(1, keepdim=True))[:, 0]
        self.origins = torch.where(real.any(1), last + 1 - self.offsets, 0 if self.origins is None else self.origins)

    def check_positions(self, position_ids: Tensor, real: Tensor) -> None:
        """Refuses positions `[B, T]` that do not continue from the cached tokens, with or without their padding."""
        if self.offsets is None or len(self.offsets) != len(real):  # the layout refuses another number of rows
            return
        column = real.int().argmax(1)
        first = position_ids.gather(1, column[:, None])[:, 0] - (0 if self.origins is None else self.origins)
        goes_on = (self.offsets <= first) & (first <= self.columns + column)
        if not goes_on[real.any(1) & (self.offsets > 0)].all():
            raise ValueError(
                "position_ids do not go on from the cache, and a state moves by one position for each token. "
                "Leave them out, or start a new document with a new cache."
            )

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reorder_cache(self, rows: Tensor) -> None:
        self.states = [tuple(x[rows.to(x.device)] for x in state) for state in self.states]
        self.offsets = None if self.offsets is None else self.offsets[rows.to(self.offsets.device)]
        self.origins = None if self.origins is None else self.origins[rows.to(self.origins.device)]

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.as_tensor(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.offsets is not None:
            self.reorder_cache(torch.arange(len(self.offsets)).repeat_interleave(repeats))

    def crop(self, *args: int, **kwargs: int) -> None:
        raise ValueError("A state cannot take tokens back. Keep a copy.copy(cache) from before them instead.")

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for state in self.states for x in state)
