"""Inputs of the gated delta rule, and its errors on them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from helpers import BOUND, DEVICE, GPU, error, surrounded_by_nan
from torch import Tensor

from tnl.kernels.delta import settings
from tnl.kernels.delta.forget_gate import ForgetGate
from tnl.kernels.delta.reference import recurrent_delta_rule
from tnl.kernels.delta_rule import gated_delta_rule


def cut_short_spans(monkeypatch):
    """Makes six spans, of as few tokens as that takes, so that short documents cross several."""
    monkeypatch.setattr(settings, "SHORT_SPAN", 64 if GPU else 32)
    monkeypatch.setattr(settings, "SPLIT_COST", 0)
    monkeypatch.setattr(settings, "_filling_spans", lambda *_: 6)


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor
    initial_state: Tensor | None


def random_inputs(*, T, B=1, dtype=torch.float32, slope=0.1, key_length=1, states=None, per_channel=False, **sizes):
    """With an initial state for each row, or `states` of them. bf16 has the presets' sizes, and the rest small."""
    heads, size = (8, 128) if dtype == torch.bfloat16 else (1, 16)
    G, H, K, V = ({"G": heads, "H": heads, "K": size, "V": size} | sizes).values()
    q, k = (surrounded_by_nan(B, T, G, K, dtype=dtype) for _ in range(2))
    k.copy_(key_length * F.normalize(k.float(), dim=-1))
    wide = {"dtype": torch.promote_types(dtype, torch.float32), "device": DEVICE}
    return Inputs(
        q=q,
        k=k,
        v=surrounded_by_nan(B, T, H, V, dtype=dtype),
        log_decay=-slope * (0.5 + torch.rand((B, T, H, K) if per_channel else (B, T, H), **wide)),
        beta=torch.rand(B, T, H, **wide),
        initial_state=None if states == 0 else torch.randn(states or B, H, K, V, **wide),
    )


def with_gate(inputs, floor):
    """The inputs with logits in place of their decays, and a gate that gives both slow and fast channels."""
    _, _, H, K = inputs.log_decay.shape
    wide = {"dtype": inputs.beta.dtype, "device": DEVICE}
    gate = ForgetGate(0.3 * torch.randn(H, **wide), 3 * torch.randn(H, K, **wide) - 3, floor)
    return inputs._replace(log_decay=surrounded_by_nan(*inputs.log_decay.shape, dtype=inputs.q.dtype)), gate


def errors(inputs, backend, output_final_state=True, gate=None, **options):
    """The relative error of the outputs, the final states and each gradient, by their names."""

    def arguments(tensors):
        own = {name: x for name, x in tensors.items() if name in Inputs._fields}
        return own | {"gate": gate and ForgetGate(tensors["log_rate"], tensors["bias"], gate.floor)}

    named = inputs._asdict() | ({"log_rate": gate.log_rate, "bias": gate.bias} if gate else {})
    given = {name: x.detach().requires_grad_() for name, x in named.items() if x is not None}
    exact = {name: x.detach().double().requires_grad_() for name, x in given.items()}
    count = 2 if output_final_state else 1
    actual = gated_delta_rule(**arguments(given), output_final_state=output_final_state, backend=backend, **options)
    actual = actual[:count]
    unweighted = {"v": exact["v"] / exact["beta"][..., None]} if options.pop("v_is_weighted", False) else {}
    expected = recurrent_delta_rule(**arguments(exact | unweighted), **options)[:count]
    weights = [torch.randn_like(x) for x in actual]
    actual += torch.autograd.grad(actual, list(given.values()), weights)
    expected += torch.autograd.grad(expected, list(exact.values()), [x.double() for x in weights])
    names = [*["o", "final"][:count], *(f"d {name}" for name in given)]
    return {name: error(a, b) for name, a, b in zip(names, actual, expected, strict=True)}


def assert_right(inputs, **options):
    found = errors(inputs, **options)
    assert all(value < BOUND[inputs.q.dtype] for value in found.values()), found
