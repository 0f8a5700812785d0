"""YaRN is transformers', and exports carry it. A layer without positions sees its keys as a set."""

import pytest
import torch
import transformers
from helpers import DEVICE, PATHS, error, gradients, small_model, worst_error

from tnl.common.errors import ConfigError
from tnl.configs.load import compose
from tnl.kernels.window.heads import split_heads
from tnl.model.configuration import least_version
from tnl.model.convert.llama import llama_architecture, llama_config, to_llama_weights
from tnl.model.convert.native import native_architecture, of_architecture
from tnl.model.layout import Layout
from tnl.model.parts.rotary import Rotary
from tnl.training.huggingface.conversion import as_foreign, model_with_weights

YARN = ["model.rope_factor=4", "model.rope_original_length=32"]


@pytest.mark.parametrize(("base", "factor", "length"), [(1e4, 4, 2048), (1e6, 2.5, 32768), (10, 8, 4096), (1e4, 2, 4)])
def test_the_frequencies_and_the_amplitude_are_those_of_transformers(base, factor, length):
    keys = [f"model.rope_base={base}", f"model.rope_factor={factor}", f"model.rope_original_length={length}"]
    architecture = compose(["model=llama_0.4b", "model.vocab_size=384", *keys]).model
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(llama_config(architecture))
    ours = Rotary(architecture)
    torch.testing.assert_close(ours().float() * 2 * torch.pi, theirs.inv_freq, rtol=1e-5, atol=0)
    assert ours.amplitude == pytest.approx(theirs.attention_scaling)


def test_a_llama_with_yarn_has_its_logits_and_gradients_as_theirs_and_comes_back():
    ours, ids = small_model("model=llama_tiny", "model.tie_word_embeddings=false", *YARN), torch.randint(384, (2, 99))
    config, weights = (
        llama_config(ours.config.architecture),
        to_llama_weights(ours.state_dict(), ours.config.architecture),
    )
    theirs = model_with_weights(transformers.LlamaForCausalLM, config, weights, torch.float32)
    actual, expected = (model(ids, labels=ids) for model in (ours, theirs))
    assert error(actual.logits, expected.logits) < 1e-5
    as_theirs = to_llama_weights(gradients(ours, actual.loss), ours.config.architecture)
    assert worst_error(as_theirs, gradients(theirs, expected.loss)) < 1e-4
    assert vars(llama_architecture(config)) == vars(ours.config.architecture)


@pytest.mark.usefixtures("foreign_models_on_a_cpu")
def test_a_native_qwen_with_yarn_has_our_logits_and_comes_back():
    ours = small_model("model=delta_hybrid_tiny", "model.mixers=[delta,softmax]", *YARN)
    theirs, ids, architecture = as_foreign(ours), torch.randint(384, (1, 70)), ours.config.architecture
    assert error(theirs(ids, use_cache=False).logits, ours(ids).logits) < 1e-5
    assert vars(of_architecture(architecture).architecture(theirs.config.to_dict())) == vars(architecture)


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        ({"rope_type": "linear"}, "rope_type=default, yarn or llama3, and this one has linear"),
        ({"rope_type": "yarn", "beta_fast": 16}, "YaRN with beta_fast=32, and this one has 16"),
        ({"rope_type": "yarn", "truncate": False}, "YaRN with truncate=True, and this one has False"),
        ({"rope_type": "yarn", "partial_rotary_factor": 0.5}, "partial_rotary_factor=1, and this one has 0.5"),
    ],
)
def test_other_rotary_embeddings_are_refused(rope, message):
    config = transformers.LlamaConfig(rope_parameters={"rope_theta": 1e4, "factor": 1.0} | rope)
    with pytest.raises(ValueError, match=message):
        llama_architecture(config)


@pytest.mark.parametrize("keys", [YARN, ["model.rotary_fraction=0"]])
def test_an_older_release_is_asked_to_upgrade(keys):
    assert least_version(compose(["model=llama_tiny", *keys]).model) == 4


@pytest.mark.parametrize("family", ["llama", "delta_hybrid"])
def test_no_native_class_is_without_positions(family):
    with pytest.raises(ConfigError, match=r"model\.rotary_fraction"):
        native_architecture(compose([f"model={family}_tiny", "model.rotary_fraction=0"]).model, max_length=256)


@torch.no_grad()
def test_without_positions_the_order_of_the_earlier_tokens_does_not_matter():
    def change_when_shuffled(*keys):
        mixer, x = small_model("model=llama_tiny", *keys).model.layers[0].mixer, torch.randn(20, 64)
        layout = mixer.prepare(Layout.of_rows(1, 20, None, x.device))
        return error(*(mixer(y, layout, None, False)[0][-1] for y in (x, x[[*torch.randperm(19).tolist(), 19]])))

    assert change_when_shuffled("model.rotary_fraction=0") < 1e-5 < 1e-3 < change_when_shuffled()


@pytest.mark.parametrize(("backend", "dtype"), PATHS[1:])
def test_the_kernel_leaves_heads_as_they_are_without_positions(backend, dtype):
    qkv = torch.randn(9, 4, 128, dtype=dtype, device=DEVICE, requires_grad=True)
    joined = torch.cat(split_heads(qkv, 2, torch.empty(9, 2, 0, device=DEVICE), None, 1e-6, backend), 1)
    assert torch.equal(joined, qkv)
    assert torch.equal(*torch.autograd.grad(joined, qkv, qkv.detach()), qkv)
