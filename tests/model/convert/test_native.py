"""Our models equal transformers' Qwen3.5 and Granite 4.0, whichever side the weights come from."""

from dataclasses import asdict, replace

import pytest
import torch
import transformers
from helpers import error, gradients, small_model, worst_error
from runs import same_weights
from safetensors.torch import load_file, save_file

from tnl.artifacts.export.weights import FolderWeights, folder_architecture
from tnl.common.errors import ConfigError, RunError
from tnl.configs.load import compose
from tnl.model.configuration import TnlConfig
from tnl.model.convert.links import their_weights
from tnl.model.convert.native import native_architecture, native_weights, of_architecture
from tnl.model.modeling import TnlForCausalLM
from tnl.training.huggingface.conversion import as_foreign

pytestmark = pytest.mark.usefixtures("foreign_models_on_a_cpu")
IDS = torch.randint(384, (2, 70), generator=torch.Generator().manual_seed(0))
SHAPE = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 48}
# As in the released models, no size of a head follows from the width, which the heads need not even divide.
QWEN = SHAPE | {
    "num_hidden_layers": 4, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16,
    "linear_num_value_heads": 4, "linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 12,
}  # fmt: skip
GRANITE = SHAPE | {
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_local_experts": 0, "shared_intermediate_size": 40,
    "mamba_n_heads": 8, "mamba_d_state": 12,
}  # fmt: skip


def perturbed(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter) - 4 * name.endswith("dt_bias")  # so that states last
    return model.eval()


def ours_from(folder):
    weights = FolderWeights(folder)
    model = TnlForCausalLM(TnlConfig(**asdict(weights.architecture)))
    model.load_state_dict(dict(weights))
    return model.eval()


@pytest.mark.parametrize(
    "config", [transformers.Qwen3_5TextConfig(**QWEN), transformers.GraniteMoeHybridConfig(**GRANITE)]
)
def test_their_model_gives_its_logits_and_gradients_as_ours(tmp_path, config):
    theirs = perturbed(transformers.AutoModelForCausalLM.from_config(config))
    theirs.save_pretrained(tmp_path)
    ours = ours_from(tmp_path)
    actual, expected = (model(IDS, labels=IDS, use_cache=False) for model in (ours, theirs))
    assert error(actual.logits, expected.logits) < 1e-5

    architecture = ours.config.architecture
    links = of_architecture(architecture).links(architecture)
    moved = their_weights(links, gradients(ours, actual.loss))
    offsets = their_weights(links, {name: torch.zeros_like(x) for name, x in ours.state_dict().items()})
    assert worst_error({name: moved[name] - offsets[name] for name in moved}, gradients(theirs, expected.loss)) < 1e-4


def test_a_released_qwen_gives_its_language_model(tmp_path):
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=QWEN, vision_config=vision, tie_word_embeddings=True)
    theirs = perturbed(transformers.Qwen3_5ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.zeros(2)}, file)
    ours = ours_from(tmp_path)
    assert ours.config.mixers == ["delta", "delta", "delta", "softmax"]
    assert error(ours(IDS).logits, theirs(IDS, use_cache=False).logits) < 1e-5


@pytest.mark.parametrize("mixers", ["[delta]", "[softmax,delta]"])
def test_norms_far_from_1_return_exactly_from_bf16(tmp_path, mixers):
    ours = small_model("model=delta_hybrid_tiny", f"model.mixers={mixers}").bfloat16()
    ours.model.norm.weight.data.copy_(torch.logspace(-3, 1, 64))
    as_foreign(ours).save_pretrained(tmp_path)
    assert same_weights(FolderWeights(tmp_path, torch.bfloat16), ours.state_dict())
    assert folder_architecture(tmp_path).layer_mixers == ours.config.architecture.layer_mixers


@pytest.mark.parametrize("family", ["delta", "mamba2"])
def test_an_idle_layer_lets_their_cache_work_stays_idle_and_is_dropped_only_if_it_is(tmp_path, family):
    ours = small_model(f"model={family}_tiny")
    theirs = as_foreign(ours)
    assert torch.equal(*(model.generate(IDS[:1, :9], max_new_tokens=4, eos_token_id=None) for model in (ours, theirs)))
    idle = theirs.model.layers[2]
    theirs(IDS, labels=IDS).loss.backward()
    assert not any(parameter.grad.any() for parameter in idle.parameters())
    idle.self_attn.o_proj.weight.data += 1
    theirs.save_pretrained(tmp_path)
    with pytest.raises(RunError, match=r"o_proj\.weight belongs to an idle layer"):
        FolderWeights(tmp_path)


def test_a_scaled_embedding_plain_norms_and_a_window_that_covers_the_context_fold_away():
    options = ["model.scale_embedding=true", "model.norm=simple", "model.window=70", "model.mixers=[delta,softmax]"]
    trained = small_model("model=delta_hybrid_tiny", "model.rotary_fraction=0.5", *options)
    architecture = trained.config.architecture
    plain = TnlForCausalLM(TnlConfig(**asdict(native_architecture(architecture, max_length=70))))
    plain.load_state_dict(native_weights(architecture, trained.state_dict()))
    assert error(as_foreign(plain)(IDS).logits, trained(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=gla_tiny", r"no native class for model.mixers=\[gla\]"),
        ("model=delta_tiny model.mixers=[delta,mamba2]", "as Qwen3.5: that class has no mixer mamba2"),
        (
            "model=delta_tiny model.mixers=[delta,softmax] model.window=8 model.short_conv=4 model.glu_activation=none",
            "qk_norm must be true; model.softmax_gate must be true; .* at most model.window=8; that class has no "
            "model.short_conv=4; model.glu_activation must be silu. Leave out format=native",
        ),
        ("model=mamba2_tiny model.state_heads=5", "as Granite 4.0: model.state_heads times .*160, must be a multiple"),
        ("model=llama_tiny model.qk_norm=true model.qkv_bias=true", "as Qwen3: that class has no model.qkv_bias=True"),
        ("model=llama_tiny model.value_embeddings=true", "as LLaMA: that class has no model.value_embeddings=True"),
        ("model=delta_hybrid_tiny model.value_embeddings=true", "that class has no model.value_embeddings=True"),
    ],
)
def test_all_that_stands_in_the_way_is_named(overrides, message):
    with pytest.raises(ConfigError, match=message):
        native_architecture(compose(overrides.split()).model, max_length=256)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.Qwen3_5TextConfig(linear_conv_kernel_dim=3), "linear_conv_kernel_dim=4, and this one has 3"),
        (transformers.GraniteMoeHybridConfig(), "num_local_experts=0, and this one has 8"),
        (transformers.GraniteMoeHybridConfig(**GRANITE, layer_types=["mamba", "attention"]), "has attention too"),
    ],
)
def test_a_model_that_we_cannot_compute_is_refused(tmp_path, config, message):
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        folder_architecture(tmp_path)


@pytest.mark.parametrize("preset", ["delta_7b", "delta_hybrid_15b", "mamba2_0.4b"])
def test_a_preset_is_native_as_it_is_and_comes_back_from_its_config(preset):
    architecture = replace(compose([f"model={preset}"]).model, vocab_size=384)
    foreign = of_architecture(architecture)
    assert native_architecture(architecture, max_length=4096) == architecture
    assert asdict(foreign.architecture(foreign.config(architecture).to_dict())) == asdict(architecture)
