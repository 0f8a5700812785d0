# mypy: allow-untyped-defs
"""Computes the forget gate of `forget_gate.py` inside a kernel. Without a gate, LOG_RATE and BIAS are None."""

from typing import Any

import triton
import triton.language as tl

from ..tiles_triton import LOG2E
from .forget_gate import ForgetGate


def gate_arguments(gate: ForgetGate | None) -> dict[str, Any]:
    """Returns the arguments of a kernel that calls the functions here."""
    if gate is None:
        return {"LOG_RATE": None, "BIAS": None, "FLOOR": None}
    return {"LOG_RATE": gate.log_rate.contiguous(), "BIAS": gate.bias.contiguous(), "FLOOR": gate.floor}


@triton.jit
def log_decay_of(x, LOG_RATE, BIAS, h, ck, DK: tl.constexpr, FLOOR: tl.constexpr):
    """Returns the log decays for the fp32 logits x of head h. `ck` has their channels, and broadcasts against x."""
    if LOG_RATE is None:
        return x
    else:
        rate, z = _rate_and_sum(x, LOG_RATE, BIAS, h, ck, DK)
        return -rate * _softplus(z) if FLOOR is None else FLOOR * _sigmoid(rate * z)


@triton.jit
def gate_gradients(x, dg, LOG_RATE, BIAS, h, ck, DK: tl.constexpr, FLOOR: tl.constexpr):
    """Returns the gradient of the logits x from that of the log decays, and each one's part of that of `log_rate`."""
    rate, z = _rate_and_sum(x, LOG_RATE, BIAS, h, ck, DK)
    if FLOOR is None:
        return -rate * _sigmoid(z) * dg, -rate * _softplus(z) * dg
    else:
        smaller = _sigmoid(-tl.abs(rate * z))  # The slope is symmetric, and on this side it stays precise.
        dz = FLOOR * rate * (smaller - smaller * smaller) * dg
        return dz, dz * z


@triton.jit
def _rate_and_sum(x, LOG_RATE, BIAS, h, ck, DK: tl.constexpr):
    bias = tl.load(BIAS + h * DK + ck, ck < DK, other=0.0).to(tl.float32)
    return tl.exp(tl.load(LOG_RATE + h).to(tl.float32)), x + bias


@triton.jit
def _sigmoid(x):
    """Keeps its relative precision near 0, where a decay is slow. The one-instruction sigmoid does not."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2E))  # This takes fewer instructions than a division.
    return root * root


@triton.jit
def _softplus(x):
    small = tl.exp2(tl.abs(x) * -LOG2E)
    series = small * (
        1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5)))
    )  # `1 + small` would round it.
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.04, series, tl.log(1 + small))
