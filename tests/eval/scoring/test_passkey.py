import json
import re
from types import SimpleNamespace

import pytest
import torch
from exports import exported

from tnl.data.tokenizer import load_tokenizer
from tnl.eval.scoring.passkey import passkey_prompt, score_passkeys
from tnl.scripts.eval import main


@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_a_prompt_has_its_length_and_the_key_at_its_depth(depth):
    text = bytes(passkey_prompt(load_tokenizer("bytes"), 10_000, depth, 12345)).decode()
    assert len(text) == 10_000
    assert text.index("12345") / len(text) == pytest.approx(depth, abs=0.015)


def test_a_reader_with_a_short_memory_finds_only_recent_keys():
    def generate(ids, max_new_tokens, **_):
        seen = re.search(rb"\d{5}", bytes(ids[0, -600:].tolist()))
        return torch.tensor([[*ids[0].tolist(), *(b" " + (seen[0] if seen else b"unknown"))[:max_new_tokens]]])

    reader = SimpleNamespace(generate=generate, device="cpu", config=SimpleNamespace(model_type="tnl"))
    reader.generation_config = SimpleNamespace(eos_token_id=256)
    reader.get_input_embeddings = lambda: torch.nn.Embedding(257, 1)
    cells = score_passkeys(reader, load_tokenizer("bytes"), [500, 2000], [0, 0.5, 1], trials=3, seed=0)
    assert [cell["accuracy"] for cell in cells] == [1, 1, 1, 0, 0, 1]


def test_the_command_reports_each_length_and_depth(tmp_path):
    main(
        [
            f"model={exported().folder}",
            f"out={tmp_path}",
            "passkey=[200,1024]",
            "depths=[0,1]",
            "trials=1",
            "device=cpu",
        ]
    )
    cells = json.loads((tmp_path / "results.json").read_text())["passkey"]
    assert [(cell["length"], cell["depth"]) for cell in cells] == [(200, 0), (200, 1), (1024, 0), (1024, 1)]
    assert "| 200 | 1K |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "passkey.png").exists()
