# mypy: allow-untyped-defs
"""Decodes a few tokens through a layer of experts in three launches, which read only the chosen experts' weights.

Each product is a matrix times a vector. The shared expert counts as SHARED further choices, each as wide as an expert.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..relaunch import relaunched
from .routing_triton import choose, load_scores, rule_arguments

OUTPUTS = 8  # A program computes this many, so that even one token fills the GPU.
DEPTH = 1024  # It reads up to this many weights of each at a time.


@triton.jit
def _products(X, W, rows, stride, K: tl.constexpr, BK: tl.constexpr):
    """Returns the products of the vector X `[K]` with some rows of the matrix W, in fp32."""
    total = tl.zeros([rows.shape[0], BK], tl.float32)
    for first in tl.static_range(0, K, BK):
        k = first + tl.arange(0, BK)[None, :]
        w = tl.load(W + rows[:, None].to(tl.int64) * stride + k, k < K, other=0.0)
        total += w.to(tl.float32) * tl.load(X + k, k < K, other=0.0).to(tl.float32)
    return tl.sum(total, 1)


@relaunched
@triton.jit
def step_logits_kernel(N, ROUTER, GATE, LOGITS, E: tl.constexpr, D: tl.constexpr, BK: tl.constexpr):
    """Computes one of a token's E logits or, after them, that of the shared expert's GATE unless it is None."""
    token, e = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    if tl.program_id(1) < E:
        tl.store(LOGITS + token * (E + 1) + e, _products(N + token * D, ROUTER, e, D, D, BK))
    elif GATE is not None:
        tl.store(LOGITS + token * (E + 1) + e, _products(N + token * D, GATE, e - E, D, D, BK))


@triton.jit
def _glu(X, UP, rows, width, D: tl.constexpr, BK: tl.constexpr, SILU: tl.constexpr):
    a = _products(X, UP, rows, D, D, BK)
    return (a * tl.sigmoid(a) if SILU else a) * _products(X, UP, rows + width, D, D, BK)


@relaunched
@triton.jit
def step_up_kernel(
    N, LOGITS, BIAS, UP, SHARED_UP, CHOSEN, HIDDEN, scale,
    E: tl.constexpr, BE: tl.constexpr, TOP: tl.constexpr, SOFTMAX: tl.constexpr, NORMALISE: tl.constexpr,
    SHARED: tl.constexpr, GATED: tl.constexpr, SILU: tl.constexpr,
    D: tl.constexpr, WIDTH: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Computes BN hidden values of a token's k-th choice, times its weight. Each program routes the token itself."""
    token, k = tl.program_id(0) // (TOP + SHARED), tl.program_id(0) % (TOP + SHARED)
    c = tl.program_id(1) * BN + tl.arange(0, BN)
    OUT = HIDDEN + tl.program_id(0) * WIDTH + c
    if k < TOP:
        scores = load_scores(LOGITS, E + 1, token + tl.zeros([1, 1], tl.int32), token + 1, E, BE, SOFTMAX)
        places, weights = choose(scores, BIAS, scale, E, TOP, NORMALISE)
        expert = tl.sum(tl.where(places == k, tl.arange(0, BE)[None, :], 0))
        weight = tl.sum(tl.where(places == k, weights, 0.0))
        tl.store(CHOSEN + token * TOP + k, expert, tl.program_id(1) == 0)
        tl.store(OUT, weight * _glu(N + token * D, UP, 2 * expert * WIDTH + c, WIDTH, D, BK, SILU))
    elif SHARED > 0:
        hidden = _glu(N + token * D, SHARED_UP, (k - TOP) * WIDTH + c, SHARED * WIDTH, D, BK, SILU)
        tl.store(OUT, hidden * tl.sigmoid(tl.load(LOGITS + token * (E + 1) + E)) if GATED else hidden)


@relaunched
@triton.jit
def step_down_kernel(
    HIDDEN, CHOSEN, DOWN, SHARED_DOWN, BASE, OUT, TOP: tl.constexpr, SHARED: tl.constexpr,
    D: tl.constexpr, WIDTH: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Computes BN channels of a token's BASE plus the outputs of all its choices."""
    token = tl.program_id(0)
    c = tl.program_id(1) * BN + tl.arange(0, BN)
    HIDDEN += token * (TOP + SHARED) * WIDTH
    total = tl.load(BASE + token * D + c).to(tl.float32)
    for k in tl.static_range(TOP):
        total += _products(HIDDEN + k * WIDTH, DOWN, tl.load(CHOSEN + token * TOP + k) * D + c, WIDTH, WIDTH, BK)
    if SHARED > 0:
        total += _products(HIDDEN + TOP * WIDTH, SHARED_DOWN, c, SHARED * WIDTH, SHARED * WIDTH, BK)
    tl.store(OUT + token * D + c, total.to(OUT.dtype.element_ty))


def add_mixture_step(base: Tensor, n: Tensor, mixture: Any) -> Tensor:
    """Returns `base + mixture(n)` for a `Mixture` whose widths fit the kernels."""
    n, tokens, top = n.contiguous(), len(n), mixture.rule.active
    experts, d, width = mixture.routed.down.shape
    up, down = (w.contiguous() for w in mixture.routed)
    shared_up, shared_down = (w.contiguous() for w in mixture.shared) if mixture.shared else (None, None)
    shared = 0 if shared_down is None else shared_down.shape[-1] // width
    logits = n.new_empty((tokens, experts + 1), dtype=torch.float32)
    hidden = logits.new_empty((tokens, top + shared, width))
    chosen, out = n.new_empty((tokens, top), dtype=torch.int32), torch.empty_like(n)
    sizes = {"SHARED": shared, "D": d, "WIDTH": width, "BN": OUTPUTS}
    with on_device_of(n):
        step_logits_kernel[(tokens, experts + 1)](
            N=n, ROUTER=mixture.router.contiguous(), GATE=mixture.shared_gate, LOGITS=logits, E=experts, D=d,
            BK=_depth(d),
        )  # fmt: skip
        step_up_kernel[(tokens * (top + shared), tile_count(width, OUTPUTS))](
            N=n, LOGITS=logits, BIAS=mixture.bias, UP=up, SHARED_UP=shared_up, CHOSEN=chosen, HIDDEN=hidden,
            GATED=mixture.shared_gate is not None, SILU=mixture.silu, BK=_depth(d), **sizes,
            **rule_arguments(mixture.rule, experts),
        )  # fmt: skip
        step_down_kernel[(tokens, tile_count(d, OUTPUTS))](
            HIDDEN=hidden, CHOSEN=chosen, DOWN=down, SHARED_DOWN=shared_down, BASE=base.contiguous(), OUT=out, TOP=top,
            BK=_depth(width), **sizes,
        )  # fmt: skip
    return out


def _depth(size: int) -> int:
    return min(next_power_of_2(size), DEPTH)
