# mypy: allow-untyped-defs
"""The Triton kernels of `steps.py`. A program holds all H heads of BT tokens, in a tile that is BH wide."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..relaunch import relaunched

VALUES = 1024  # in a tile


@triton.jit
def _tile(total, H: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr):
    """Returns this program's tokens and heads, and which pairs of them exist."""
    t = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    h = tl.arange(0, BH)[None, :]
    return t, h, (t < total) & (h < H)


@triton.jit
def _load(X, real):
    return tl.load(X, real, other=0.0).to(tl.float32)


@triton.jit
def _softplus(x):
    """Computes `log(1 + exp(x))`. The quotient undoes the rounding of `1 + e`, which would lose a small step."""
    e = tl.exp(-tl.abs(x))
    rounded = (1 + e) - 1
    return tl.where(x > 0, x, 0.0) + e * tl.where(rounded > 0, tl.log(1 + e) / tl.maximum(rounded, 1e-30), 1.0)


@relaunched
@triton.jit(do_not_specialize=["total"])
def steps_kernel(
    CONTROLS, STEP_BIAS, LOG_RATE, LOG_DECAY, STRENGTH, total, token: tl.constexpr,
    H: tl.constexpr, HAS_BETA: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    """Computes the log decay and the strength. `token` is the stride of the controls."""
    t, h, real = _tile(total, H, BT, BH)
    step = _softplus(_load(CONTROLS + t * token + HAS_BETA * H + h, real) + _load(STEP_BIAS + h, h < H))
    log_decay = -tl.exp(_load(LOG_RATE + h, h < H)) * step
    tl.store(LOG_DECAY + t * H + h, tl.where(log_decay <= 0, log_decay, 0.0), real)
    if HAS_BETA:
        beta = tl.sigmoid(_load(CONTROLS + t * token + h, real))
        tl.store(STRENGTH + t * H + h, tl.where(beta >= 0, beta, 0.0), real)
    else:
        tl.store(STRENGTH + t * H + h, step, real)


@relaunched
@triton.jit(do_not_specialize=["total"])
def steps_backward_kernel(
    CONTROLS, STEP_BIAS, LOG_RATE, D_LOG_DECAY, D_STRENGTH, D_CONTROLS, SUMS, total, token: tl.constexpr,
    H: tl.constexpr, HAS_BETA: tl.constexpr, BT: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    """Computes the gradient of the controls. SUMS gets these tokens' share of those of the bias and the log rate."""
    t, h, real = _tile(total, H, BT, BH)
    D_CONTROLS += t * ((1 + HAS_BETA) * H) + h
    x = _load(CONTROLS + t * token + HAS_BETA * H + h, real) + _load(STEP_BIAS + h, h < H)
    d_strength = _load(D_STRENGTH + t * H + h, real)
    d_step = -tl.exp(_load(LOG_RATE + h, h < H)) * _load(D_LOG_DECAY + t * H + h, real)
    d_log_rate = d_step * _softplus(x)
    if HAS_BETA:
        beta = tl.sigmoid(_load(CONTROLS + t * token + h, real))
        tl.store(D_CONTROLS, (d_strength * beta * (1 - beta)).to(D_CONTROLS.dtype.element_ty), real)
    else:
        d_step += d_strength
    dx = d_step * tl.sigmoid(x)
    tl.store(D_CONTROLS + HAS_BETA * H, dx.to(D_CONTROLS.dtype.element_ty), real)
    SUMS += tl.program_id(0).to(tl.int64) * (2 * H) + h
    tl.store(SUMS, tl.sum(dx, 0, keep_dims=True), h < H)
    tl.store(SUMS + H, tl.sum(d_log_rate, 0, keep_dims=True), h < H)


def forward(controls: Tensor, step_bias: Tensor, log_rate: Tensor, log_decay: Tensor, strength: Tensor) -> None:
    """Fills `log_decay` and `strength`."""
    programs, shared = _arguments(controls, step_bias, log_rate)
    with on_device_of(controls):
        steps_kernel[(programs,)](**shared, LOG_DECAY=log_decay, STRENGTH=strength)


def backward(
    controls: Tensor, step_bias: Tensor, log_rate: Tensor, d_log_decay: Tensor, d_strength: Tensor
) -> list[Tensor]:
    programs, shared = _arguments(controls, step_bias, log_rate)
    d_controls = controls.new_empty(controls.shape)
    sums = controls.new_empty((programs, 2, len(log_rate)), dtype=torch.float32)
    with on_device_of(controls):
        steps_backward_kernel[(programs,)](
            **shared, D_LOG_DECAY=d_log_decay.contiguous(), D_STRENGTH=d_strength.contiguous(),
            D_CONTROLS=d_controls, SUMS=sums,
        )  # fmt: skip
    return [d_controls, sums.sum(0).to(step_bias.dtype)]


def _arguments(controls: Tensor, step_bias: Tensor, log_rate: Tensor) -> tuple[int, dict[str, Any]]:
    """Returns the number of programs, and the arguments that both kernels take."""
    total, width = controls.shape
    H = len(log_rate)
    tokens = max(1, VALUES // next_power_of_2(H))
    controls = controls if controls.stride(1) == 1 else controls.contiguous()
    return tile_count(total, tokens), {
        "CONTROLS": controls, "STEP_BIAS": step_bias.contiguous(), "LOG_RATE": log_rate.contiguous(),
        "total": total, "token": controls.stride(0), "H": H, "HAS_BETA": int(width > H),
        "BT": tokens, "BH": next_power_of_2(H),
    }  # fmt: skip
