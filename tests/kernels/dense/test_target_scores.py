import pytest
import torch
from helpers import DEVICE, GPU, PATHS

from tnl.kernels.dense import target_scores_triton
from tnl.kernels.dense.target_scores import target_scores

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")
VOCAB = 9001 if GPU else 301


@pytest.fixture(autouse=True)
def several_spans(monkeypatch):
    monkeypatch.setattr("tnl.kernels.dense.target_scores.SLICE_LOGITS", 50 * VOCAB)
    if not GPU:
        monkeypatch.setattr(target_scores_triton, "SPAN", 128)


def inputs(tokens, dtype=torch.float32):
    x, weight = (torch.randn(rows, 72, device=DEVICE).to(dtype) for rows in (tokens, VOCAB))
    return x, weight, torch.randint(VOCAB, (tokens,), device=DEVICE)


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_scores_match_the_softmax_in_fp64(backend, dtype):
    x, weight, targets = inputs(131, dtype)
    logits = x.double() @ weight.double().T
    targets[::2], targets[1], targets[3] = logits.argmax(1)[::2], 0, VOCAB - 1
    logprobs, is_greedy = target_scores(x, weight, targets, backend)
    assert (logprobs - logits.log_softmax(1).gather(1, targets[:, None])[:, 0]).abs().max() < 1e-4
    assert torch.equal(is_greedy, logits.argmax(1) == targets)


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_of_equal_logits_only_the_first_is_greedy(backend, dtype):
    x, weight, _ = inputs(4, dtype)
    tied = torch.tensor([5, 6, 100, VOCAB - 1], device=DEVICE)
    weight[tied] = 10
    assert target_scores(x.abs(), weight, tied, backend).is_greedy.tolist() == [True, False, False, False]


@pytest.mark.parametrize(("backend", "dtype"), PATHS[1:])
def test_a_tokens_score_is_the_same_in_any_batch_and_nan_stays_in_its_row(backend, dtype):
    x, weight, targets = inputs(70, dtype)
    x[0, 3], targets[1] = torch.nan, VOCAB
    logprobs, _ = target_scores(x, weight, targets, backend)
    assert logprobs.isnan().nonzero().tolist() == [[0], [1]]
    assert torch.equal(logprobs[-3:], target_scores(x[-3:], weight, targets[-3:], backend).logprobs)
    assert target_scores(x[:0], weight, targets[:0], backend).logprobs.shape == (0,)


@pytest.mark.gpu
def test_the_logits_take_no_memory():
    x, weight = (torch.randn(rows, 64, device=DEVICE, dtype=torch.bfloat16) for rows in (32_768, 64_000))
    targets = torch.zeros(len(x), dtype=torch.int64, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    target_scores(x, weight, targets)
    assert torch.cuda.max_memory_allocated() - before < len(x) * len(weight) / 50
