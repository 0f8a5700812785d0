"""The decay, the step and beta equal their formulas in fp64."""

import pytest
import torch
from helpers import BOUND, DEVICE, GPU, PATHS, error

from tnl.kernels.recurrence.steps import decay_and_strength

H = 3


def formula(controls, step_bias, log_rate):
    step = (controls[:, -H:] + step_bias).exp().log1p()
    return -log_rate.exp() * step, step if controls.shape[1] == H else 1 / (1 + (-controls[:, :H]).exp())


@pytest.mark.parametrize("width", [H, 2 * H])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_outputs_and_gradients(nan_in_fresh_memory, backend, dtype, width):
    total = 1001 if GPU else 9
    controls = torch.full((total + 2, 16), torch.nan, dtype=dtype, device=DEVICE)[1:-1, :width].normal_()
    inputs = [controls, torch.tensor([-20.0, -7.0, 25.0]).to(controls), torch.randn(H).to(controls)]
    d_results = torch.randn(2, total, H, device=DEVICE)
    results = []
    for given, function in [
        (inputs, lambda *x: decay_and_strength(*x, backend)),
        ([x.double() for x in inputs], formula),
    ]:
        log_decay, strength = function(*(x.requires_grad_() for x in given))
        gradients = torch.autograd.grad((log_decay, strength), given, tuple(d_results.to(strength.dtype)))
        results.append([*log_decay.T, *strength.T, *gradients])  # each head alone, or the largest would hide the others
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < BOUND[actual.dtype]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_nan_becomes_values_that_the_recurrences_take(backend):
    zeros = torch.zeros(H, device=DEVICE)
    for result in decay_and_strength(torch.full((2, 2 * H), torch.nan, device=DEVICE), zeros, zeros, backend):
        assert result.tolist() == [[0.0] * H] * 2
