import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exports import exported, load_remote
from transformers import GPT2Config, GPT2LMHeadModel

from tnl.common.errors import ConfigError
from tnl.data.errors import DataError
from tnl.data.ingest.prepare import prepare
from tnl.data.tokenizer import load_tokenizer
from tnl.eval.scoring import likelihood, perplexity
from tnl.scripts.eval import main
from tnl.training.huggingface.pretrained import load_pretrained

TEXTS = ["state decay é " * 11, "x", "token 数据 head"]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return tmp_path / "data.jsonl"


def score(out, *words):
    main([f"out={out}", "device=cpu", *words])
    return json.loads((out / "results.json").read_text())["perplexity"]


@pytest.mark.parametrize("kind", ["tied", "llama"])
def test_chunked_scores_equal_whole_forward_passes(monkeypatch, kind):
    monkeypatch.setattr(likelihood, "CHUNK", 41)
    model, widths = load_pretrained(str(exported(kind).run), device="cpu").model, []
    ids = [torch.tensor([256, *text.encode()]) for text in TEXTS]
    with torch.no_grad():
        losses = [F.cross_entropy(model(x[None, :-1]).logits[0], x[1:], reduction="none") for x in ids]
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    found = perplexity.score_documents(
        model, [(np.array(x[1:].tolist(), "<u2"), 2 * len(x[1:])) for x in ids], 256, None
    )
    mean = float(torch.cat(losses).mean())
    assert max(widths) == 41
    assert (found["perplexity"], found["bits_per_byte"]) == pytest.approx(
        (math.exp(mean), mean / math.log(4)), rel=1e-5
    )
    assert [bucket["last"] for bucket in found["by_position"]] == [1, 2, 4, 8, 16, 32, 64, 128, 165]
    for bucket in found["by_position"]:
        part = torch.cat([x[bucket["first"] - 1 : bucket["last"]] for x in losses])
        assert (bucket["tokens"], bucket["loss"]) == pytest.approx((len(part), float(part.mean())), rel=1e-5)


@pytest.mark.parametrize("kind", ["tied", "gpt2"])
def test_bits_per_byte_in_a_window_equal_the_harnesses(tmp_path, data, monkeypatch, kind):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    monkeypatch.setattr(likelihood, "CHUNK", 20)
    folder, tokenizer = exported().folder, load_tokenizer("bytes")
    if kind == "gpt2":
        folder, config = (
            tmp_path / "gpt2",
            GPT2Config(vocab_size=257, n_positions=48, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5),
        )
        GPT2LMHeadModel(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with pytest.raises(ConfigError, match="at most 48 tokens"):
            score(tmp_path / "out", f"model={folder}", f"data={data}", "window=49")
    requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in TEXTS]
    nats = -sum(HFLM(load_remote(folder), tokenizer=tokenizer, max_length=48).loglikelihood_rolling(requests))
    [found] = score(tmp_path / "out", f"model={folder}", f"data={data}", "window=48")
    assert found["bits_per_byte"] == pytest.approx(nats / len("".join(TEXTS).encode()) / math.log(2), rel=1e-6)


def test_a_run_and_its_export_score_alike_on_raw_and_prepared_text(tmp_path, data, capsys):
    prepare(source=str(data), out=tmp_path / "prepared")
    [raw] = score(tmp_path / "a", f"model={exported().run}", f"data={data}")
    [prepared] = score(tmp_path / "b", f"model={exported().folder}", f"data={tmp_path / 'prepared'}")
    assert raw | {"data": None, "seconds": None} == prepared | {"data": None, "seconds": None}
    assert 0 < raw["seconds"] < 600
    assert (raw["window"], raw["documents"]) == (None, 3)
    assert f"{raw['bits_per_byte']:.4f}" in capsys.readouterr().out
    assert (tmp_path / "a" / "loss_by_position.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ConfigError, match="holds results already"):
        score(tmp_path / "a", f"model={exported().run}", f"data={data}")


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "Say what to score"), (["data=none.txt"], "No file matches"), (["passkey=9"], "Set passkey above"),
     (["passkey=200", "depths=2"], "between 0 and 1"), (["passkey=200", "step=5"], "no run folder")],
)  # fmt: skip
def test_bad_requests_name_their_fix_and_write_nothing(tmp_path, words, message):
    with pytest.raises((ConfigError, DataError), match=message):
        score(tmp_path / "out", f"model={exported().folder}", *words)
    assert not (tmp_path / "out").exists()
