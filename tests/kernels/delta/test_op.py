"""The op's contract with PyTorch and with the GPU."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from delta_cases import assert_right, errors, random_inputs
from helpers import DEVICE, GPU, PATHS, bounds, error

from tnl.kernels.delta import channel_launcher, launcher
from tnl.kernels.delta.op import delta_rule
from tnl.kernels.delta.reference import recurrent_delta_rule
from tnl.kernels.delta_rule import gated_delta_rule

KERNELS = {name: module for module in (launcher, channel_launcher) for name in vars(module) if name.endswith("_kernel")}
DECAYS = pytest.mark.parametrize("per_channel", [False, True])
BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


def leaves(**sizes):
    return [x.contiguous().requires_grad_() for x in random_inputs(**sizes) if x is not None]


def results(tokens, **options):
    """The outputs and every gradient."""
    o, _ = gated_delta_rule(*tokens, **options)
    return [o, *torch.autograd.grad(o, tokens, tokens[2].detach())]


@BACKENDS
@DECAYS
def test_the_op_declares_what_it_does(backend, per_channel):
    *tokens, state = leaves(T=20, G=1, H=2, V=8, states=2, per_channel=per_channel)
    gate = [torch.zeros(shape, device=DEVICE, requires_grad=True) if per_channel else None for shape in (2, (2, 16))]
    no_split_or_floor = (None,) * 5
    tensors = (*(x[0].detach().requires_grad_() for x in tokens), bounds(7, 13), state)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    found = torch.library.opcheck(
        delta_rule, (*tensors, *gate, *no_split_or_floor, 1.0, True, False, backend, True, True), test_utils=checks
    )
    assert set(found.values()) == {"SUCCESS"}


@BACKENDS
@pytest.mark.sampled(2)
def test_one_graph_with_no_breaks_serves_all_lengths(backend):
    def loss(q, k, v, log_decay, beta, state, cu_seqlens):
        o, final = gated_delta_rule(q, k, v, log_decay, beta, 0.5, state, True, cu_seqlens, backend)
        return o.square().sum() + final.sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in (((9, 4), "default"), ((50, 3, 7), "fail_on_recompile")):
        inputs = leaves(T=sum(lengths), states=len(lengths))
        with torch.compiler.set_stance(stance):
            actual = torch.autograd.grad(compiled(*inputs, bounds(*lengths)), inputs)
        assert all(map(torch.equal, actual, torch.autograd.grad(loss(*inputs, bounds(*lengths)), inputs)))


@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_values_that_are_weighted_by_beta_already(backend, dtype):
    assert_right(random_inputs(T=300 if GPU else 40, dtype=dtype), backend=backend, v_is_weighted=True)


def test_weighted_values_are_not_saved():
    tokens, saved = leaves(T=8, states=0), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.data_ptr()), lambda x: x):
        gated_delta_rule(*tokens, backend="triton", v_is_weighted=True)
    assert [x.data_ptr() in saved for x in tokens[:3]] == [True, True, False]


def test_without_gradients_the_outputs_are_the_same():
    tokens = leaves(T=40, states=0)
    with torch.no_grad():
        o, _ = gated_delta_rule(*tokens, backend="triton")
    assert error(o, gated_delta_rule(*tokens, backend="triton")[0]) < 1e-6


def test_every_kernel_launches_under_the_device_of_its_inputs(monkeypatch):
    guards, launched = [], set()

    @contextmanager
    def guard(x):
        guards.append(x.device.type)
        yield
        guards.pop()

    class Kernel(str):
        def __getitem__(self, grid):
            return lambda **_: launched.add((self, *guards))

    for name, module in KERNELS.items():
        monkeypatch.setattr(module, "on_device_of", guard)
        monkeypatch.setattr(module, name, Kernel(name))
    for per_channel in (False, True):
        results(leaves(T=8, states=0, per_channel=per_channel), backend="triton", normalize_qk=True)
    assert launched == {(name, DEVICE.type) for name in KERNELS}


@pytest.mark.gpu
@DECAYS
def test_offsets_beyond_32_bits_do_not_wrap(per_channel):
    B, T, H, D = 33, 65_536, 8, 128
    assert B * T * H * D > 2**31
    x = torch.randn(B, T, H, D, device=DEVICE, dtype=torch.bfloat16)
    gate = torch.rand(B, T, H, device=DEVICE)
    found = []
    for rows, gates in ((x, gate), (x[-1:].clone(), gate[-1:])):
        v, log_decay = (rows[..., :64], rows.abs().mul_(-0.1)) if per_channel else (rows, -0.1 * gates)
        tokens = [y.detach().requires_grad_() for y in (rows, rows, v, log_decay, gates)]
        found.append([y[-1].clone() for y in results(tokens, normalize_qk=True)])
    assert all(error(a, b) < 5e-3 for a, b in zip(*found))


@pytest.mark.gpu
@DECAYS
def test_more_than_65535_sequences_times_heads(per_channel):
    tokens = leaves(B=20_000, T=3, G=4, H=4, states=0, per_channel=per_channel)
    o, _ = gated_delta_rule(*tokens)
    expected, _ = recurrent_delta_rule(*(x[-9:] for x in tokens))
    assert error(o[-9:], expected) < 1e-5
    assert error(*(torch.autograd.grad(y.sum(), tokens[1])[0][-9:] for y in (o, expected))) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("slope", [0, 0.05])
@DECAYS
def test_one_long_sequence_is_split_exactly(slope, per_channel):
    tokens = leaves(T=94_208, dtype=torch.bfloat16, slope=slope, states=0, per_channel=per_channel)
    expected = results([x.detach().double().requires_grad_() for x in tokens], backend="torch")
    assert all(error(a, b) < 5e-3 for a, b in zip(results(tokens), expected))


@pytest.mark.gpu
@DECAYS
def test_fp32_uses_tf32_only_when_allowed(monkeypatch, per_channel):
    inputs = random_inputs(T=1500, K=32, V=32, slope=1e-4, per_channel=per_channel)
    assert max(errors(inputs, backend="triton").values()) < 1e-5
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-5 < max(errors(inputs, backend="triton").values()) < 5e-3


@pytest.mark.gpu
def test_new_lengths_compile_nothing_and_results_repeat_exactly():
    used = [getattr(module, name) for name, module in KERNELS.items()]

    def variants():
        return [kernel.device_caches[torch.cuda.current_device()][0] for kernel in used]

    def run_twice(T):
        for per_channel in (False, True):
            tokens = leaves(T=T, dtype=torch.bfloat16, states=0, per_channel=per_channel)
            tokens[:3] = [x.clone(memory_format=torch.contiguous_format) for x in tokens[:3]]
            assert all(map(torch.equal, results(tokens, normalize_qk=True), results(tokens, normalize_qk=True)))

    for kernel, compiled in zip(used, variants()):
        compiled.clear()  # or those of earlier tests could serve a new length
        kernel._compiled.clear()
    run_twice(2)
    after_one_length = list(map(len, variants()))
    assert min(after_one_length) > 0
    for T in (1, *range(16, 16 + 97 * 48, 97)):
        run_twice(T)
    assert list(map(len, variants())) == after_one_length


@pytest.mark.gpu
@DECAYS
def test_the_host_never_waits_so_a_cuda_graph_replays_other_documents(per_channel):
    tokens = leaves(T=3000, dtype=torch.bfloat16, states=0, per_channel=per_channel)
    cu_seqlens = bounds(1000, 2000, 0)
    results(tokens, cu_seqlens=cu_seqlens)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = results([x.detach().requires_grad_() for x in tokens], cu_seqlens=cu_seqlens)
    cu_seqlens.copy_(bounds(7, 2900, 93))
    graph.replay()
    assert all(map(torch.equal, replayed, results(tokens, cu_seqlens=cu_seqlens)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("key", "decay", "beta", "end", "message"),
    [
        (1.0, -0.5, 0.5, 8, "Keys must have"),
        (0.1, 0.5, 0.5, 8, "log_decay must be"),
        (0.1, [[[0.5] * 16]] * 8, 0.5, 8, "log_decay must be"),
        (0.1, -0.5, 3.0, 8, "beta must be"),
        (0.1, -0.5, 0.5, 5, "cu_seqlens must"),
    ],
)
def test_bad_values_fail_an_assertion_on_the_device(key, decay, beta, end, message):
    code = f"""
import torch
from tnl.kernels.delta_rule import gated_delta_rule
torch.set_default_device("cuda")
x, beta = torch.full((1, 8, 1, 16), {key}), torch.full((1, 8, 1), {beta})
gated_delta_rule(x, x, x, torch.tensor([{decay}]), beta, cu_seqlens=torch.tensor([0, {end}]))[0].cpu()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stdout + result.stderr
