"""Llama 3, Mistral, Qwen2.5 and Qwen3, against transformers' own classes."""

import json
from dataclasses import asdict

import pytest
import torch
import transformers
from helpers import error, gradients, slow, worst_error
from ranks import run_ranks
from runs import commands
from transformers_models import CLASSES, LLAMA3_ROPE, save_transformer

from tnl.artifacts.export import hub
from tnl.artifacts.export.weights import FolderWeights, folder_architecture
from tnl.common.errors import RunError
from tnl.inference.engine import Engine
from tnl.inference.models import decodable
from tnl.inference.requests import Sampling
from tnl.model.configuration import TnlConfig, least_version
from tnl.model.convert.llama import llama_architecture, to_llama_weights
from tnl.model.modeling import TnlForCausalLM
from tnl.training.huggingface.conversion import as_exported, tnl_model
from tnl.training.huggingface.export import export
from tnl.training.huggingface.pretrained import load_pretrained
from tnl.training.step.fusing import use_fused


def as_ours(folder):
    weights = FolderWeights(folder)
    return tnl_model(weights.architecture, weights, torch.float32)


@pytest.mark.parametrize("kind", CLASSES)
def test_each_class_has_its_logits_gradients_and_greedy_tokens_and_comes_back(tmp_path, kind):
    theirs, ids = save_transformer(tmp_path, kind), torch.randint(257, (2, 70))
    ours = as_ours(tmp_path)
    architecture = ours.config.architecture
    actual, expected = (model(ids, labels=ids) for model in (ours, theirs))
    assert (actual.logits - expected.logits).abs().max() < 1e-4
    own = gradients(ours, actual.loss)
    own |= {name: x - 1 for name, x in own.items() if "gain_offset" in name}  # The link adds 1.
    converted = to_llama_weights({"lm_head.weight": torch.zeros(0)} | own, architecture)
    wanted = gradients(theirs, expected.loss)
    assert worst_error({name: converted[name] for name in wanted}, wanted) < 1e-3

    loaded = load_pretrained(str(tmp_path), device="cpu")
    engine = Engine(loaded.model, loaded.tokenizer)
    [completion] = engine.generate([ids[0].tolist()], Sampling(max_new_tokens=8))
    assert completion.tokens == theirs.generate(ids[:1], max_new_tokens=8)[0, 70:].tolist()

    back = as_exported(ours, loaded.tokenizer, 256, native=True)
    assert type(back) is type(theirs)
    assert llama_architecture(back.config) == architecture
    assert (back(ids).logits - expected.logits).abs().max() < 1e-4


def test_the_bias_also_reaches_the_fused_sublayers(tmp_path):
    theirs, ids = save_transformer(tmp_path, "qwen2", num_key_value_heads=4), torch.randint(257, (1, 40))
    ours = as_ours(tmp_path)
    plain = gradients(ours, ours(ids, labels=ids).loss)
    use_fused(ours, torch.float32)
    fused = ours(ids, labels=ids)
    assert error(fused.logits, theirs(ids).logits) < 1e-5
    assert worst_error(gradients(ours, fused.loss), plain) < 1e-4
    assert least_version(ours.config.architecture) == 4


def test_the_decoder_keeps_a_small_gain_of_qwen3_in_bf16(tmp_path):
    save_transformer(tmp_path, "qwen3")
    theirs, tokenizer, *_ = load_pretrained(str(tmp_path), dtype="bf16", device="cpu")
    gain = theirs.model.layers[0].self_attn.q_norm.weight.data.fill_(1e-3)
    assert torch.equal(1 + decodable(theirs, tokenizer).model.layers[0].mixer.gain_offset[0], gain.float())


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"rope_parameters": LLAMA3_ROPE | {"high_freq_factor": 8.0}}, "high_freq_factor=4.0, and this one"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("mistral", {"hidden_act": "gelu"}, "Mistral has hidden_act=silu, and this one has gelu"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3", {"attention_bias": True}, "Qwen3 has attention_bias=False"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(tmp_path, kind, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | settings))
    with pytest.raises(ValueError, match=message):
        folder_architecture(tmp_path)


def test_llama_3_as_it_is_published_has_the_frequencies_of_transformers(tmp_path):
    scaling = LLAMA3_ROPE | {"factor": 32.0, "original_max_position_embeddings": 8192}
    del scaling["rope_theta"]
    shape = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 8}
    config = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": scaling, "max_position_embeddings": 131072}
    (tmp_path / "config.json").write_text(json.dumps(config | shape | {"vocab_size": 8}))
    ours = TnlForCausalLM(TnlConfig(**asdict(folder_architecture(tmp_path)))).model.layers[0].mixer.frequencies
    theirs = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).rotary_emb
    torch.testing.assert_close(ours().float() * 2 * torch.pi, theirs.inv_freq, rtol=1e-5, atol=0)
    assert ours.amplitude == theirs.attention_scaling == 1


def tune_from_the_hub(folder, text):
    """For `run_ranks`: trains in two parts from a hub of one model, which is gone for the second part."""
    words = ["run.init_from=owner/small", f"data.path={text}", "run.dir=run", "train.steps=2", "train.seq_len=32"]
    words += ["optimizer.lr=0", "validation.every=0", "wandb.mode=disabled"]
    hub.snapshot_download = lambda name, **_: {"owner/small": folder / "model"}[name]
    said = commands(folder, [*words, "run.stop_at_step=1"])
    hub.snapshot_download = None
    hub._download.cache_clear()
    return said + commands(folder, words)


@pytest.mark.parametrize("kind", ["qwen3", slow("qwen2"), slow("mistral"), slow("llama")])
def test_a_run_starts_from_a_hub_name_resumes_and_exports_the_same_class(tmp_path, text, kind):
    theirs, ids = save_transformer(tmp_path / "model", kind), torch.randint(257, (1, 70))
    [(first, second)] = run_ranks(1, tune_from_the_hub, tmp_path, text)
    assert "from the weights of owner/small" in first and "Resumed from step 1" in second
    assert export(tmp_path / "run", tmp_path / "out", format="native")["init_from"] == "owner/small"
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(back) is type(theirs)
    assert (back(ids).logits - theirs(ids).logits).abs().max() < 1e-4
    assert (
        load_pretrained(str(tmp_path / "out"), device="cpu").model(ids).logits - back(ids).logits
    ).abs().max() < 1e-4


def test_a_name_that_the_hub_lacks_is_explained_and_a_mistyped_path_is_not_looked_up(tmp_path, monkeypatch):
    def missing(name, **_):
        raise OSError("404")

    monkeypatch.setattr(hub, "snapshot_download", missing)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RunError, match="model=exports/typo is no folder, and reading it from the hub failed: 404"):
        hub.model_folder("exports/typo", "model")
    (tmp_path / "exports").mkdir()
    assert hub.model_folder("exports/typo", "model") == tmp_path / "exports/typo"


@pytest.mark.slow
@torch.no_grad()
def test_the_real_smollm2_has_the_logits_of_transformers():
    try:
        folder = hub.model_folder("HuggingFaceTB/SmolLM2-135M", "model")
    except RunError:
        pytest.skip("needs the hub")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(json.__doc__, return_tensors="pt").input_ids[:, :128]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert (as_ours(folder)(ids).logits - theirs(ids).logits).abs().max() < 1e-4
