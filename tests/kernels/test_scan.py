import numpy as np
import pytest
import torch
from helpers import BOUND, DEVICE, PATHS, error

from tnl.kernels.scan import linear_scan, scan


def by_loops(a, b, h0, dh):
    """h, da, db and dh0 in fp64."""
    a, b, h, dh = (x.detach().double().cpu().numpy() for x in (a, b, h0, dh))
    states, db, carried = [h], np.empty_like(b), np.zeros_like(h)
    for t in range(a.shape[1]):
        states.append(a[:, t] * states[-1] + b[:, t])
    for t in reversed(range(a.shape[1])):
        db[:, t] = dh[:, t] + carried
        carried = a[:, t] * db[:, t]
    states = np.stack(states, 1)
    return [torch.from_numpy(x) for x in (states[:, 1:], db * states[:, :-1], db, carried)]


def check(backend, a):
    b, dh = torch.randn_like(a), torch.randn_like(a)
    leaves = [x.requires_grad_() for x in (a, b, torch.randn_like(a[:, 0]))]
    h = linear_scan(*leaves, backend)
    for name, *pair in zip(("h", "da", "db", "dh0"), (h, *torch.autograd.grad(h, leaves, dh)), by_loops(*leaves, dh)):
        assert error(*pair) < BOUND[a.dtype], name


@pytest.mark.parametrize("shape", [(2, 1, 3), (1, 65, 33), (1, 270, 3), (1, 700, 3)])
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_outputs_and_gradients_match_a_loop(backend, dtype, shape):
    a = 1 - torch.rand(shape, device=DEVICE) ** 8
    a[:, 40:41, 0] = 0
    check(backend, a.to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 1100, 1024), (1, 9000, 1024), (1, 9000, 512)])
def test_wide_inputs_match_a_loop_whole_and_in_spans(shape, dtype):
    check("triton", (1 - torch.rand(shape, device=DEVICE) ** 8).to(dtype))


@pytest.mark.gpu
def test_the_last_row_beyond_two_billion_values_equals_itself_alone():
    a, b = (torch.rand(129, 16384, 1024, dtype=torch.bfloat16, device=DEVICE).requires_grad_() for _ in range(2))
    together, alone = linear_scan(a, b)[-1:], linear_scan(a[-1:], b[-1:])
    assert error(together, alone) < BOUND[a.dtype]
    assert error(*(torch.autograd.grad(h.sum(), a)[0][-1] for h in (together, alone))) < BOUND[a.dtype]


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("decay", [0.0, 0.5, 0.9, 1.0])
@pytest.mark.sampled(2)
def test_a_hundred_thousand_steps_stay_accurate(backend, decay):
    check(backend, torch.full((1, 100_000, 4), decay, device=DEVICE))


def test_opcheck_passes():
    leaves = [torch.rand(shape, device=DEVICE, requires_grad=True) for shape in ((2, 9, 4), (2, 9, 4), (2, 4))]
    assert set(torch.library.opcheck(scan, (*leaves, "torch")).values()) == {"SUCCESS"}


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"h0 must be \[B, D\] = \[2, 4\]"):
        linear_scan(torch.ones(2, 3, 4), torch.ones(2, 3, 4), torch.ones(2, 3))
