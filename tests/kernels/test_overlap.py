"""Overlapped launches: no kernel may touch what an earlier one does before it has waited."""

import pytest
import torch
from families import MODELS
from helpers import DEVICE, small_model

from tnl.kernels import overlap_triton
from tnl.kernels.graphs import Graphs
from tnl.model.decoding.slots import Slots
from tnl.model.decoding.step import advance

WIDE = ["model.hidden_size=1024", "model.num_attention_heads=8", "model.intermediate_size=2816"]


@torch.no_grad()
def decoded(model, tokens):
    """Returns the logits after each of the tokens `[steps, rows]` and the last states, from one CUDA graph."""
    slots = Slots.empty(model.model.layers, rows=tokens.shape[1], capacity=len(tokens), device=DEVICE)
    graphs, ids, steps = Graphs(torch.device("cuda", 0)), tokens[0].clone(), []
    logits = torch.zeros(len(ids), model.config.vocab_size, device=DEVICE)
    for own in tokens:
        ids.copy_(own)
        graphs.run("step", lambda: logits.copy_(advance(model, ids, slots)))
        steps.append(logits.clone())
    return [torch.stack(steps), *slots.tensors()]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "rows"), [("tnl", 1), ("tnl", 4), ("tnl", 64), ("windowed", 1), ("delta", 1)])
def test_a_thousand_decoded_tokens_equal_those_of_plain_launches(monkeypatch, family, rows):
    model = small_model(*MODELS[family], *WIDE, "model.num_hidden_layers=4", device=DEVICE).bfloat16()
    tokens = torch.randint(384, (1000, rows), device=DEVICE)
    overlapping = decoded(model, tokens)
    monkeypatch.setattr(overlap_triton, "FIRST_CAPABILITY", 10_000)
    assert all(map(torch.equal, overlapping, decoded(model, tokens)))
