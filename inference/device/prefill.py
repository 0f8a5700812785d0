"""Prefills prompts with the chunked kernels: several in one forward pass, and each a slice at a time."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...model.decoding.cache import TnlCache
from ...model.layout import Layout
from ...model.mixer import State
from ...model.modeling import TnlForCausalLM
from ..requests import Score
from ..state import TextState
from .sampler import Scores

SLICE = 2048  # Slices end at multiples of this, so that prompts with a common prefix can share a cached state.
PASS_TOKENS = 8192
SCORED_TOKENS = 256  # The logits of this many tokens exist at once.


def tokens_to_prefill(state: TextState) -> int:
    return len(state.ids) - 1 - state.read


def next_slice(state: TextState) -> np.ndarray:
    """Returns the ids of a text's next pass. Slices grow with the text, and its last multiple of SLICE ends one."""
    end = len(state.ids) - 1
    whole_slices = min(end, state.read + min(max(state.read, SLICE), PASS_TOKENS)) // SLICE * SLICE
    return state.ids[state.read : whole_slices if whole_slices > state.read else end]


def choose_batch(states: Sequence[TextState], is_recurrent: bool) -> list[int]:
    """Returns the indices of the texts to prefill in one pass. The first text is always among them."""
    shapes = [[x.shape for layer in state.layers for x in layer] for state in states]
    chosen: list[int] = []
    lengths: list[int] = []
    for index, state in enumerate(states):
        with_it = [*lengths, len(next_slice(state))]
        # A growing KV cache is padded to the longest in its pass.
        tokens = sum(with_it) if is_recurrent else len(with_it) * (state.read + max(with_it))
        if not chosen or (tokens <= PASS_TOKENS and shapes[index] == shapes[0]):
            chosen.append(index)
            lengths = with_it
    return chosen


@torch.no_grad()
def prefill(model: TnlForCausalLM, state: TextState) -> TextState:
    """Prefills one text up to its last token."""
    while tokens_to_prefill(state):
        [(state, _)] = prefill_slices(model, [state])
    return state


def prefill_slices(model: TnlForCausalLM, states: Sequence[TextState]) -> list[tuple[TextState, Tensor]]:
    """Prefills each text's next slice. Returns its new state and the slice's final hidden states, both as views."""

    def on_device(values: np.ndarray | list[int]) -> Tensor:
        return torch.tensor(values).to(model.device, non_blocking=True)

    slices = [next_slice(state) for state in states]
    lengths = [len(ids) for ids in slices]
    cache = TnlCache()
    cache.offsets = on_device([state.read for state in states])
    cache.states = [tuple(map(torch.cat, zip(*layer))) for layer in zip(*(state.layers for state in states))]
    if len(set(lengths)) == 1:
        layout = Layout.of_rows(len(states), lengths[0], cache.offsets, model.device)
    else:
        cu_seqlens = on_device([0, *itertools.accumulate(lengths)])
        layout = Layout.of_documents(cu_seqlens, total=sum(lengths), longest=max(lengths), offsets=cache.offsets)
    ids = on_device(np.concatenate(slices))
    hidden = model.model(ids[None], layout=layout, cache=cache, return_dict=True).last_hidden_state[0]
    return split_batch(states, cache.states, hidden.split(lengths))


def split_batch(
    states: Sequence[TextState], layers: Sequence[State], hidden: Sequence[Tensor]
) -> list[tuple[TextState, Tensor]]:
    """Splits the batched layer states of a pass, and pairs each text's new state with its final hidden states."""
    results = []
    for row, (state, own) in enumerate(zip(states, hidden)):
        own_layers = [tuple(x[row : row + 1] for x in layer) for layer in layers]
        results.append((replace(state, read=state.read + len(own), layers=own_layers), own))
    return results


def score_slice(model: TnlForCausalLM, state: TextState, hidden: Tensor, alternatives: int) -> list[Score]:
    """Returns the log-probability of the next token at each position of the slice that was just prefilled."""
    targets = torch.tensor(state.ids[state.read - len(hidden) + 1 : state.read + 1], device=hidden.device)
    scores = []
    for x, tokens in zip(hidden.split(SCORED_TOKENS), targets.split(SCORED_TOKENS)):
        found = Scores.of(model.lm_head(x).float(), tokens)
        scores += Scores(*(part.cpu() for part in found)).as_list(alternatives)
    return scores
