"""The models compute what the papers describe."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import error, gradients, small_model, worst_error
from transformers import LlamaForCausalLM

from tnl.configs.catalogue import families
from tnl.configs.load import compose
from tnl.kernels.lightning.reference import recurrent_attention
from tnl.model.configuration import TnlConfig, stated_options
from tnl.model.convert.llama import is_llama, llama_architecture, llama_config, to_llama_weights
from tnl.model.layers import cos_sin
from tnl.model.mixers.linear import slopes
from tnl.training.planning.memory import meta_model


def transnormer(weights, ids):
    """Two layers of two heads, written out in fp64."""

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    w = {name.removeprefix("model.").removesuffix(".weight"): x.double() for name, x in weights.items()}
    x = w["embed_tokens"][ids] * 8
    for layer in range(2):
        qkv, out, down, up, w12, w3 = (
            w[f"layers.{layer}.{name}"].T
            for name in ("mixer.qkv", "mixer.out", "mixer.gate_down", "mixer.gate_up", "mlp.up", "mlp.down")
        )
        q, k, v = (y.unflatten(-1, (2, 32)) for y in F.silu(norm(x) @ qkv).chunk(3, -1))
        if layer == 0:
            angle = torch.arange(ids.shape[1])[:, None, None] * 10000 ** (-2 * torch.arange(64.0).double() / 64).view(
                2, 32
            )
            q, k = (torch.cat([y * angle.cos(), y * angle.sin()], -1) for y in (q, k))
        o, _ = recurrent_attention(q, k, v, -torch.tensor([2.0**-4, 2.0**-8]) * (1 - layer + 1e-5))
        x = x + (norm(o.flatten(2)) * torch.sigmoid(norm(x) @ down @ up)) @ out
        a, b = (norm(x) @ w12).chunk(2, -1)
        x = x + (a * b) @ w3
    return norm(x) @ w["embed_tokens"].T


@pytest.mark.parametrize("kernel", ["lightning2", "lightning1"])
def test_logits_loss_and_gradients_follow_the_formulas(kernel):
    model, ids = small_model(f"model.linear_kernel={kernel}"), torch.randint(384, (2, 81))
    inputs, targets = ids[:, :-1], ids[:, 1:]
    logits = transnormer(dict(model.named_parameters()), inputs)
    expected, loss = F.cross_entropy(logits.mT, targets), model(inputs, targets=targets).loss
    assert error(model(inputs).logits, logits) < 1e-5
    assert error(loss, expected) < 1e-6
    assert error(model(ids, labels=ids).loss, expected) < 1e-6
    assert worst_error(gradients(model, loss), gradients(model, expected)) < 1e-5


@pytest.mark.parametrize("option", ["tie_word_embeddings=true", "tie_word_embeddings=false", "queries_per_key=2"])
def test_llama_weights_give_the_same_logits_in_transformers(option):
    model, ids = small_model("model=llama_tiny", f"model.{option}"), torch.randint(384, (2, 70))
    assert is_llama(model.config.architecture)
    assert llama_architecture(llama_config(model.config.architecture)) == model.config.architecture
    theirs = LlamaForCausalLM(llama_config(model.config.architecture))
    theirs.load_state_dict(to_llama_weights(model.state_dict(), model.config.architecture))
    assert error(model(ids).logits, theirs(ids).logits) < 1e-5


@pytest.mark.parametrize(("size", "millions"), [("0.4b", 380), ("1b", 962), ("3b", 2910), ("7b", 6366), ("15b", 14647)])
def test_presets_have_their_sizes(size, millions):
    ours, llama = (
        meta_model(compose([f"model={name}_{size}", "model.vocab_size=64000"]).model) for name in ("tnl", "llama")
    )
    assert ours.num_parameters() == pytest.approx(millions * 1e6, rel=2e-3)
    assert llama.num_parameters() == pytest.approx(ours.num_parameters(), rel=0.02)


@pytest.mark.parametrize(("size", "millions"), [("20m", 19.8), ("125m", 126), ("200m", 209)])
@pytest.mark.slow
def test_the_small_sizes_are_alike_in_all_families(size, millions):
    for family in families():
        config = compose([f"model={family}_{size}", "model.vocab_size=50304", "data.reset_documents=false"])
        assert meta_model(config.model).num_parameters() == pytest.approx(millions * 1e6, rel=0.05), family


@pytest.mark.parametrize(
    ("preset", "vocabulary", "billions"), [("qkvu_7b", 64_000, "6.8"), ("tnl_15b", 100_280, "14.83")]
)
def test_two_presets_have_the_sizes_of_the_released_models(preset, vocabulary, billions):
    count = meta_model(compose([f"model={preset}", f"model.vocab_size={vocabulary}"]).model).num_parameters()
    assert f"{count / 1e9:.{len(billions.partition('.')[2])}f}" == billions


def test_decay_schedules():
    twelve = [2.0**-h for h in (1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5)]
    assert slopes("alibi", 12, 1, 5) == pytest.approx([s * 0.75001 for s in twelve])
    assert slopes("fla", 4, 1, 2) == [0, 1, 2, 3]
    assert [math.exp(-s) for s in slopes("retnet", 2, 3, 4)] == pytest.approx([31 / 32, 63 / 64])


def test_slopes_and_positions_keep_their_precision_in_bf16():
    model = small_model("model.hidden_size=96", "model.num_attention_heads=12", "model.learn_lrpe=true").bfloat16()
    mixer = model.model.layers[0].mixer
    assert mixer.decay.slopes().tolist() == slopes("alibi", 12, 0, 2)
    mixer.lrpe.relative_offset.data.zero_()
    x = torch.ones(1, 2, 12, 8, dtype=torch.bfloat16)
    q, _ = mixer.lrpe(x, x, torch.tensor([92_000, 92_001]))
    assert q[0, :, 0, 0].tolist() == pytest.approx([math.cos(92_000), math.cos(92_001)], abs=4e-3)


def test_angles_are_accurate_at_a_hundred_million():
    cos, sin = cos_sin(torch.tensor([10**8 + 1]), torch.tensor([0.9 / math.tau], dtype=torch.float64))[0]
    assert (cos.item(), sin.item()) == pytest.approx(
        (math.cos(0.9 * (10**8 + 1)), math.sin(0.9 * (10**8 + 1))), abs=1e-6
    )


def test_a_learned_theta_gets_a_gradient():
    model, ids = small_model("model.learn_lrpe=true"), torch.randint(384, (1, 20))
    assert gradients(model, model(ids, targets=ids).loss)["model.layers.0.mixer.lrpe.relative_offset"].any()


def test_flops_count_linear_attention_at_any_length_and_softmax_by_its_context():
    ours, llama = small_model(), small_model("model=llama_tiny")
    attention = 3 * 2 * (4 * 64 * 32 + 4 * 32 * 32)  # two heads in the LRPE layer, and two in the other
    assert ours.flops_per_token(10) == ours.flops_per_token(10**6) == 6 * ours.num_parameters() + attention
    assert llama.flops_per_token(110) - llama.flops_per_token(10) == 3 * 2 * 4 * 100 * 64


def test_a_model_that_the_first_format_describes_is_saved_in_that():
    record = json.loads((Path(__file__).parents[1] / "stored/version_1/export/tnl-export.json").read_text())
    config = TnlConfig(**record["model"])
    assert config.to_dict()["format_version"] == 1
    assert stated_options(config.architecture) == record["model"]


@pytest.mark.parametrize("options", [{"window": 9}, {"short_conv": 2}, {"mixers": ["qkvu"]}])
def test_any_other_is_saved_in_a_format_that_earlier_releases_refuse(options):
    changed_later = TnlConfig()
    changed_later.update(options)
    for config in (TnlConfig(**options), changed_later):
        assert json.loads(config.to_json_string())["format_version"] == 2


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade tnl"):
        TnlConfig(format_version=5)
