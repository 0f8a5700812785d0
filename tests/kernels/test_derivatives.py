"""Every way to differentiate an op gives the right value or an error, and never a silent zero."""

import functools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.distributed as dist
from helpers import DEVICE, bounds, error
from ranks import run_ranks

from tnl.kernels.attention import lightning_attention, silu_lightning_attention
from tnl.kernels.baselines.quadratic import left_product, quadratic_attention
from tnl.kernels.baselines.rotary import rotate_qkv
from tnl.kernels.delta_rule import gated_delta_rule
from tnl.kernels.dense.cross_entropy import linear_cross_entropy
from tnl.kernels.dense.glu import glu_linear
from tnl.kernels.lightning.op import attention
from tnl.kernels.lightning.split import Edges, Split
from tnl.kernels.lightning.step import attention_step
from tnl.kernels.recurrence.convolution import long_convolution
from tnl.kernels.scan import linear_scan
from tnl.kernels.selective_scan import selective_scan


def as_heads(x):
    return x.view(1, 6, 1, 4)


def no_decay(x):
    return x.new_zeros(1)


def delta_rule(x, backend):
    gate = x[None, :, :1]
    return gated_delta_rule(*[as_heads(x)] * 3, -gate, gate, backend=backend, normalize_qk=True)[0]


def step(x, backend):
    token = x.view(6, 1, 1, 4)
    return attention_step(token, token, token, no_decay(x), x.new_zeros(6, 1, 4, 4), backend=backend)[0]


# Each op as a function of one tensor [6, 4], which feeds all of its differentiable inputs.
OPS = {
    "attention": lambda x, backend: lightning_attention(*[as_heads(x)] * 3, no_decay(x), backend=backend)[0],
    "silu_attention": lambda x, backend: silu_lightning_attention(x.view(1, 2, 3, 4), no_decay(x), backend=backend)[0],
    "channel_attention": lambda x, backend: lightning_attention(*[as_heads(x)] * 3, -as_heads(x), backend=backend)[0],
    "delta_rule": delta_rule,
    "selective_scan": lambda x, backend: selective_scan(x[None], x[None], -x[:4], x[None], x[None], backend=backend)[0],
    "scan": lambda x, backend: linear_scan(x[None], x[None], x[:1], backend),
    "convolution": lambda x, backend: long_convolution(x[None], x[None]),
    "quadratic": lambda x, backend: quadratic_attention(*[as_heads(x)] * 3, no_decay(x), backend=backend),
    "rotary": lambda x, backend: rotate_qkv(x.view(2, 3, 4), x.new_ones(2, 2, 2), backend)[0],
    "glu": lambda x, backend: glu_linear(x, x[:, :2], True, backend),
    "cross_entropy": lambda x, backend: linear_cross_entropy(x, x.flip(0), torch.arange(6, device=x.device), backend),
    "step": step,
}
WITH_GRADIENTS = [name for name in OPS if name != "step"]
PLAIN_PYTORCH = ["cross_entropy", "step"]  # on the backend "torch", when nothing requires a gradient
BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


def scalar_function(name, backend="torch"):
    return lambda x: OPS[name](x, backend).square().sum()


def point(dtype=torch.float32):
    return torch.rand(6, 4, device=DEVICE, dtype=dtype)


