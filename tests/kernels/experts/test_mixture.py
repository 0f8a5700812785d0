"""A layer of experts gives what an fp64 loop over its experts gives, on every path."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ahead_of_time import SHARED_BYTES
from helpers import BOUND, DEVICE, GPU, PATHS, error, slow, worst_error
from interpreter import compute_bf16_rightly, round_to_fp8_rightly

from tnl.kernels.experts.mixture import Glus, Mixture
from tnl.kernels.experts.op import add_experts
from tnl.kernels.experts.passes import Passes
from tnl.kernels.experts.routing import route
from tnl.kernels.experts.rule import Rule
from tnl.kernels.experts.sublayer import add_mixture
from tnl.kernels.sublayers.context import Context, Fp8Context
from tnl.training.hardware import has_fp8

pytestmark = pytest.mark.usefixtures("nan_in_fresh_memory")
EPS = 1e-6
WIDE = torch.bfloat16 if GPU else torch.float32
needs_fp8 = pytest.mark.skipif(GPU and not has_fp8(DEVICE), reason="needs a GPU with FP8")
SIGMOID, SOFTMAX = Rule(2, softmax=False, normalise=True, scale=2.5), Rule(3, softmax=True, normalise=True, scale=1.0)
CASES = {
    "sigmoid": {"tokens": 45},
    "an empty expert": {"tokens": 20, "bias": [0, -9, 0, 0, -9], "shared": 0, "silu": True},
    "all tokens on one expert": {"tokens": 133, "bias": [0, 0, 9], "rule": Rule(1, False, False, 1.0), "shared": 0},
    "one token": {"tokens": 1, "rule": SOFTMAX, "shared": 2, "gated": True, "silu": True},
    "several tiles": {"tokens": 300, "rule": SOFTMAX, "gated": True, "silu": True, "d": 288, "width": 288},
    "a preset's": {"tokens": 4099, "bias": [0] * 32, "rule": SIGMOID._replace(active=4), "d": 1024, "width": 768},
}
NAMES = [*list(CASES)[:4], slow("several tiles"), pytest.param("a preset's", marks=pytest.mark.gpu)]


class Layer:
    """Random inputs and weights that every dtype holds exactly, and whose scores are far from a tie."""

    def __init__(
        self, tokens, bias=(0, 0.1, 0, -0.1, 0), rule=SIGMOID, shared=1, gated=False, silu=False, d=32, width=64
    ):
        self.rule, self.silu, self.bias = rule, silu, torch.tensor(bias, dtype=torch.float32, device=DEVICE)
        E = len(bias)
        shapes = {"router": (E, d), "up": (E, 2 * width, d), "down": (E, d, width)}
        shapes |= {"shared_up": (1, 2 * shared * width, d), "shared_down": (1, d, shared * width)} if shared else {}
        shapes |= {"gate": (1, d)} if gated else {}
        self.tensors = {name: _exact(torch.randn(shape) * shape[-1] ** -0.5) for name, shape in shapes.items()}
        candidates = _exact(F.rms_norm(torch.randn(3 * tokens + 9, d), (d,)))
        keys = (self._scores(candidates, self.tensors["router"]) + self.bias).topk(rule.active + 1).values
        self.tensors["x"] = candidates[keys[:, -2] - keys[:, -1] > 0.005][:tokens]
        self.dy, self.d_means = _exact(torch.randn(tokens, d)), torch.randn(E, device=DEVICE)

    def mixture(self, t, backend):
        shared = Glus(t["shared_up"], t["shared_down"]) if "shared_up" in t else None
        routed = Glus(t["up"], t["down"])
        return Mixture(t["router"], self.bias, self.rule, routed, shared, t.get("gate"), self.silu, backend)

    def results(self, function, dtype):
        """Returns the output, the mean scores and all gradients. The function maps the tensors to the first two."""
        t = {name: x.to(dtype).requires_grad_() for name, x in self.tensors.items()}
        y, means = function(t)
        loss = (y * self.dy.to(dtype)).sum() + (means * self.d_means).sum()
        return {"y": y, "means": means} | dict(zip(t, torch.autograd.grad(loss, list(t.values()))))

    def looped(self, t, with_norm=False):
        n = F.rms_norm(t["x"], t["x"].shape[1:], eps=EPS) if with_norm else t["x"]

        def glu(up, down):
            a, b = (n @ up.T).chunk(2, 1)
            return ((F.silu(a) if self.silu else a) * b) @ down.T

        scores = self._scores(n, t["router"])
        keys = scores + self.bias
        weights = scores * (keys >= keys.topk(self.rule.active).values[:, -1:])
        weights = self.rule.scale * weights / (weights.sum(1, keepdim=True) if self.rule.normalise else 1)
        y = sum(weights[:, [e]] * glu(up, down) for e, (up, down) in enumerate(zip(t["up"], t["down"])))
        if "shared_up" in t:
            y = y + glu(t["shared_up"][0], t["shared_down"][0]) * ((n @ t["gate"].T).sigmoid() if "gate" in t else 1)
        return y + t["x"] if with_norm else y, (scores / scores.sum(1, keepdim=True)).mean(0)

    def plain(self, backend, dtype):
        def function(t):
            y, routing = self.mixture(t, backend)(t["x"])
            return y, routing.mean_scores

        return self.results(function, dtype)

    def fused(self, context, dtype, recompute=False):
        def function(t):
            mixture = self.mixture(t, context.backend)
            y, routing = add_mixture(t["x"], mixture, eps=EPS, recompute=recompute, context=context)
            return context.measuring(y), routing.mean_scores

        return self.results(function, dtype)

    def expected(self, with_norm=False):
        return self.results(lambda t: self.looped(t, with_norm), torch.float64)

    def _scores(self, n, router):
        return (n @ router.T).softmax(1) if self.rule.softmax else (n @ router.T).sigmoid()


def _exact(x):
    return x.bfloat16().to(DEVICE, torch.float64)


def bound(dtype):
    """Between the input and a gradient, values are rounded to the dtype four times."""
    return BOUND[dtype] * (1 if dtype == torch.float32 else 2)


@pytest.mark.parametrize("case", NAMES)
@pytest.mark.parametrize(("backend", "dtype"), PATHS)
def test_outputs_and_gradients_match_a_loop_over_experts(backend, dtype, case):
    layer = Layer(**CASES[case])
    assert worst_error(layer.plain(backend, dtype), layer.expected()) < bound(dtype)


@pytest.mark.parametrize("case", [NAMES[0], *map(slow, NAMES[1:4]), *NAMES[4:]])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_fused_sublayer_matches_it_too(backend, case):
    layer = Layer(**CASES[case])
    assert worst_error(layer.fused(Context(backend), WIDE), layer.expected(with_norm=True)) < bound(WIDE)


@needs_fp8
@pytest.mark.parametrize("case", [*map(slow, NAMES[:3]), *NAMES[3:]])
def test_in_fp8_both_backends_are_within_its_rounding_of_the_loop_and_closer_to_each_other(case, monkeypatch):
    round_to_fp8_rightly(monkeypatch)
    layer, contexts = Layer(**CASES[case]), [Fp8Context(backend, DEVICE) for backend in ("triton", "torch")]
    kernels, reference = (layer.fused(context, WIDE) for context in contexts)
    expected = layer.expected(with_norm=True)
    assert error(kernels["y"], expected["y"]) < 0.08  # E4M3 rounds a value by 3%, and E5M2 by 6%.
    assert worst_error(kernels, expected) < (0.15 if len(layer.dy) > 1 else 0.3)  # One token averages out nothing.
    assert worst_error(kernels, reference) < (0.03 if GPU else 0.01)
    assert [int(context.saturated) for context in contexts] == [0, 0]


@needs_fp8
@pytest.mark.parametrize("fp8", [False, True])
def test_results_repeat_exactly_with_or_without_recomputation(fp8):
    layer, backend = Layer(**CASES["a preset's" if GPU else "sigmoid"]), "triton" if GPU else "torch"
    context = Fp8Context(backend, DEVICE) if fp8 else Context(backend)
    first, again = layer.fused(context, WIDE), layer.fused(context, WIDE, recompute=True)
    assert all(torch.equal(x, again[name]) for name, x in first.items())


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="the tests above run in bf16 there")
def test_the_interpreter_gives_the_same_in_bf16(monkeypatch):
    compute_bf16_rightly(monkeypatch)
    layer = Layer(tokens=45, rule=SOFTMAX, gated=True, silu=True)
    assert worst_error(layer.plain("triton", torch.bfloat16), layer.expected()) < bound(torch.bfloat16)
    fused = layer.fused(Context("triton"), torch.bfloat16)
    assert worst_error(fused, layer.expected(with_norm=True)) < bound(torch.bfloat16)


def test_an_empty_experts_gradients_are_zeros():
    found = Layer(**CASES["an empty expert"]).plain("triton", WIDE)
    assert [bool(found[name][e].any()) for name in ("up", "down") for e in (0, 1, 4)] == [True, False, False] * 2


@pytest.mark.parametrize("case", ["sigmoid", "one token", slow("an empty expert"), slow("several tiles")])
def test_decoding_gives_the_same_and_reads_only_the_chosen_experts(case):
    layer = Layer(**CASES[case] | {"tokens": 2, "width": 32})
    t = {name: x.to(WIDE) for name, x in layer.tensors.items()}
    unchosen = layer.mixture(t, "torch")(t["x"])[1].counts == 0
    t["up"][unchosen] = t["down"][unchosen] = torch.nan
    base = layer.dy.to(WIDE)
    assert error(layer.mixture(t, "triton").step(t["x"], base), base + layer.looped(layer.tensors)[0]) < bound(WIDE)


@pytest.mark.parametrize("experts", [3, slow(300)])
def test_the_kernels_plan_is_the_references_also_with_absent_choices(experts):
    chosen = torch.randint(-1, experts, (200, 3), dtype=torch.int32, device=DEVICE)
    plan = Passes("triton", silu=False).plan(chosen, experts, count=int((chosen >= 0).sum()))
    expected = type(plan)(*(x.clone() for x in plan))
    Passes("torch", silu=False).steps.arrange(chosen, expected)
    assert all(map(torch.equal, plan, expected))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("rule", [SIGMOID, SOFTMAX])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_extreme_logits_choose_real_experts_and_nan_reaches_the_weights(rule, backend):
    logits = torch.tensor([[-1e4] * 5, [1e4, 0, 0, 0, -1e4], [torch.nan] * 5], device=DEVICE)
    routing = route(logits, logits.new_zeros(5), rule, backend)
    assert all(len(set(row)) == rule.active and set(row) <= set(range(5)) for row in routing.chosen.tolist())
    assert routing.weights.isfinite().all(1).tolist() == [True, True, False]


def test_under_autocast_the_router_stays_in_fp32():
    layer = Layer(tokens=30)
    t = {name: x.float() for name, x in layer.tensors.items()}
    y, routing = layer.mixture(t, "auto")(t["x"])
    with torch.autocast(DEVICE.type, torch.bfloat16):
        rounded, same = layer.mixture(t, "auto")(t["x"])
    assert torch.equal(same.weights, routing.weights)
    assert rounded.dtype == torch.bfloat16
    assert error(rounded, y) < bound(torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 90])
def test_the_launch_settings_fit_in_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parents[2] / "compile_experts.py", str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert 0 < max(json.loads(line)["shared_bytes"] for line in result.stdout.splitlines()) <= SHARED_BYTES[capability]


@pytest.mark.gpu
@needs_fp8
@pytest.mark.parametrize("fp8", [False, True])
def test_the_host_never_waits(fp8):
    layer = Layer(**CASES["a preset's"])
    context = Fp8Context("triton", DEVICE) if fp8 else Context("triton")
    layer.fused(context, WIDE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = layer.fused(context, WIDE)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert found["y"].isfinite().all()


@pytest.mark.gpu
def test_rows_past_two_to_the_31_values_equal_themselves_run_alone():
    tokens, d = 2**18 + 64, 2048  # Four rows of d values for each token are more than 2^31 values.
    up, down = (torch.randn(shape, device=DEVICE).bfloat16() / 32 for shape in ((4, 64, d), (4, d, 32)))
    n, weights = torch.randn(tokens, d, device=DEVICE).bfloat16(), torch.rand(tokens, 4, device=DEVICE)
    chosen = torch.arange(4, dtype=torch.int32, device=DEVICE).repeat(tokens, 1)

    def last_results(count):
        x = n[-count:].clone().requires_grad_()
        y = add_experts(None, x, up, down, chosen[-count:], weights[-count:], False, "triton")
        return y[-64:].clone(), torch.autograd.grad(y, x, x.detach())[0][-64:].clone()

    assert all(map(torch.equal, last_results(tokens), last_results(64)))
