"""Overlapped launches: no kernel may touch what an earlier one does before it has waited."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from families import MODELS
from helpers import DEVICE, small_model

from tnl.kernels import overlap_triton
from tnl.kernels.graphs import Graphs
from tnl.model.decoding.slots import Slots
from tnl.model.decoding.step import advance

WIDE = ["model.hidden_size=1024", "model.num_attention_heads=8", "model.intermediate_size=2816"]
PRINT_PTX = """
import json, sys, torch
from ahead_of_time import compile_launches, decoding_shapes
from tnl.kernels.delta import step_triton as delta
from tnl.kernels.lightning import step_triton as lightning

def launch():
    decoding_shapes()
    q, state = torch.empty(1, 1, 2, 32), torch.empty(1, 2, 32, 32)
    lightning.launch(q, q, q, q, state, silu=True)
    delta.launch(q, q, q, q[..., 0], q[..., 0], state, scale=1.0, normalize=True)

print(json.dumps([(k.name, k.metadata.launch_pdl, k.asm["ptx"]) for k in compile_launches(launch, int(sys.argv[1]))]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("capability", [86, 90])
def test_from_hopper_on_each_kernel_waits_before_it_touches_anything_but_weights(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", PRINT_PTX, str(capability)]
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1])
    for name, is_overlapped, ptx in json.loads(output):
        before, wait, _ = ptx.partition("griddepcontrol.wait")
        assert is_overlapped == bool(wait) == (capability >= 90), name
        if is_overlapped:
            assert "st.global" not in before and "cp.async" not in before, name
            assert ("ld.global" in before) == (name == "row_matmuls_kernel"), name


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
@pytest.mark.parametrize(
    ("family", "rows"), [("tnl", 1), ("tnl", 4), ("tnl", 64), ("windowed", 1), ("delta", 1), ("kda", 1), ("mla", 4)]
)
def test_a_thousand_decoded_tokens_equal_those_of_plain_launches(monkeypatch, family, rows):
    model = small_model(*MODELS[family], *WIDE, "model.num_hidden_layers=4", device=DEVICE).bfloat16()
    tokens = torch.randint(384, (1000, rows), device=DEVICE)
    overlapping = decoded(model, tokens)
    monkeypatch.setattr(overlap_triton, "FIRST_CAPABILITY", 10_000)
    assert all(map(torch.equal, overlapping, decoded(model, tokens)))
