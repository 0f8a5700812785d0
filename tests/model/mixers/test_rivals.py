"""HGRN, TNN and the hybrid."""

import pytest
import torch
import torch.nn.functional as F
from helpers import error, gradients, slow, small_model, worst_error

from tnl.configs.load import compose
from tnl.model.layout import Layout
from tnl.training.planning.memory import meta_model

ROWS = "data.reset_documents=false"


def norm(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def hgrn(mixer, x):
    """The second of two layers."""
    forget, candidate, gate = (x @ mixer.gates.weight.T).chunk(3, -1)
    bound = (1 + mixer.bound.sigmoid()) / 2
    h = [0]
    for f, c in zip(bound + (1 - bound) * forget.sigmoid(), F.silu(candidate)):
        h.append(f * h[-1] + (1 - f) * c)
    return (norm(torch.stack(h[1:])) * gate.sigmoid()) @ mixer.out.weight.T


def tnn(mixer, x):
    u, v = F.silu(x @ mixer.uv.weight.T).chunk(2, -1)
    k = torch.arange(len(x)).double()
    t = mixer.encoder(torch.stack([k.log1p(), k**0], 1)) * 0.99 ** k[:, None]
    return (u * torch.stack([(t[: i + 1].flip(0) * v[: i + 1]).sum(0) for i in range(len(x))])) @ mixer.out.weight.T


@pytest.mark.parametrize("formula", [hgrn, tnn])
def test_outputs_and_gradients_follow_the_formula(formula):
    mixer = small_model(f"model={formula.__name__}_tiny", ROWS).double().model.layers[1].mixer
    x, upstream = torch.randn(2, 80, 64).double()
    actual = mixer(x, Layout.of_rows(2, 40, None, x.device), None, False)[0]
    expected = torch.cat([formula(mixer, row) for row in x.chunk(2)])
    assert error(actual, expected) < 1e-10
    assert worst_error(*(gradients(mixer, (y * upstream).sum()) for y in (actual, expected))) < 1e-10


@pytest.mark.parametrize("size", ["tiny", "50m", slow("0.4b"), slow("1b"), slow("3b")])
@pytest.mark.sampled(2)
def test_presets_are_within_three_percent_of_ours(size):
    vocabulary = f"model.vocab_size={384 if size == 'tiny' else 64_000}"
    ours, *rivals = (
        meta_model(compose([f"model={name}_{size}", vocabulary, ROWS]).model).num_parameters()
        for name in ("tnl", "hgrn", "tnn", "hybrid", "selective", "gla", "mamba", "griffin", "s5", "rwkv")
    )
    assert rivals == pytest.approx([ours] * 9, rel=0.03)
