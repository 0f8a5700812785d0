"""Prefills a few short prompts in one CUDA graph, because launching those kernels takes longer than running them."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...model.decoding.cache import TnlCache
from ...model.layout import Layout
from ...model.mixer import State
from ..state import TextState
from .decoder import Decoder
from .prefill import split_batch, tokens_to_prefill

TOKENS = 512  # of all prompts of a pass
MOST_PROMPTS = 8


class ShortPrompts:
    """Prefills at one fixed shape. Empty documents replace missing prompts, and a last one takes the padding."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._model = decoder.model
        self._prompts = min(MOST_PROMPTS, len(decoder.slots.positions))
        self._ids = torch.zeros(TOKENS, dtype=torch.int64, device=self._model.device)
        self._cu_seqlens = torch.zeros(self._prompts + 2, dtype=torch.int32, device=self._model.device)
        self._results: list[State] = []  # each layer's states, and then the last hidden states

    def fits(self, states: Sequence[TextState]) -> bool:
        return (
            self._decoder.graphs is not None
            and self._model.model.is_recurrent
            and not any(state.read for state in states)
            and len(states) <= self._prompts
            and sum(map(tokens_to_prefill, states)) <= TOKENS
        )

    def prefill(self, states: Sequence[TextState]) -> list[tuple[TextState, Tensor]]:
        """Prefills whole texts, and returns what `prefill_slices` does. The next pass overwrites the results."""
        assert self._decoder.graphs is not None
        lengths = [tokens_to_prefill(state) for state in states]
        missing = [0] * (self._prompts - len(states))
        bounds = [0, *itertools.accumulate(lengths + missing), TOKENS]
        ids = np.concatenate([state.ids[:-1] for state in states])
        self._ids.copy_(torch.from_numpy(np.pad(ids, (0, TOKENS - len(ids)))), non_blocking=True)
        self._cu_seqlens.copy_(torch.tensor(bounds, dtype=torch.int32), non_blocking=True)
        self._decoder.graphs.run("short prompts", self._pass)
        *layers, (hidden,) = self._results
        return split_batch(states, layers, hidden[: len(ids)].split(lengths))

    def _pass(self) -> None:
        layout = Layout.of_documents(self._cu_seqlens, total=TOKENS, longest=TOKENS, offsets=None)
        cache = TnlCache()
        output = self._model.model(self._ids[None], layout=layout, cache=cache, return_dict=True)
        results = [*cache.states, (output.last_hidden_state[0],)]
        self._results = self._results or [tuple(map(torch.empty_like, part)) for part in results]
        for kept, new in zip(itertools.chain(*self._results), itertools.chain(*results), strict=True):
            kept.copy_(new)
