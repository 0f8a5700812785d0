import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exports import exported

from tnl.common.errors import ConfigError
from tnl.eval.scoring.context_gain import sample_passages
from tnl.scripts.eval import main
from tnl.training.huggingface.pretrained import load_pretrained

IDS = np.random.default_rng(0).integers(ord("a"), ord("z"), 45)


@pytest.fixture
def words(tmp_path, write_jsonl):
    text = write_jsonl(["too short", bytes(IDS.tolist()).decode()])
    return [f"model={exported().folder}", f"data={text}", f"out={tmp_path}", "device=cpu", "dtype=fp32"]


def test_each_range_gives_the_loss_of_the_same_tokens_scored_one_by_one(words, tmp_path):
    main([*words, "context=[8-20,1-6]"])
    short, long = json.loads((tmp_path / "results.json").read_text())["context"]
    model = load_pretrained(str(exported().folder), dtype="fp32", device="cpu").model

    @torch.no_grad()
    def loss(target, context):
        logits = model(torch.tensor(IDS[None, target - context : target])).logits[0, -1]
        return F.cross_entropy(logits, torch.tensor(IDS[target])).item()

    near, far = (
        np.array([[loss(start + 9 + n, context) for n, context in enumerate(contexts)] for start in (0, 20)]).mean(1)
        for contexts in ([2, 3, 4, 5, 6, 2, 3, 4, 5, 6, 2, 3], range(9, 21))
    )
    assert [(row["least"], row["most"], row["tokens"]) for row in (short, long)] == [(1, 6, 24), (8, 20, 24)]
    assert [short["loss"], long["loss"], short["gain"]] == pytest.approx([near.mean(), far.mean(), 0], abs=1e-5)
    gains = near - far
    assert abs(gains.mean()) > 1e-3
    assert [long["gain"], long["gain_stderr"]] == pytest.approx([gains.mean(), abs(gains[0] - gains[1]) / 2], abs=1e-5)
    assert f"| 8-20 | 24 | {long['loss']:.4f} | {long['gain']:.4f} |" in (tmp_path / "results.md").read_text()


def test_passages_come_from_all_over_the_text_and_never_span_two_documents():
    documents = [(np.arange(start, start + 35), 0) for start in range(0, 10_000, 100)]
    passages = sample_passages(documents, length=10, count=40, seed=0, source="text")
    assert all(np.array_equal(x, x[0] + np.arange(11)) for x in passages)
    assert len({int(x[0]) for x in passages}) == 40
    assert min(np.bincount([x[0] // 2500 for x in passages], minlength=4)) >= 5


@pytest.mark.parametrize(
    ("context", "fix"),
    [
        ("[4096]", "a range of tokens"),
        ("[4K-2K,8K-9K]", "a range of"),
        ("[2-4]", "two or more"),
        ("[2-4,8-1K]", "1,024"),
    ],
)
def test_a_context_that_cannot_be_scored_is_refused(words, context, fix):
    with pytest.raises(ConfigError, match=fix):
        main([*words, f"context={context}"])
