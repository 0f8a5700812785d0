import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exports import exported
from transformers.modeling_outputs import CausalLMOutputWithPast

from tnl.common.errors import ConfigError
from tnl.data.tokenizer import load_tokenizer
from tnl.eval.scoring import likelihood
from tnl.eval.scoring.needle import needle_trial, score_needles
from tnl.scripts.eval import main
from tnl.training.huggingface.pretrained import load_pretrained

HAYSTACK = np.random.default_rng(0).integers(ord("a"), ord("z"), 20_000)


@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_a_prompt_has_its_length_and_asks_for_the_needle_at_its_depth(depth):
    prompt, answer = (
        bytes(ids).decode() for ids in needle_trial(load_tokenizer("bytes"), HAYSTACK, 9000, depth, 4, "a")
    )
    stated = dict(re.findall(r"\nThe code of (\w+) is( \d{5})\.\n", prompt))
    assert (len(prompt), len(stated), len(set(stated.values()))) == (9000, 4, 4)
    assert stated[re.search(r"The code of (\w+) is$", prompt)[1]] == answer
    assert prompt.index(answer) / len(prompt) == pytest.approx(depth, abs=0.015)


class Copier:
    """Predicts what followed the same 16 bytes within the last 600, and else nothing in particular."""

    device = torch.device("cpu")
    config = SimpleNamespace(model_type="tnl")

    def __call__(self, ids, **_):
        text = bytes(ids[0].tolist())
        logits = torch.zeros(1, len(text), 256)
        for end in range(len(text) - 8, len(text) + 1):
            if (at := text.find(text[end - 16 : end], max(0, end - 600), end - 1)) >= 0:
                logits[0, end - 1, text[at + 16]] = 100
        return CausalLMOutputWithPast(logits=logits)


def test_a_reader_with_a_short_memory_finds_only_recent_needles():
    settings = {"lengths": [500, 2000], "depths": [0, 0.5, 1], "needles": 3, "trials": 3, "seed": 0}
    cells = score_needles(Copier(), load_tokenizer("bytes"), HAYSTACK, **settings)
    assert [cell["accuracy"] for cell in cells] == [1, 1, 1, 0, 0, 1]
    assert [cell["loss"] / math.log(256) for cell in cells] == pytest.approx([0, 0, 0, 6, 6, 0])


def test_the_command_gives_one_plain_passs_loss_when_the_answer_spans_two_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(likelihood, "CHUNK", 101)
    (tmp_path / "hay.txt").write_bytes(bytes(HAYSTACK.tolist()))
    words = [f"model={exported().folder}", f"out={tmp_path}", "depths=[0.5]", "trials=1", "device=cpu", "dtype=fp32"]
    main([*words, "needle=[200]", f"haystack={tmp_path / 'hay.txt'}"])
    [cell] = json.loads((tmp_path / "results.json").read_text())["needle"]

    loaded = load_pretrained(str(exported().folder), dtype="fp32", device="cpu")
    prompt, answer = needle_trial(loaded.tokenizer, HAYSTACK, 200, 0.5, 4, "0 0")
    logits = loaded.model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    assert cell["loss"] == pytest.approx(F.cross_entropy(logits, torch.tensor(answer), reduction="sum").item(), 1e-4)
    assert f"| 0.5 | 0% ({cell['loss']:.1f}) |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "needle.png").exists()

    for mistake, fix in (
        (["needle=[200]"], "haystack=FILE"),
        (["needle=[30000]", f"haystack={tmp_path / 'hay.txt'}"], "Name a longer text"),
        (["needle=[20]", f"haystack={tmp_path / 'hay.txt'}"], "Raise needle=20"),
    ):
        with pytest.raises(ConfigError, match=fix):
            main([*words, "overwrite=true", *mistake])
