import json
import shutil
from pathlib import Path

import pytest
import torch
from exports import PROBE, exported, train_each
from ranks import run_ranks
from runs import column, same_weights
from tokenizers import Tokenizer, models
from transformers import TokenizersBackend

from tnl.artifacts.export.weight_files import WeightFiles
from tnl.common.errors import ConfigError, RunError
from tnl.configs.load import compose
from tnl.data.cache import open_corpus
from tnl.data.sampling.mixture import Mixture
from tnl.model.convert.llama import from_llama_weights
from tnl.training.huggingface.pretrained import read_model
from tnl.training.start.finding import find_start
from tnl.training.start.init_from import initial_weights, with_export


def test_a_run_starts_with_the_exports_logits_at_a_longer_context(tmp_path, text):
    kinds, frozen = (
        ["untied", "llama"],
        ["optimizer.lr=0", "train.steps=1", "train.seq_len=128", "parallel.zero_stage=3"],
    )
    runs = {tmp_path / kind: [f"run.init_from={exported(kind).folder}", *frozen] for kind in kinds}
    for kind, (logits, _) in zip(kinds, run_ranks(2, train_each, text, runs)[1]):
        assert logits.shape[:2] == PROBE.shape
        assert (logits - exported(kind).logits).abs().max() < 1e-4


def test_such_a_run_resumes_even_after_the_export_is_gone(tmp_path, text):
    folder, whole, broken = (
        shutil.copytree(exported("llama").folder, tmp_path / "export"),
        tmp_path / "a",
        tmp_path / "b",
    )
    start = [f"run.init_from={folder}", "train.steps=4"]
    [[(_, expected), _]] = run_ranks(1, train_each, text, {whole: start, broken: [*start, "run.stop_at_step=2"]})
    shutil.rmtree(folder)
    [[(_, resumed)]] = run_ranks(1, train_each, text, {broken: start})
    assert same_weights(resumed, expected)
    assert column(broken, "loss") == column(whole, "loss")
    with pytest.raises(RunError, match=r"run\.init_from was"):
        with_export(compose([f"run.dir={broken}", f"run.init_from={exported().folder}"]), find_start(str(broken)))


def test_the_export_supplies_the_architecture_but_for_kernels_and_rope():
    start = f"run.init_from={exported('llama').folder}"
    model = with_export(compose([start, "model.rope_base=500000", "model.backend=torch"])).model
    assert (model.hidden_size, model.mixers, model.rope_base, model.backend) == (32, ["softmax"], 500000, "torch")
    with pytest.raises(ConfigError, match=r"model\.hidden_size is 1024, but the model.*has 32"):
        with_export(compose([start, "model=llama_0.4b"]))


def weights_of(folder, text):
    config = with_export(compose([f"run.init_from={folder}"]))
    return initial_weights(config, Mixture({"text": open_corpus(str(text))}, {"text": 1.0}))


@pytest.mark.parametrize(("kind", "parts"), [("tied", 1), ("untied", 1), ("llama", 3)])
def test_each_weight_is_read_when_it_is_asked_for(text, monkeypatch, kind, parts):
    reads, read = [], WeightFiles.read
    monkeypatch.setattr(WeightFiles, "read", lambda files, name: reads.append(name) or read(files, name))
    weights = weights_of(exported(kind).folder, text)
    assert "model.layers.1.mixer.qkv.weight" in weights
    assert reads == []
    assert weights["model.layers.1.mixer.qkv.weight"].shape == (96, 32)
    assert len(reads) == parts
    expected = read_model(str(exported(kind).folder), torch.float32).state_dict()
    assert same_weights(weights, from_llama_weights(expected, weights.architecture) if kind == "llama" else expected)


def test_a_body_that_was_saved_alone_in_bf16_supplies_a_tied_model(tmp_path, text):
    model = read_model(str(exported().folder), torch.bfloat16)
    model.model.save_pretrained(tmp_path)
    for path in exported().folder.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    weights = weights_of(tmp_path, text)
    assert {x.dtype for x in weights.values()} == {torch.float32}
    assert same_weights(weights, model.float().state_dict())


def test_weights_that_are_damaged_or_do_not_fit_are_refused_before_any_is_read(tmp_path, text):
    folder = shutil.copytree(exported().folder, tmp_path / "export")
    config = json.loads((folder / "config.json").read_text())
    for layers, message in [(3, r"layers\.2\..* is missing"), (1, r"layers\.1\..* is left over, as are 5 more")]:
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
        with pytest.raises(RunError, match=message):
            weights_of(folder, text)
    last = max(folder.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(RunError, match=f"{last.name} cannot be read"):
        weights_of(folder, text)


def test_another_tokenizer_is_refused(tmp_path, text):
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate("abcdefghijklmnopqrstuvwxyz ")}, []))
    TokenizersBackend(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path)
    config = with_export(compose([f"run.init_from={exported().folder}"]))
    with pytest.raises(ConfigError, match="tokenizer is not that of"):
        initial_weights(config, Mixture({"text": open_corpus(str(text), str(tmp_path))}, {"text": 1.0}))


def test_a_folder_that_cannot_be_trained_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="tnl export"):
        with_export(compose([f"run.init_from={tmp_path}"]))
    config = json.loads(Path(exported("llama").folder, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"attention_bias": True}))
    with pytest.raises(ConfigError, match="attention_bias"):
        with_export(compose([f"run.init_from={tmp_path}"]))
