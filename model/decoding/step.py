"""Decodes one token of each sequence, in place and in few kernel launches. The CPU reads no tensor's values."""

from typing import Any

import torch
from torch import Tensor

from ..layout import Layout
from ..parts.decoding import DecodingSublayer, normed_rows
from .slots import Slots


def advance(model: Any, ids: Tensor, slots: Slots) -> Tensor:
    """Advances the slots of a `TnlForCausalLM` by the tokens `[B]`, and returns the next tokens' logits `[B, V]`."""
    body = model.model
    rows = torch.arange(len(ids) + 1, dtype=torch.int32, device=ids.device)
    places = (rows[:-1], torch.zeros_like(rows[:-1]))
    layout = Layout(rows, slots.positions, longest=1, equal=True, places=places, in_slots=True, input_ids=ids)
    layout = body.prepare(layout)
    x = body.embed_tokens(ids)
    if model.config.scale_embedding:
        x = x * model.config.hidden_size**0.5
    for block, state in zip(body.layers, slots.states):
        x, next_state, _ = block(x, layout, state, want_state=True)
        for slot, new in zip(state, next_state or (), strict=True):
            if new is not slot:
                slot.copy_(new)
    slots.positions.add_(1)
    return DecodingSublayer(x, normed_rows(x, body.norm), model.config.backend).project(model.lm_head)[0]
