"""The op's contract with PyTorch and with the GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from ahead_of_time import SHARED_BYTES
from helpers import DEVICE, bounds, error, slow

from tnl.kernels.attention import lightning_attention
from tnl.kernels.lightning import launcher
from tnl.kernels.lightning.op import attention
from tnl.kernels.lightning.reference import recurrent_attention
from tnl.kernels.lightning.settings import Setting, override_sweep


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("kind", ["plain", "fused", "per_token"])
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.sampled(3)
def test_opcheck_passes(backend, kind):
    fused, log_decay = kind == "fused", -torch.rand((20, 1) if kind == "per_token" else 1, device=DEVICE)
    inputs = [random(20, 3, 16)] if fused else [random(20, 1, 16), random(20, 1, 16), random(20, 1, 8)]
    state = None if fused else random(2, 1, 16, 8)
    arguments = (
        inputs,
        log_decay.requires_grad_(kind == "per_token"),
        state,
        bounds(7, 13),
        1.0,
        not fused,
        backend,
        fused,
    )
    assert set(torch.library.opcheck(attention, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_silu_does_not_depend_on_how_the_inputs_are_packed(backend, silu):
    qkv, do, log_decay = random(20, 3, 16), random(20, 1, 16), torch.tensor([-0.1], device=DEVICE)
    activated = torch.nn.functional.silu(qkv.double()) if silu else qkv
    expected = recurrent_attention(*activated[None].chunk(3, 2), log_decay)[0][0]
    [expected_gradient] = torch.autograd.grad(expected, qkv, do)
    for inputs in ([qkv], list(qkv.chunk(3, 1))):
        o, _, _ = attention(inputs, log_decay, None, bounds(20), 1.0, False, backend, silu)
        assert error(o, expected) < 1e-5
        assert error(torch.autograd.grad(o, qkv, do)[0], expected_gradient) < 1e-5


def test_the_op_refuses_silu_with_a_decay_per_token():
    log_decay = torch.zeros(20, 1, device=DEVICE)
    with pytest.raises(ValueError, match="only with a decay per head"):
        attention([random(20, 3, 16)], log_decay, None, bounds(20), 1.0, False, "torch", silu=True)


def test_an_overridden_setting_reaches_a_backward_pass_in_another_thread_and_no_later_call(monkeypatch):
    chunk_sizes = []

    class Sweep:
        def __getitem__(self, grid):
            return lambda C, **_: chunk_sizes.append(C)

    for kernel in ("sweep_kernel", "pair_kernel"):
        monkeypatch.setattr(launcher, kernel, Sweep())
    x, log_decay = random(1, 8, 1, 16), torch.zeros(1, device=DEVICE)
    with override_sweep(Setting(key_tile=16, value_tile=16, chunk=128, warps=4, stages=1)):
        o, _ = lightning_attention(x, x, x, log_decay, backend="triton")
        with ThreadPoolExecutor() as thread:
            thread.submit(o.sum().backward).result()
    lightning_attention(x, x, x, log_decay, backend="triton")
    assert chunk_sizes == [128, 128, 128, 32]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.sampled(2)
def test_one_graph_with_no_breaks_serves_all_lengths(backend):
    def loss(q, k, v, state, log_decay, cu_seqlens):
        o, final = lightning_attention(q, k, v, log_decay, 0.5, state, True, cu_seqlens, backend)
        return o.square().sum() + final.sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, stance in (((9, 30, 4), "default"), ((50, 3, 7, 5, 1), "fail_on_recompile")):
        leaves = [*(random(1, sum(lengths), 2, 16) for _ in range(3)), random(len(lengths), 2, 16, 16)]
        arguments = (*leaves, -torch.rand(2, device=DEVICE), bounds(*lengths))
        with torch.compiler.set_stance(stance):
            actual = torch.autograd.grad(compiled(*arguments), leaves)
        assert all(map(torch.equal, actual, torch.autograd.grad(loss(*arguments), leaves)))


@pytest.mark.parametrize("decay_shape", [(1,), (8, 1)])
def test_kernels_launch_under_the_device_of_their_inputs(monkeypatch, decay_shape):
    events = []

    class Guard:
        def __init__(self, index):
            self.index = index

        def __enter__(self):
            events.append(self.index)

        def __exit__(self, *_):
            events.append("left")

    class Kernel:
        def __getitem__(self, grid):
            return lambda *_, **__: events.append("launch")

    class OnGpu3(torch.Tensor):
        is_cuda = True
        device = torch.device("cuda", 3)

    x, shared = torch.zeros(8, 1, 16).as_subclass(OnGpu3), (torch.zeros(decay_shape), None, torch.tensor([0, 8]), 1.0)
    monkeypatch.setattr(torch.cuda, "device", Guard)
    monkeypatch.setattr(launcher, "span_count", lambda *_: 2)
    monkeypatch.setattr(launcher, "gpu_of", lambda _, gpu_of=launcher.gpu_of: gpu_of(torch.device("cpu")))
    for name in dir(launcher):
        if name.endswith("_kernel"):
            monkeypatch.setattr(launcher, name, Kernel())
    _, _, carry = launcher.forward(x, x, x, *shared, True, False)
    launcher.backward((x, x, x), (x, x, x), *shared, carry, x, None, False)
    assert [event for event, after in zip(events, [*events[1:], None]) if event != after] == [3, "launch", "left"] * 2


def test_the_op_runs_without_triton(tmp_path):
    """A test in tests/scripts/test_launchers.py trains without it."""
    code = """
