import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import BOUND, DEVICE, PATHS, error
from torch.utils._python_dispatch import TorchDispatchMode

from tnl.kernels.dense import cross_entropy, kl_divergence
from tnl.kernels.dense.kl_divergence import linear_kl_divergence

LONGEST = {"tokens": 94_208, "vocab": 128_000, "dtype": torch.bfloat16}


def problem(tokens, vocab, teacher_vocab=None, d=32, dtype=torch.float32, device=DEVICE):
    def head(rows, width):
        x, weight = (torch.randn(count, width, device=device, dtype=dtype) for count in (tokens, rows))
        return x.requires_grad_(), (weight * width**-0.5).requires_grad_()

    return *head(vocab, d), *head(teacher_vocab or vocab, d + 16), torch.randint(vocab, (tokens,), device=device)


def plain_sums(x, weight, teacher_x, teacher_weight, targets, dtype):
    """Returns the summed KL and cross-entropy from whole logits, rounded as a model in this dtype gives them."""
    both = x @ weight.T, teacher_x @ teacher_weight[: len(weight)].T
    log_q, log_p = ((logits + (logits.to(dtype) - logits).detach()).log_softmax(-1) for logits in both)
    kl = F.kl_div(log_q[:, : log_p.shape[1]], log_p, reduction="none", log_target=True)[targets >= 0].sum()
    return kl, F.nll_loss(log_q, targets, reduction="sum")


@pytest.mark.parametrize(
    ("tokens", "vocab", "teacher_vocab", "label_weight"), [(70, 257, 384, 0.0), (5, 20_001, 16_000, 0.25)]
)
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_the_losses_and_gradients_are_those_of_plain_pytorch(
    backend, dtype, tokens, vocab, teacher_vocab, label_weight, monkeypatch
):
    monkeypatch.setattr(cross_entropy, "SLICE_BYTES", 1)
    *tensors, targets = problem(tokens, vocab, teacher_vocab, dtype=dtype)
    targets[::3] = -100
    exact = [y.detach().double().requires_grad_() for y in tensors]
    kl, labels = (total / (targets >= 0).sum() for total in plain_sums(*exact, targets, dtype))
    expected = ((1 - label_weight) * kl + label_weight * labels, kl, labels)
    actual = linear_kl_divergence(*tensors, targets, label_weight, backend)
    *ours, of_teacher = torch.autograd.grad(actual.loss / 3, tensors[:3], allow_unused=True)
    pairs = zip((*actual, *ours), (*expected, *torch.autograd.grad(expected[0] / 3, exact[:2])), strict=True)
    assert all(error(a, b) < BOUND[dtype] for a, b in pairs)
    assert of_teacher is None and not actual.kl.requires_grad
    with torch.no_grad():
        assert linear_kl_divergence(*tensors, targets, label_weight, backend).loss == actual.loss


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_a_model_is_no_distance_from_itself_even_with_huge_logits(backend, dtype):
    x, weight, _, _, targets = problem(4, 300, dtype=dtype)
    loss = linear_kl_divergence(100 * x, weight, 100 * x, weight, targets, backend=backend).loss
    assert loss == 0 and torch.autograd.grad(loss, x)[0].abs().max() < 1e-4


def test_no_targets_give_a_loss_of_zero():
    *tensors, targets = problem(4, 10)
    assert list(linear_kl_divergence(*tensors, torch.full_like(targets, -100))) == [0, 0, 0]


class PeakMemory(TorchDispatchMode):
    """Counts the most bytes that the storages made within it have held at once."""

    def __init__(self, *earlier):
        super().__init__()
        self.peak, self._earlier, self._live = 0, {id(x.untyped_storage()) for x in earlier}, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and id(result.untyped_storage()) not in self._earlier:
            self._live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


def test_the_tensors_of_the_longest_sequence_stay_under_4_gib_at_the_width_of_an_8b_model(monkeypatch):
    """The meta device allocates as a GPU does, given stand-ins for the Triton launch and for cuBLAS's fp32 sum."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
    monkeypatch.setattr(kl_divergence, "resolve_backend", lambda *_: "triton")
    monkeypatch.setattr(kl_divergence, "_losses", lambda logits, *_: logits.new_empty(len(logits), 2))
    monkeypatch.setattr(kl_divergence, "add_head_gradient", lambda *_, **__: None)
    tensors = problem(**LONGEST, d=4096, device="meta")
    with PeakMemory(*tensors) as memory:
        linear_kl_divergence(*tensors).loss.backward()
    assert 3 * 2**30 < memory.peak < 4 * 2**30  # The two gradients alone take 2.7 GiB while they are summed.


@pytest.mark.gpu
@pytest.mark.parametrize("d", [1024, 4096])
def test_the_longest_sequence_adds_under_4_gib(d):
    x, weight, teacher_x, teacher_weight, targets = problem(**LONGEST, d=d)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = linear_kl_divergence(x, weight, teacher_x, teacher_weight, targets).loss
    loss.backward()
    added = torch.cuda.max_memory_allocated() - before
    print(f"The fused KL adds {added / 2**30:.2f} GiB at a width of {d}.")
    assert added < 4 * 2**30
    exact = [y.detach().float().requires_grad_() for y in (x, weight)]
    expected, wide_weight = 0, teacher_weight.detach().float()
    for rows in torch.arange(len(x), device=DEVICE).split(2048):
        teacher = teacher_x.detach()[rows].float(), wide_weight
        part, _ = plain_sums(exact[0][rows], exact[1], *teacher, targets[rows], torch.bfloat16)
        (part / len(x)).backward()
        expected += part.detach() / len(x)
    assert error(loss, expected) < 1e-4
    assert max(error(x.grad, exact[0].grad), error(weight.grad, exact[1].grad)) < BOUND[torch.bfloat16]