def by_differences(function, x, direction):
    """The derivative along `direction`, in fp64."""
    x, direction = x.detach().double(), direction.double()
    return (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6


def by_jvp(function, x, direction):
    return torch.func.jvp(function, (x,), (direction,))[1]


def by_dual_tensor(function, x, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent


def by_jacfwd(function, x, direction):
    return (torch.func.jacfwd(function)(x) * direction).sum()


def test_the_forward_derivative_of_one_token_is_not_zero():
    one = torch.ones(1, 1, 1, 1)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        by_jvp(lambda q: lightning_attention(q, one, one, torch.zeros(1))[0], one, one)


@pytest.mark.parametrize("derivative", [by_jvp, by_dual_tensor, by_jacfwd])
@BACKENDS
@pytest.mark.parametrize("name", OPS)
def test_forward_mode_is_right_or_refused(name, backend, derivative):
    function, x, direction = scalar_function(name, backend), point(), point()
    if name in PLAIN_PYTORCH and backend == "torch":
        assert error(derivative(function, x, direction), by_differences(function, x, direction)) < 1e-5
    else:
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            derivative(function, x, direction)


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_forward_mode_is_refused_alike_where_inputs_require_gradients(name):
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        by_dual_tensor(scalar_function(name), point().requires_grad_(), point())


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_forward_mode_through_a_backward_pass_is_refused(name):
    x = point().requires_grad_()
    y = OPS[name](x, "torch")
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        by_dual_tensor(lambda dy: torch.autograd.grad(y, x, dy)[0], torch.ones_like(y), torch.ones_like(y))


def test_forward_mode_is_refused_around_vmap_and_on_either_side_of_compile():
    function, x = scalar_function("scan"), point()
    compile_ = functools.partial(torch.compile, backend="aot_eager")
    torch.compiler.reset()
    for derivative in (
        lambda: by_jvp(torch.vmap(function), x[None], x[None]),
        lambda: by_dual_tensor(compile_(function), x, x),
        lambda: compile_(by_jvp)(function, x, x),
    ):
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            derivative()


def differentiate_a_split():
    dist.init_process_group("gloo")
    split = Split(dist.group.WORLD.group_name, Edges(torch.tensor([0]), torch.tensor([0]), torch.tensor([False])))

    def function(x):
        return lightning_attention(*[as_heads(x)] * 3, no_decay(x), split=split)[0].square().sum()

    x = torch.rand(6, 4)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        by_jvp(function, x, x)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.functional.hvp(function, x, x)
    return "refused"


@pytest.mark.slow
def test_split_attention_refuses_forward_mode_and_second_derivatives():
    assert run_ranks(1, differentiate_a_split) == ["refused"]


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_second_derivatives_are_right_or_refused(name):
    function, x, direction = scalar_function(name), point(torch.float64), point(torch.float64)
    if name == "quadratic":  # its backward pass is made of the op itself
        expected = by_differences(lambda x: torch.autograd.functional.jacobian(function, x), x, direction)
        assert error(torch.autograd.functional.hvp(function, x, direction)[1], expected) < 1e-6
    else:
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.functional.hvp(function, x, direction)


@pytest.mark.parametrize("name", WITH_GRADIENTS)
@pytest.mark.parametrize("transform", ["grad", "grad_of_vmap", "backward_of_vmap"])
def test_gradients_under_torch_func_are_right_or_refused(name, transform):
    """Which of these PyTorch supports for a custom op depends on its version. It names what it lacks."""
    function, x = scalar_function(name), point()
    expected = torch.autograd.functional.jacobian(function, x)

    def batched(x):
        return torch.vmap(function)(x[None]).sum()

    try:
        if transform == "backward_of_vmap":
            actual = torch.autograd.functional.jacobian(batched, x)
        else:
            actual = torch.func.grad(function if transform == "grad" else batched)(x)
    except RuntimeError as refusal:
        assert "functorch transforms" in str(refusal) or "Batching rule not implemented" in str(refusal)
    else:
        assert error(actual, expected) < 1e-5


@pytest.mark.parametrize("name", ["waves", "scale", "log_decay of attention", "log_decay of left_product"])
def test_an_input_that_would_get_no_gradient_may_not_require_one(name):
    x = torch.ones(6, 1, 4, device=DEVICE)
    learned = torch.zeros(1, device=DEVICE, requires_grad=True)
    call = {
        "waves": lambda: rotate_qkv(x.view(2, 3, 4), learned.expand(2, 2, 2)),
        "scale": lambda: lightning_attention(x[None], x[None], x[None], no_decay(x), scale=learned),
        "log_decay of attention": lambda: attention([x, x, x], learned, None, bounds(6), 1.0, False, "torch", False),
        "log_decay of left_product": lambda: left_product(x, x, x, learned, bounds(6), False, "torch"),
    }[name]
    with pytest.raises(ValueError, match=f"{name.split()[0]}.* gets no gradient"):
        call()
    with torch.no_grad():
        call()


@pytest.mark.slow
def test_all_ops_compile_into_one_graph():
    def total(x):
        return sum(scalar_function(name)(x) for name in WITH_GRADIENTS) + step(x.detach(), "torch").sum()

    torch.compiler.reset()
    x = point().requires_grad_()
    compiled = torch.compile(total, fullgraph=True, backend="aot_eager")
    assert error(torch.autograd.grad(compiled(x), x)[0], torch.autograd.grad(total(x), x)[0]) < 1e-5