import atexit, gc, sys; sys.modules["triton"] = None
gc.disable(); atexit.register(gc.freeze)  # or it spends seconds on searching the libraries
import torch
from tnl.kernels.attention import lightning_attention
x = torch.ones(1, 3, 1, 1)
assert lightning_attention(x, x, x, torch.zeros(1))[0].flatten().tolist() == [1, 2, 3]
try:
    lightning_attention(x, x, x, torch.zeros(1), backend="triton")
except ValueError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "triton is not installed" in result.stdout


def test_the_kernels_folder_does_not_hide_the_package_of_that_name_from_transformers():
    root = Path(launcher.__file__).parents[2]
    assert not (root / "kernels" / "__init__.py").exists()


def decay_for(x, per_token):
    log_decay = -torch.logspace(-3, 0, x.shape[2], device=DEVICE)
    return log_decay.expand(x.shape[:3]) if per_token else log_decay


BOTH_DECAYS = pytest.mark.parametrize("per_token", [False, True])


@pytest.mark.gpu
@BOTH_DECAYS
def test_offsets_beyond_32_bits_do_not_wrap(per_token):
    B, T, H, D = 33, 65_536, 8, 128
    assert B * T * H * D > 2**31
    x = torch.randn(B, T, H, D, device=DEVICE, dtype=torch.bfloat16)
    results = []
    for rows in (x, x[-1:].clone()):
        q, k, v = (rows.detach().requires_grad_() for _ in range(3))
        o, _ = lightning_attention(q, k, v, decay_for(q, per_token))
        results.append([y[-1].clone() for y in (o, *torch.autograd.grad(o, (q, k, v), rows))])
    assert max(map(error, *results)) < 5e-3


@pytest.mark.gpu
@BOTH_DECAYS
def test_more_than_65535_sequences_times_heads(per_token):
    q, k, v = (random(20_000, 3, 4, 32) for _ in range(3))
    actual = lightning_attention(q, k, v, decay_for(q, per_token), output_final_state=True)
    expected = recurrent_attention(q[-9:], k[-9:], v[-9:], decay_for(q, False))
    assert max(error(a[-9:], b) for a, b in zip(actual, expected)) < 1e-5
    assert error(*(torch.autograd.grad(o.sum(), k)[0][-9:] for o in (actual[0], expected[0]))) < 1e-5


@pytest.mark.gpu
@BOTH_DECAYS
def test_fp32_uses_tf32_only_when_allowed(monkeypatch, per_token):
    q, k, v = (random(1, 20_000, 2, 32) for _ in range(3))
    log_decay = decay_for(q, per_token) * 1e-4
    exact, _ = lightning_attention(q.double(), k.double(), v.double(), log_decay, backend="torch")
    assert error(lightning_attention(q, k, v, log_decay)[0], exact) < 1e-5
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-5 < error(lightning_attention(q, k, v, log_decay)[0], exact) < 5e-3


@pytest.mark.gpu
@BOTH_DECAYS
def test_new_lengths_compile_nothing_and_results_repeat_exactly(per_token):
    used = [launcher.check_kernel, launcher.fold_kernel, launcher.carry_kernel, launcher.sweep_kernel]
    if per_token:
        used += [launcher.ticks_kernel, launcher.chunk_backward_kernel]

    def variants(kernel):
        """The kernel's compiled variants, in Triton's cache for this process."""
        return kernel.device_caches[torch.cuda.current_device()][0]

    def run_twice(T):
        qkv = [random(1, T, 8, 128, dtype=torch.bfloat16) for _ in range(3)]
        log_decay = decay_for(qkv[0], per_token).clone().requires_grad_(per_token)
        leaves = [*qkv, log_decay] if per_token else qkv
        first, second = (torch.autograd.grad(lightning_attention(*qkv, log_decay)[0], leaves, qkv[0]) for _ in range(2))
        assert all(map(torch.equal, first, second))
        assert all(gradient.isfinite().all() for gradient in first)

    for kernel in used:
        variants(kernel).clear()  # or those of earlier tests could serve a new length
        vars(kernel).get("_compiled", {}).clear()
    run_twice(2)
    after_one_length = [len(variants(kernel)) for kernel in used]
    assert min(after_one_length) > 0
    for T in (1, *range(16, 16 + 97 * 48, 97)):
        run_twice(T)
    assert [len(variants(kernel)) for kernel in used] == after_one_length


@pytest.mark.gpu
@pytest.mark.parametrize(("decay", "end", "message"), [(0.5, 8, "log_decay must be"), (-0.5, 5, "cu_seqlens must")])
def test_bad_values_fail_an_assertion_on_the_device(decay, end, message):
    code = f"""
import torch
from tnl.kernels.attention import lightning_attention
torch.set_default_device("cuda")
x = torch.ones(1, 8, 1, 16)
lightning_attention(x, x, x, torch.tensor([{decay}]), cu_seqlens=torch.tensor([0, {end}]))[0].cpu()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("capability", "options"),
    [(86, ["--quick"]), *(slow(sm, []) for sm in (80, 86, 89, 90))],
)
@pytest.mark.slow
def test_the_launch_settings_fit_in_shared_memory(capability, options):
    script = Path(__file__).parents[2] / "ahead_of_time.py"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, script, str(capability), *options]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    sizes = json.loads(result.stdout)
    largest = {"fold_kernel", "sweep_kernel", "chunk_backward_kernel", "left_product_kernel", "scan_kernel"}
    assert largest <= set(sizes) or capability == 89
    assert 0 < max(sizes.values()) <= SHARED_BYTES[capability], sizes
