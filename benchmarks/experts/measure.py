"""Times both passes of a sublayer of experts, with its norm, its router and the casts of its weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common import markdown
from ...common.files import write_json, writing_together
from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.experts.mixture import Glus, Mixture
from ...kernels.experts.routing import route
from ...kernels.experts.rule import Rule
from ...kernels.experts.sublayer import add_mixture
from ...kernels.sublayers.context import Context, Fp8Context
from ...kernels.sublayers.gated_unit import add_gated_unit
from ...training.environment import describe_environment
from ...training.hardware import has_fp8
from ...training.world import World
from ..timing import clock_ms, forward_and_backward, time_passes
from . import Options


class Shape(NamedTuple):
    d: int
    experts: int
    active: int
    width: int
    tokens: int


GPU_SHAPES = [Shape(1024, 32, 4, 768, 47_104), Shape(2048, 64, 8, 768, 16_384)]
CPU_SHAPES = [Shape(32, 4, 2, 32, 64)]
EPS = 1e-6
PEER = "torch._grouped_mm, bf16"
HEADER = ["Width, chosen of all experts × their width, tokens", "Sublayer", "ms", "Of the dense one"]


def run(_: Options, out: Path) -> None:
    """Writes `experts.json` and `experts.md`."""
    world = World.find()
    backend = resolve_backend("auto", world.device, torch.bfloat16)
    rows = [measure(shape, backend, world.device) for shape in (GPU_SHAPES if world.on_gpu else CPU_SHAPES)]
    setup = describe_environment(world.device) | {"path": BACKEND_NAMES[backend]}
    with writing_together({out / "experts.md": table(rows)}):
        write_json(out / "experts.json", {"version": 1, "setup": setup, "rows": rows})


def measure(shape: Shape, backend: str, device: torch.device) -> dict[str, Any]:
    """Times each sublayer under steady load. The dense one is as wide as the chosen experts together."""
    d, experts, active, width, tokens = shape

    def random(*sizes: int, std: float | None = None) -> Tensor:
        return (torch.randn(sizes, device=device) * (std or sizes[-1] ** -0.5)).bfloat16().requires_grad_()

    x, dy = random(tokens, d, std=1), random(tokens, d, std=1).detach()
    dense = [random(2 * active * width, d), random(d, active * width)]
    routed, bias = Glus(random(experts, 2 * width, d), random(experts, d, width)), torch.zeros(experts, device=device)
    mixture = Mixture(random(experts, d), bias, Rule(active, False, True, 1.0), routed, None, None, False, backend)

    def ms(forward: Callable[[], Tensor], weights: list[Tensor]) -> float:
        passes = forward_and_backward(forward, [x, *weights], dy)
        once = time_passes(passes, device)[-1].median  # This also compiles.
        return clock_ms(passes, device) if device.type == "cuda" else once

    def ours(context: Context) -> Tensor:
        return add_mixture(x, mixture, eps=EPS, recompute=False, context=context)[0]

    times = {}
    contexts = {"FP8": Fp8Context(backend, device)} if device.type == "cpu" or has_fp8(device) else {}
    for precision, context in (contexts | {"bf16": Context(backend)}).items():
        unit = partial(add_gated_unit, x, *dense, eps=EPS, silu=False, recompute=False, context=context)
        times[f"dense, {precision}"] = ms(unit, dense)
        times[f"experts, {precision}"] = ms(partial(ours, context), [mixture.router, *routed])
    peer = torch.compile(with_grouped_mm, dynamic=False) if device.type == "cuda" else with_grouped_mm
    times[PEER] = ms(partial(peer, x, mixture), [mixture.router, *routed])
    return {"shape": shape._asdict(), "ms": times}


def with_grouped_mm(x: Tensor, mixture: Mixture) -> Tensor:
    """Computes the same sublayer on PyTorch's grouped matmuls, with the routing weights in the hidden values."""
    n, (up, down), active = F.rms_norm(x, x.shape[1:], eps=EPS), mixture.routed, mixture.rule.active
    routing = route((n @ mixture.router.T).float(), mixture.bias, mixture.rule, "torch")
    order = routing.chosen.flatten().argsort(stable=True)
    ends = routing.counts.cumsum(0).int()
    a, b = torch._grouped_mm(n[order // active], up.mT, ends).chunk(2, 1)
    y = torch._grouped_mm((a * b * routing.weights.flatten()[order, None]).to(x.dtype), down.mT, ends)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return x + y[slots].view(len(x), active, -1).sum(1)


def table(rows: list[dict[str, Any]]) -> str:
    body = []
    for row in rows:
        shape = "{d:,}, {active} of {experts} × {width}, {tokens:,}".format(**row["shape"])
        for name, ms in row["ms"].items():
            dense = row["ms"][f"dense, {name.rpartition(' ')[2]}"]
            body.append([shape, name, f"{ms:.2f}", f"{ms / dense:.2f}"])
    return markdown.table(HEADER, body, text_columns=2)
