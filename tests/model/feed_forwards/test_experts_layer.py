"""The layer of experts within a model."""

from dataclasses import replace

import pytest
import torch
from helpers import error, small_model, worst_error
from torch.utils.flop_counter import FlopCounterMode

from tnl.configs.catalogue import families
from tnl.configs.presets import preset_config
from tnl.kernels.experts import op
from tnl.kernels.sublayers.context import Context, Fp8Context
from tnl.model.architecture import Architecture
from tnl.model.layout import Layout
from tnl.model.modeling import TnlForCausalLM
from tnl.model.parts.fused import FusedResidual
from tnl.testing.feed_forwards import FeedForwardTests
from tnl.training.planning.memory import meta_model


@pytest.mark.slow
class TestSigmoidExperts(FeedForwardTests):
    overrides = ["model.experts=4", "model.short_conv=2", "model.routed_scale=2.5", "model.norm=rms"]


@pytest.mark.slow
class TestSoftmaxExperts(FeedForwardTests):
    overrides = ["model.experts=4", "model.router=softmax", "model.glu_activation=silu"]


@pytest.mark.parametrize("fp8", [False, True])
def test_the_fused_sublayer_takes_a_gain_and_a_convolution(fp8):
    block = small_model(
        "model.experts=4", "model.short_conv=3", "model.norm=rms", "model.shared_gate=true"
    ).model.layers[1]
    x, layout = torch.randn(200, 64, requires_grad=True), Layout.of_rows(2, 100, None, torch.device("cpu"))
    inputs = {"x": x} | {name: weight for name, weight in block.named_parameters() if name.startswith("mlp")}

    def results():
        y, auxiliary, _ = block.train()._feed_forward(x, layout, None, want_state=False)
        gradients = torch.autograd.grad(y.sin().sum() + auxiliary.loss, list(inputs.values()))
        return {"branch": y - x, "counts": auxiliary.counts} | dict(zip(inputs, gradients))

    expected = results()
    context = Fp8Context("torch", x.device) if fp8 else Context("torch")
    block.fused = FusedResidual(block, Architecture(), context, is_last=True)
    found = results()
    assert worst_error(found, expected) < (0.15 if fp8 else 1e-5)
    assert torch.equal(found["counts"], expected["counts"])  # FP8 does not reach the router.


def test_the_bias_stays_in_fp32_through_casting_saving_and_loading(tmp_path):
    model = small_model("model.experts=4")
    bias = model.model.layers[1].mlp.balancing_bias.copy_(1 + torch.rand(4) / 1000).clone()
    model.bfloat16().save_pretrained(tmp_path)
    for loaded in (model, TnlForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)):
        assert torch.equal(loaded.model.layers[1].mlp.balancing_bias, bias)


def test_outside_a_run_the_balancing_loss_takes_the_calls_own_loads():
    layer = small_model("model.experts=4", "model.router=softmax").model.layers[0].mlp.train()
    x = torch.randn(50, 64)
    scores = (x @ layer.router.weight.T).softmax(1)
    fractions = scores.topk(2).indices.flatten().bincount(minlength=4) / 100
    _, auxiliary = layer(x, Layout.of_rows(1, 50, None, x.device))
    assert error(auxiliary.loss, 0.01 * 4 * fractions @ scores.mean(0)) < 1e-6


def test_flops_and_active_parameters_count_what_a_token_multiplies(monkeypatch):
    monkeypatch.setattr(op, "_experts", op._experts._init_fn)  # so that the counter sees the matmuls inside
    layer = small_model("model.experts=8", "model.shared_gate=true").model.layers[1].mlp
    x = torch.randn(10, 64)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        layer(x, Layout.of_rows(1, 10, None, x.device))
    active = sum(weight.numel() for weight in layer.parameters()) - layer.inactive_parameters()
    assert counter.get_total_flops() == 10 * layer.flops_per_token() == 10 * 2 * active


@pytest.mark.parametrize("size", ["0.4b", "1b", "3b"])
@pytest.mark.parametrize("family", [x if x == "tnl" else pytest.param(x, marks=pytest.mark.slow) for x in families()])
def test_a_preset_has_the_active_parameters_of_the_dense_one(family, size):
    architecture = preset_config(f"{family}_moe_{size}").model
    sparse, dense = meta_model(architecture), meta_model(replace(architecture, experts=0))
    assert sparse.active_parameters() == pytest.approx(dense.num_parameters(), rel=0.07)  # Widths are within 10%.
    # A family with larger mixers has narrower experts, so only the feed-forward layers grow alike in all families.
    mixture, glu = (sum(x.numel() for x in model.model.layers[-1].mlp.parameters()) for model in (sparse, dense))
    assert mixture > 6 * glu
    has_large_mixers = family in ("delta", "kda", "kda_hybrid", "ling", "mamba", "mamba2")
    assert has_large_mixers or sparse.num_parameters() > 4 * dense.num_parameters()
