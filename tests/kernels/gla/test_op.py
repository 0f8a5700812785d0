"""What is particular to a decay per channel. `test_attention.py` holds it to the recurrence, as it does the others."""

import pytest
import torch
import torch.nn.functional as F
from helpers import BOUND, DEVICE, bounds, error
from interpreter import compute_bf16_rightly
from launches import launches_of

from tnl.kernels.attention import lightning_attention, silu_lightning_attention
from tnl.kernels.gla.op import channel_attention
from tnl.kernels.lightning.reference import recurrent_attention
from tnl.kernels.lightning.split import Split
from tnl.kernels.lightning.step import attention_step

BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


def inputs(B, T, H, K, V, dtype=torch.float32):
    """q, k, v and the log decay."""
    q, k, v = (torch.randn(B, T, H, D, device=DEVICE, dtype=dtype) for D in (K, K, V))
    return [x.requires_grad_() for x in (q, k, v, F.logsigmoid(torch.randn_like(k)) / 16)]


def results(attend, tensors, do, **options):
    o, _ = attend(*tensors, **options)
    return [o, *torch.autograd.grad(o, tensors, do.to(o.dtype))]


@BACKENDS
def test_each_channel_is_exact_beside_others_of_any_strength(backend):
    """A division by the decay of 60 a token would overflow within two tokens."""
    *qkv, _ = inputs(1, 150, 1, 8, 16)
    slopes = torch.tensor([0, 1e-6, 1e-3, 0.1, 1, 8, 30, 60], device=DEVICE)
    tensors = [*qkv, (-slopes * (0.9 + 0.2 * torch.rand_like(qkv[0]))).requires_grad_()]
    do = torch.randn_like(qkv[2])
    actual = results(lightning_attention, tensors, do, backend=backend)
    expected = results(recurrent_attention, tensors, do)
    for ours, exact in zip(actual, expected):
        assert max(map(error, ours.unbind(3), exact.unbind(3))) < BOUND[torch.float32]


def bf16_error(tensors, monkeypatch):
    """The worst of the Triton path's output and gradients, against fp64."""
    if DEVICE.type == "cpu":
        compute_bf16_rightly(monkeypatch)
    do = torch.randn_like(tensors[2])
    exact = [x.detach().double().requires_grad_() for x in tensors]
    actual = results(lightning_attention, tensors, do, backend="triton")
    return max(map(error, actual, results(recurrent_attention, exact, do)))


def test_bf16_meets_its_bound(monkeypatch):
    assert bf16_error(inputs(1, 200, 1, 64, 64, torch.bfloat16), monkeypatch) < BOUND[torch.bfloat16]


def test_strong_decays_in_fp32_keep_their_digits_beside_bf16(monkeypatch):
    """Rounded to bf16, a log of -8 would be a decay that is up to 3% off."""
    *qkv, _ = inputs(1, 70, 1, 32, 32, torch.bfloat16)
    log_decay = -8 - torch.rand(qkv[0].shape, device=DEVICE)
    assert bf16_error([*qkv, log_decay.requires_grad_()], monkeypatch) < BOUND[torch.bfloat16]


@BACKENDS
def test_a_fused_projection_and_a_step_take_such_a_decay(backend):
    q, k, v, log_decay = (x.detach() for x in inputs(2, 1, 2, 16, 16))
    state = torch.randn(2, 2, 16, 16, device=DEVICE)
    expected = recurrent_attention(F.silu(q), F.silu(k), F.silu(v), log_decay, initial_state=state)
    fused = silu_lightning_attention(torch.cat([q, k, v], 2), log_decay, state, True, backend=backend)
    stepped = attention_step(q, k, v, log_decay, state, silu=True, backend=backend)
    assert max(map(error, (*fused, *stepped), expected * 2)) < BOUND[torch.float32]


@BACKENDS
@pytest.mark.sampled(2)
def test_opcheck_passes(backend):
    tensors = [x[0].detach().requires_grad_() for x in inputs(1, 20, 1, 16, 8)]
    state = torch.randn(2, 1, 16, 8, device=DEVICE, requires_grad=True)
    arguments = (*tensors, state, bounds(7, 13), 1.0, backend)
    assert set(torch.library.opcheck(channel_attention, arguments).values()) == {"SUCCESS"}


def test_what_it_cannot_do_is_refused():
    q, k, v, log_decay = (x.cpu() for x in inputs(1, 8, 1, 4, 4))
    with pytest.raises(ValueError, match="at most 0"):
        lightning_attention(q, k, v, -log_decay)
    with pytest.raises(ValueError, match="no decay per channel"):
        lightning_attention(q, k, v, log_decay, split=Split("group", edges=None))


def test_every_length_launches_the_same_kernels_under_the_device_of_its_inputs():
    def launches(T):
        tensors = inputs(1, T, 2, 32, 32)
        return launches_of(lambda: results(lightning_attention, tensors, tensors[2], backend="triton"))

    first, *others = map(launches, (1, 16, 97, 1024))
    assert {guards for _, _, guards in first} == {1}
    assert others == [first] * 3


@pytest.mark.gpu
@pytest.mark.parametrize(("B", "T", "H", "D"), [(17, 131_072, 8, 128), (20_000, 3, 4, 32)], ids=["2^31", "65,535"])
def test_the_last_of_many_rows_equals_itself_alone(B, T, H, D):
    x = torch.randn(B, T, H, D, device=DEVICE, dtype=torch.bfloat16)
    g = x.abs().mul_(-0.05)
    lasts = []
    for rows in (slice(None), slice(-1, None)):
        tensors = [y[rows].detach().requires_grad_() for y in (x, x, x, g)]
        lasts.append([y[-1].clone() for y in results(lightning_attention, tensors, x[rows])])
    assert all(map(torch.equal, *lasts))
