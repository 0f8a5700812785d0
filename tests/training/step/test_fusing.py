"""On the fused sublayers, a model in its own dtype computes what the plain model does."""

import copy
from unittest import mock

import pytest
import torch
from fused import FAMILIES, keep_exact_slope, loss_and_gradients
from helpers import DEVICE, error, gradients, small_model, worst_error
from torch import nn

from tnl.configs.schema import RECOMPUTE_LEVELS
from tnl.model.decoding.cache import TnlCache
from tnl.training.step.fusing import use_fused


def fused(model):
    model = copy.deepcopy(model)
    use_fused(model, model.dtype)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_the_plain_model_at_every_level_of_recomputation(monkeypatch, family):
    keep_exact_slope(monkeypatch)
    plain = small_model(*FAMILIES[family])
    expected_loss, expected = loss_and_gradients(plain)
    model = fused(plain)
    for level in RECOMPUTE_LEVELS if family in ("tnl", "windowed") else ["none"]:
        model.set_recompute(level)
        actual_loss, actual = loss_and_gradients(model)
        assert error(actual_loss, expected_loss) < 1e-6
        assert worst_error(actual, expected) < 2e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_every_mixer_hands_its_output_matmul_bf16(family):
    """A recurrence may work in fp32, and a GPU's matmul refuses operands of two dtypes."""
    model = fused(small_model(*FAMILIES[family]).bfloat16())
    steps = model.model.layers[0].fused._context.steps
    with mock.patch.object(steps, "add_matmul", wraps=steps.add_matmul) as add_matmul:
        loss_and_gradients(model, tokens=5)
    assert {operand.rows.dtype for call in add_matmul.call_args_list for operand in call.args[:2]} == {torch.bfloat16}


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_in_bf16_it_is_as_close_to_fp32_as_the_plain_model(family):
    shape = ["model.hidden_size=256", "model.intermediate_size=704"]
    # Where q . k of a first token is near 0, its head's norm magnifies rounding, and that token has half of all error.
    if family == "kda":
        shape.append("model.norm_eps=0.001")
    exact = small_model(*FAMILIES[family], *shape).bfloat16().float()
    plain = copy.deepcopy(exact).to(DEVICE, torch.bfloat16)
    expected, *found = (
        torch.cat([x.flatten().cpu() for x in loss_and_gradients(model)[1].values()])
        for model in (exact, plain, fused(plain))
    )
    of_plain, of_fused = (error(actual, expected) for actual in found)
    assert of_fused < 1.1 * of_plain


def test_it_carries_states_and_their_gradients(monkeypatch):
    keep_exact_slope(monkeypatch)
    plain = small_model(*FAMILIES["windowed"]).train()
    model, ids, cache = fused(plain), torch.randint(384, (2, 60)), TnlCache()
    parts = [model(part, targets=part, past_key_values=cache).loss * part.shape[1] / 60 for part in ids.split(29, 1)]
    assert worst_error(gradients(model, sum(parts)), gradients(plain, plain(ids, targets=ids).loss)) < 2e-5
    with torch.no_grad():
        assert error(model.eval()(ids, use_cache=False).logits, plain.eval()(ids).logits) < 1e-5


def test_linear_layers_with_a_bias_are_called_as_they_are():
    plain = small_model(*FAMILIES["windowed"])
    for layer in plain.model.layers.modules():
        if isinstance(layer, nn.Linear):
            layer.bias = nn.Parameter(torch.randn(layer.out_features) / 10)
    assert worst_error(loss_and_gradients(fused(plain))[1], loss_and_gradients(plain)[1]) < 2e-5


def test_the_backward_pass_keeps_no_copy_of_a_weight():
    """With ZeRO-3, such copies would put the whole model on every rank."""
    model = fused(small_model(*FAMILIES["windowed"])).train()
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    sizes = {}
    for tokens in (1, 2):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x.untyped_storage()), id):
            model.model(torch.ones(1, tokens, dtype=torch.long))
        sizes[tokens] = sum({x.data_ptr(): x.nbytes() for x in saved if x.data_ptr() not in weights}.values())
    assert 2 * sizes[1] - sizes[2] < 0.05 * sum(weight.nbytes for weight in model.model.layers.parameters())
