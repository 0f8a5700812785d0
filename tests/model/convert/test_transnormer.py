"""A folder in the released layout gives the model that `tests/transnormer.py` writes out."""

import json
import math
import os

import pytest
import torch
import torch.nn.functional as F
from exports import PROBE, load_remote, train_each
from helpers import error
from ranks import run_ranks
from transnormer import D, plain_logits, random_weights, write_folder

from tnl.common.errors import ConfigError, RunError
from tnl.configs.load import compose
from tnl.data.tokenizer import load_tokenizer
from tnl.inference.engine import Engine
from tnl.inference.requests import Sampling
from tnl.scripts import eval as eval_verb
from tnl.scripts import generate as generate_verb
from tnl.training.huggingface.export import export
from tnl.training.huggingface.pretrained import load_pretrained
from tnl.training.start.init_from import with_export

THETA = "model.layers.0.token_mixer.lrpe.theta"


def load(folder, **options):
    return load_pretrained(str(folder), device="cpu", **options).model


@pytest.mark.parametrize(("block", "pickled"), [("7b", True), ("15b", False)])
def test_both_blocks_and_both_kinds_of_file_give_the_plain_logits(tmp_path, block, pickled):
    weights = random_weights(block)
    assert error(load(write_folder(tmp_path, weights, pickled))(PROBE).logits, plain_logits(weights, PROBE)) < 1e-5


@pytest.mark.parametrize(("dtype", "expected"), [("auto", torch.bfloat16), ("fp16", torch.float16)])
def test_the_stored_angles_are_kept_in_any_dtype(tmp_path, dtype, expected):
    weights = {name: x.bfloat16() for name, x in random_weights("7b").items()}
    model = load(write_folder(tmp_path, weights), dtype=dtype)
    lrpe = model.model.layers[0].mixer.lrpe
    assert model.dtype == expected
    assert error(lrpe.frequencies() * (1 + lrpe.relative_offset.double()) * math.tau, weights[THETA].flatten()) < 1e-7
    assert error(model(PROBE).logits, plain_logits(weights, PROBE)) < 0.05


def test_generate_and_eval_take_the_folder(tmp_path, capsys, write_jsonl):
    weights = random_weights("7b")
    folder = write_folder(tmp_path / "released", weights)
    tokenizer = load_tokenizer(str(folder))
    ids = tokenizer.encode("state decay")
    for _ in range(5):
        ids.append(int(plain_logits(weights, torch.tensor([ids]))[0, -1, : len(tokenizer)].argmax()))
    generate_verb.main([f"model={folder}", "prompt=state decay", "max_new_tokens=5", "temperature=0", "device=cpu"])
    model, *_ = load_pretrained(str(folder), device="cpu")
    [completion] = Engine(model, tokenizer).generate(["state decay"], Sampling(max_new_tokens=5))
    assert completion.tokens == ids[-5:]  # they are stray bytes, whose text would hide most mistakes
    assert capsys.readouterr().out == f"state decay{completion.text}\n"

    text = "the state of a linear head"
    eval_verb.main([f"model={folder}", f"data={write_jsonl([text])}", f"out={tmp_path / 'scores'}", "device=cpu"])
    [score] = json.loads((tmp_path / "scores/results.json").read_text())["perplexity"]
    opened = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(text)])
    assert score["loss"] == pytest.approx(F.cross_entropy(plain_logits(weights, opened[None])[0, :-1], opened[1:]))


def test_a_run_starts_from_the_folder_and_exports_the_same_model(tmp_path, text):
    weights = random_weights("7b")
    folder = write_folder(tmp_path / "released", weights, pickled=True)
    shape = [f"model.hidden_size={D}", "model.num_attention_heads=3", "model.intermediate_size=40"]
    frozen = [f"run.init_from={folder}", *shape, "model.num_hidden_layers=3", "optimizer.lr=0", "train.steps=1"]
    [[(logits, _)]] = run_ranks(1, train_each, text, {tmp_path / "run": frozen})
    export(tmp_path / "run", tmp_path / "export")
    for actual in (logits, load_remote(tmp_path / "export")(PROBE).logits):
        assert error(actual, plain_logits(weights, PROBE)) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.final_norm.weight": torch.ones(D)}, r"model\.final_norm\.weight is left over"),
        ({THETA.replace(".0.", ".1."): torch.ones(3, 1, 8)}, r"layers\.1\.token_mixer\.lrpe\.theta is left over"),
        ({THETA: None}, r"lrpe\.theta is missing"),
        ({"model.layers.2.channel_mixer.l2.weight": None}, r"l2\.weight is missing"),
        ({THETA: torch.ones(2, 1, 12)}, r"theta is \[2, 1, 12\], and should be \[3, 1, 8\]"),
    ],
)
def test_a_tensor_that_is_left_over_missing_or_misshapen_is_refused(tmp_path, change, message):
    weights = {name: x for name, x in (random_weights("7b") | change).items() if x is not None}
    with pytest.raises(RunError, match=message):
        load(write_folder(tmp_path, weights))


def test_a_head_of_its_own_is_used_only_if_the_config_says_so(tmp_path):
    weights = random_weights("15b")
    weights["lm_head.weight"] = torch.randn_like(weights["model.embed_tokens.weight"])
    with pytest.raises(RunError, match="tie_word_embeddings"):
        load(write_folder(tmp_path, weights))
    untied = load(write_folder(tmp_path, weights, tie_word_embeddings=False))
    assert error(untied(PROBE).logits, plain_logits(weights, PROBE)) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_act_fun": "relu"}, "linear_act_fun=silu, and this one has relu"),
        ({"norm_type": "layernorm"}, "norm_type"),
        ({"decoder_layers": None}, "whole number for decoder_layers"),
        ({"decoder_attention_heads": 5}, "must divide"),
        ({"linear_use_lrpe_list": [1]}, "an entry for each"),
    ],
)
def test_a_config_that_we_cannot_compute_is_refused(tmp_path, change, message):
    folder = write_folder(tmp_path, random_weights("7b"), **change)
    with pytest.raises(RunError, match=message):
        load(folder)
    with pytest.raises(ConfigError, match=message):
        with_export(compose([f"run.init_from={folder}"]))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_weight_file_that_is_cut_short_or_holds_code_is_refused(tmp_path):
    folder = write_folder(tmp_path, random_weights("7b"), pickled=True)
    path = folder / "pytorch_model-00002-of-00002.bin"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(RunError, match=r"00002\.bin cannot be read"):
        load(folder)
    torch.save({"weight": MakesAFolder(tmp_path / "ran")}, path)
    with pytest.raises(RunError, match="holds more than tensors"):
        load(folder)
    assert not (tmp_path / "ran").exists()
