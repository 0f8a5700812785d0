import numpy as np
import pytest
import torch
from families import MODELS
from helpers import DEVICE, slow, small_model

from tnl.eval.scoring import likelihood
from tnl.eval.scoring.likelihood import Text, score_texts

QUICK = ("tnl", "llama", "tnn")


def random_texts(*shapes):
    """Each shape is the number of inputs, of alternatives and of targets."""
    generator = np.random.default_rng(0)
    return [Text(generator.integers(384, size=T), generator.integers(384, size=shape)) for T, *shape in shapes]


@pytest.mark.parametrize("family", [name if name in QUICK else slow(name) for name in MODELS])
@torch.no_grad()
def test_packed_and_chunked_texts_score_as_each_alone_in_one_pass(monkeypatch, family):
    monkeypatch.setattr(likelihood, "CHUNK", 200)
    model = small_model(*MODELS[family])
    texts = random_texts((1, 1, 1), (63, 3, 5), (65, 1, 65), (410, 2, 30), (7, 1, 2), (7, 4, 1))
    logits = [model(torch.tensor(text.inputs)[None]).logits[0, -text.targets.shape[1] :] for text in texts]
    for text, own in zip(texts, logits):
        text.targets[0] = own.argmax(1).numpy()
    passes = []
    for text, own, found in zip(texts, logits, score_texts(model, texts, passes.append), strict=True):
        expected = own.double().log_softmax(1).gather(1, torch.tensor(text.targets).T).T
        assert np.abs(found.logprobs - expected.numpy()).max() < 1e-4
        assert (found.is_greedy == (text.targets == text.targets[0])).all()
    assert passes == {"tnl": [129, 200, 200, 10, 14], "llama": [129, 410, 14]}.get(family, passes)


def test_a_kernel_that_cannot_pack_gets_only_texts_of_one_length_together():
    model, passes = small_model(*MODELS["llama"], "model.softmax_kernel=cudnn", "data.reset_documents=false"), []
    list(score_texts(model, random_texts((5, 1, 1), (5, 1, 1), (7, 1, 1)), passes.append))
    assert passes == [10, 7]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["tnl", "windowed"])
@torch.no_grad()
def test_a_gpu_scores_without_waiting_for_the_cpu_and_as_the_cpu_does(monkeypatch, family):
    monkeypatch.setattr(likelihood, "GPU_PASS_VALUES", 0)
    model = small_model(*MODELS[family])
    texts = random_texts((63, 3, 5), (650, 1, 650), (5000, 1, 3000))
    expected = np.concatenate([x.logprobs.ravel() for x in score_texts(model, texts)])
    model.to(DEVICE, torch.bfloat16)
    list(score_texts(model, texts))  # Triton's compilation may synchronise.
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = np.concatenate([x.logprobs.ravel() for x in score_texts(model, texts)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < 1e-2
