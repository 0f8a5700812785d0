"""The gated norm equals its formula in fp64."""

import pytest
import torch
from helpers import BOUND, DEVICE, GPU, PATHS, error

from tnl.kernels.dense.gated_norm import gated_norm
from tnl.kernels.handover import peaks_of

SHAPES = [(False, 3, 24), (True, 1, 40), *([(False, 8, 128), (True, 1, 5120)] if GPU else [])]


def formula(gate_first, o, gate, weight, shortcut=0):
    def norm(x):
        x = x.view(len(x), -1, len(weight))
        return (weight * x / (x.square().mean(2, keepdim=True) + 1e-3).sqrt()).flatten(1)

    silu = gate / (1 + (-gate).exp())
    return norm((o + shortcut) * silu) if gate_first else norm(o + shortcut) * silu


def assert_same(ours, theirs, inputs, dy):
    results = []
    for given, function in [(inputs, ours), ([x.double() for x in inputs], theirs)]:
        y = function(*(x.requires_grad_() for x in given))
        results.append([y, *torch.autograd.grad(y, given, dy.to(y.dtype))])
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < BOUND[dy.dtype]


@pytest.mark.parametrize(("gate_first", "groups", "size"), SHAPES)
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_outputs_and_gradients(nan_in_fresh_memory, backend, dtype, gate_first, groups, size):
    total, width = 1001 if GPU else 7, groups * size
    storage = torch.full((total + 2, width + 16), torch.nan, dtype=dtype, device=DEVICE)  # so that a stray read shows
    o, gate, shortcut, dy = (storage.clone()[1:-1, :width].normal_() for _ in range(4))
    inputs = [o, gate, torch.randn(size).to(o), shortcut][: 3 + gate_first]

    def ours(o, gate, weight, shortcut=None):
        return gated_norm(o, gate, weight, 1e-3, backend, gate_first=gate_first, shortcut=shortcut)

    assert_same(ours, lambda *inputs: formula(gate_first, *inputs), inputs, dy)


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_a_sigmoid_may_replace_silu(backend, dtype):
    o, gate, dy = torch.randn(3, 7, 256, device=DEVICE).to(dtype)

    def theirs(o, gate, weight):
        return formula(False, o, gate, weight) / gate

    assert_same(lambda *inputs: gated_norm(*inputs, 1e-3, backend, sigmoid=True), theirs, [o, gate, dy[0, :128]], dy)


def test_the_peaks_give_the_largest_magnitude_unless_the_result_has_changed():
    o, gate = torch.randn(2, 7, 96, device=DEVICE)
    y, changed = (gated_norm(o, gate, o[0, :32], 1e-6, "triton") for _ in range(2))
    peaks = peaks_of(y)
    assert peaks.numel() == 7 * 3 and peaks.max() == y.abs().max()
    assert peaks_of(changed.mul_(2)) is changed


@pytest.mark.gpu
def test_offsets_beyond_32_bits_do_not_wrap():
    x = torch.randn(2**21 + 1000, 1024, device=DEVICE, dtype=torch.bfloat16)
    found = []
    for tokens in (x, x[-1000:]):
        o, gate = (tokens.detach().requires_grad_() for _ in range(2))
        y = gated_norm(o, gate, x[0, :128], 1e-6)
        found.append([result[-1000:].detach().clone() for result in (y, *torch.autograd.grad(y, (o, gate), y))])
    assert all(map(torch.equal, *found))
