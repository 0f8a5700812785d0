"""Windowed attention, with and without a history, equals a masked softmax over each whole document in fp64."""

import pytest
import torch
from helpers import BOUND, DEVICE, PATHS, bounds, error, slow, surrounded_by_nan

from tnl.kernels.window.attention import window_attention
from tnl.kernels.window.history import History, history_of, prepend

H, G = 4, 2
LENGTHS = [1, 0, 300, 7, 0, 65]


def plain(q, kv, window):
    """Returns the outputs and the log-sum-exp `[T, H, D + 1]` of one document, whose queries are its last tokens."""
    k, v = kv.repeat_interleave(2 * q.shape[1] // kv.shape[1], 1).chunk(2, 1)
    distance = torch.arange(len(kv) - len(q), len(kv))[:, None] - torch.arange(len(kv))
    hidden = ((distance < 0) | (distance >= (window or len(kv)))).to(q.device)
    scores = (torch.einsum("ihd,jhd->hij", q, k) / q.shape[2] ** 0.5).masked_fill(hidden, -torch.inf)
    return torch.cat([torch.einsum("hij,jhd->ihd", scores.softmax(-1), v), scores.logsumexp(-1).T[..., None]], -1)


def random(dtype, *shape):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def assert_same(results, inputs, plain_function):
    """Compares the outputs, the log-sum-exp and the gradients of q, k, v and any history, each on its own."""
    exact = [x.detach().double().requires_grad_() for x in inputs]
    joined = plain_function(*exact)
    expected = (joined[..., :-1], joined[..., -1].T)
    d_results = [torch.randn_like(x) for x in results]
    dq, dkv, *rest = torch.autograd.grad(results, inputs, d_results)
    exact_dq, exact_dkv, *exact_rest = torch.autograd.grad(expected, exact, [x.double() for x in d_results])
    found, wanted = (*results, dq, *dkv.chunk(2, 1), *rest), (*expected, exact_dq, *exact_dkv.chunk(2, 1), *exact_rest)
    assert all(error(*pair) < BOUND[inputs[0].dtype] for pair in zip(found, wanted, strict=True))


def assert_packed_documents_are_right(q, kv, lengths, window, backend):
    assert_same(
        window_attention(q, *kv.chunk(2, 1), bounds(*lengths), bounds(*lengths), window, backend),
        [q, kv],
        lambda q, kv: torch.cat([plain(*parts, window) for parts in zip(q.split(lengths), kv.split(lengths))]),
    )


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
@pytest.mark.parametrize("window", [2, slow(64), 150, slow(1000), None])
def test_packed_documents(window, backend, dtype):
    size = 128 if dtype == torch.bfloat16 else 8
    q, kv = (surrounded_by_nan(1, sum(LENGTHS), heads, size, dtype=dtype)[0].requires_grad_() for heads in (H, 2 * G))
    assert_packed_documents_are_right(q, kv, LENGTHS, window, backend)


@pytest.mark.parametrize(("backend", "dtype"), PATHS[1:])
@pytest.mark.parametrize(("size", "heads", "key_heads"), [(20, 3, 1), slow(64, 2, 2), slow(256, 4, 2)])
def test_other_heads(size, heads, key_heads, backend, dtype):
    lengths = [63, 700, 1] if dtype == torch.bfloat16 else [63, 64, 1]
    q, kv = (random(dtype, sum(lengths), count, size) for count in (heads, 2 * key_heads))
    assert_packed_documents_are_right(q, kv, lengths, 450, backend)


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
@pytest.mark.parametrize("lengths", [LENGTHS, [1, 1, 1, 1, 1, 1]], ids=["packed", "one token each"])
def test_documents_go_on_from_their_history_and_hand_one_on(lengths, backend, dtype):
    size, counts = 19, {0: 19, 1: 4, 2: 5, 5: 0}  # of each holder
    D = 128 if dtype == torch.bfloat16 else 8
    q, kv = (random(dtype, sum(lengths), heads, D) for heads in (H, 2 * G))
    tails = random(dtype, len(counts), size, 2 * G, D)
    holders = torch.tensor(list(counts), device=DEVICE)
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(DEVICE)
    history = History(tails, torch.tensor(list(counts.values()), dtype=torch.int32, device=DEVICE))
    joined, keys = prepend(history, holders, kv, bounds(*lengths), documents)

    def whole(kv, tails):
        earlier = {holder: tail[size - count :] for (holder, count), tail in zip(counts.items(), tails)}
        return [torch.cat([earlier.get(number, kv[:0]), part]) for number, part in enumerate(kv.split(lengths))]

    assert_same(
        window_attention(q, *joined.chunk(2, 1), bounds(*lengths), keys, size + 1, backend),
        [q, kv, tails],
        lambda q, *rest: torch.cat([plain(*parts, size + 1) for parts in zip(q.split(lengths), whole(*rest))]),
    )
    for holder, tail, count in zip(counts, *history_of(joined, keys, holders, size)):
        assert torch.equal(tail[size - count :], whole(kv, tails)[holder][-size:])


def outputs_and_gradients(q, kv, do, lengths, window):
    o, _ = window_attention(q, *kv.chunk(2, 1), bounds(*lengths), bounds(*lengths), window)
    return o.detach(), *torch.autograd.grad(o, (q, kv), do)


@pytest.mark.gpu
def test_the_gradients_are_the_same_bits_in_every_run():
    q, kv, do = (random(torch.bfloat16, 20_000, heads, 128) for heads in (H, 2 * G, H))
    first, *others = (outputs_and_gradients(q, kv, do, [15_001, 4999], 2048) for _ in range(4))
    assert all(torch.equal(x, y) for again in others for x, y in zip(first, again))


@pytest.mark.gpu
def test_the_last_document_of_more_than_2_to_the_31_values_equals_itself_alone():
    lengths = [2**21, 512]
    q, kv = (random(torch.bfloat16, sum(lengths), heads, 128) for heads in (8, 2))
    together = [x[-512:].clone() for x in outputs_and_gradients(q, kv, q.detach(), lengths, 64)]
    q, kv = (x.detach()[-512:].clone().requires_grad_() for x in (q, kv))
    assert all(map(torch.equal, together, outputs_and_gradients(q, kv, q.detach(), [512], 64)))


@pytest.mark.gpu
def test_a_new_length_compiles_nothing():
    from tnl.kernels.window import attention_triton as kernels

    def variants_after(lengths):
        for length in lengths:
            q, kv = (random(torch.bfloat16, length, heads, 128) for heads in (H, 2 * G))
            outputs_and_gradients(q, kv, q.detach(), [length], 64)
        compiled = (kernels.forward_kernel, kernels.query_gradient_kernel, kernels.key_gradient_kernel)
        return [len(kernel.device_caches[torch.cuda.current_device()][0]) for kernel in compiled]

    assert variants_after([100]) == variants_after(range(1, 51))
