"""A gradient that an op writes into a projection's slot gives what one that goes through autograd does."""

import pytest
import torch
from helpers import DEVICE, GPU, error

from tnl.kernels.dense.gated_norm import gated_norm
from tnl.kernels.short_conv.reference import Conv
from tnl.kernels.short_conv.silu_conv import silu_conv
from tnl.kernels.sublayers.context import Context, Fp8Context
from tnl.kernels.sublayers.joined import JoinedGradient
from tnl.kernels.sublayers.output import add_output
from tnl.kernels.sublayers.projection import norm_project
from tnl.model.layout import Layout
from tnl.training.hardware import has_fp8

pytestmark = pytest.mark.skipif(GPU and not has_fp8(DEVICE), reason="needs a GPU with FP8")
TOKENS, WIDTH = (1000, 256) if GPU else (5, 32)


@pytest.mark.parametrize("has_other_readers", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_slots_change_only_the_rounding(monkeypatch, nan_in_fresh_memory, fp8, has_other_readers):
    backend, dtype = ("triton", torch.bfloat16) if GPU else ("torch", torch.float32)
    context = Fp8Context(backend, DEVICE) if fp8 else Context(backend)
    if fp8:
        context.gradient_scale.fill_(2.0**-8)
    layout = Layout.of_rows(1, TOKENS, None, DEVICE)
    x, dy = torch.randn(2, TOKENS, WIDTH, device=DEVICE, dtype=dtype)
    *weights, unused, last = (torch.randn(WIDTH, WIDTH).to(x) * WIDTH**-0.5 for _ in range(4))
    taps, gain = torch.randn(4, WIDTH, device=DEVICE), torch.randn(WIDTH // 2).to(x)
    leaves = [leaf.requires_grad_() for leaf in (x, *weights, last, taps, gain)]
    opened, open_slot = [], JoinedGradient.open_slot
    monkeypatch.setattr(JoinedGradient, "open_slot", lambda self, i: opened.append(i) or open_slot(self, i))

    def branch(passed_on):
        residual, (u, gate, _) = norm_project(x, [*weights, unused], eps=1e-6, silu=False, context=context)
        conv = Conv(taps, None, layout.cu_seqlens, *layout.token_places())
        [o] = silu_conv(passed_on(u), conv, None, [WIDTH], "triton")
        y = passed_on(gated_norm(o, passed_on(gate), gain, 1e-6, "triton"))
        return add_output(residual, y, last, context=context) + (u + gate if has_other_readers else 0)

    plain = branch(torch.clone)
    expected = torch.autograd.grad(plain, leaves, dy)
    assert opened == []
    fused = branch(lambda x: x)
    assert torch.equal(fused, plain)
    first, second = (torch.autograd.grad(fused, leaves, dy, retain_graph=True) for _ in range(2))
    assert opened == [1, 0] * 2
    assert all(map(torch.equal, first, second))
    # Two roundings to E5M2 differ by up to 10%, and those to bf16 by up to 0.5%.
    assert max(map(error, first, expected)) < (0.1 if fp8 else 5e-3 if GPU else 1e-6)
