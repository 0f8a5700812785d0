# mypy: allow-untyped-defs
"""The router's choices and their backward pass, in one kernel each. `route` in `routing.py` defines them.

A program holds the logits of BM tokens for all E experts, in a tile that is BE wide. TOP is the rule's `active`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..derivatives import refuse_differentiated_backward
from ..gpu import next_power_of_2, tile_count
from ..relaunch import relaunched
from .rule import LEAST_SUM, Rule

TINY = tl.constexpr(LEAST_SUM)
LOWEST = tl.constexpr(-3e38)
VALUES = 2048  # in a program's tile


@triton.jit
def load_scores(LOGITS, stride, token, total, E: tl.constexpr, BE: tl.constexpr, SOFTMAX: tl.constexpr):
    """Returns the scores `[BM, BE]` of the tokens `[BM, 1]`. They are 0 past the last token and the last expert."""
    e = tl.arange(0, BE)[None, :]
    inside = (token < total) & (e < E)
    logits = tl.load(LOGITS + token.to(tl.int64) * stride + e, inside, other=LOWEST)
    if SOFTMAX:
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(tl.maximum(logits, -80.0, propagate_nan=tl.PropagateNan.ALL))
    return tl.where(inside, scores, 0.0)


@triton.jit
def choose(scores, BIAS, scale, E: tl.constexpr, TOP: tl.constexpr, NORMALISE: tl.constexpr):
    """Returns each expert's place among a token's choices, or TOP if it has none, and the weight that it would have."""
    e = tl.arange(0, scores.shape[1])[None, :]
    keys = scores + tl.load(BIAS + e, e < E, other=0.0)
    keys = tl.where(e < E, tl.where(keys > LOWEST, keys, LOWEST), -float("inf"))  # Even NaN chooses real experts.
    places = tl.full(scores.shape, TOP, tl.int32)
    for k in range(TOP):
        is_best = e == tl.argmax(keys, 1, keep_dims=True)
        places = tl.where(is_best, k, places)
        keys = tl.where(is_best, -float("inf"), keys)
    if NORMALISE:
        scores /= tl.sum(tl.where(places < TOP, scores, 0.0), 1, keep_dims=True) + TINY
    return places, scores * scale


@relaunched
@triton.jit(do_not_specialize=["total"])
def route_kernel(
    LOGITS, BIAS, CHOSEN, WEIGHTS, COUNTS, SHARES, stride, total, scale,
    E: tl.constexpr, TOP: tl.constexpr, SOFTMAX: tl.constexpr, NORMALISE: tl.constexpr,
    BM: tl.constexpr, BE: tl.constexpr,
):  # fmt: skip
    """Adds to COUNTS `[E]`, and writes this program's part of the mean scores into SHARES `[programs, E]`."""
    token = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    e = tl.arange(0, BE)
    scores = load_scores(LOGITS, stride, token, total, E, BE, SOFTMAX)
    places, weights = choose(scores, BIAS, scale, E, TOP, NORMALISE)
    is_chosen = (places < TOP) & (token < total)
    tl.store(CHOSEN + token * TOP + places, tl.broadcast_to(e[None, :], [BM, BE]), is_chosen)
    tl.store(WEIGHTS + token * TOP + places, weights, is_chosen)
    tl.atomic_add(COUNTS + e, tl.sum(is_chosen.to(tl.int32), 0).to(tl.int64), e < E, sem="relaxed")
    shares = scores / (tl.sum(scores, 1, keep_dims=True) + TINY)
    tl.store(SHARES + tl.program_id(0) * E + e, tl.sum(shares, 0) / total, e < E)


@relaunched
@triton.jit(do_not_specialize=["total"])
def route_backward_kernel(
    LOGITS, CHOSEN, D_WEIGHTS, D_MEANS, D_LOGITS, stride, total, scale,
    E: tl.constexpr, TOP: tl.constexpr, SOFTMAX: tl.constexpr, NORMALISE: tl.constexpr,
    BM: tl.constexpr, BE: tl.constexpr,
):  # fmt: skip
    """Computes the gradient of the logits from those of the weights and of the mean scores."""
    token = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    e = tl.arange(0, BE)[None, :]
    scores = load_scores(LOGITS, stride, token, total, E, BE, SOFTMAX)
    is_chosen = tl.zeros([BM, BE], tl.int1)
    d_scores = tl.zeros([BM, BE], tl.float32)
    for k in range(TOP):
        is_kth = e == tl.load(CHOSEN + token * TOP + k, token < total, other=-1)
        is_chosen |= is_kth
        d_scores = tl.where(is_kth, tl.load(D_WEIGHTS + token * TOP + k, token < total, other=0.0) * scale, d_scores)
    if NORMALISE:
        d_scores = tl.where(is_chosen, _through_division(d_scores, tl.where(is_chosen, scores, 0.0)), 0.0)
    d_scores += _through_division(tl.load(D_MEANS + e, e < E, other=0.0) / total, scores)
    if SOFTMAX:
        d_logits = scores * (d_scores - tl.sum(d_scores * scores, 1, keep_dims=True))
    else:
        d_logits = d_scores * scores * (1 - scores)
    tl.store(D_LOGITS + token.to(tl.int64) * E + e, d_logits, (token < total) & (e < E))


@triton.jit
def _through_division(dy, x):
    """Returns the gradient of x for `y = x / sum(x)`, row by row."""
    inverse = 1 / (tl.sum(x, 1, keep_dims=True) + TINY)
    return (dy - tl.sum(dy * x, 1, keep_dims=True) * inverse) * inverse


def rule_arguments(rule: Rule, experts: int) -> dict[str, Any]:
    return {
        "scale": float(rule.scale), "E": experts, "BE": next_power_of_2(max(experts, 2)), "TOP": rule.active,
        "SOFTMAX": rule.softmax, "NORMALISE": rule.normalise,
    }  # fmt: skip


class Route(torch.autograd.Function):
    """Returns the fields of a `Routing`. The rows of the logits may lie apart."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor, rule: Rule) -> tuple[Tensor, ...]:
        total, experts = logits.shape
        settings = rule_arguments(rule, experts)
        ctx.settings = settings | {"BM": VALUES // settings["BE"], "stride": logits.stride(0), "total": total}
        ctx.grid = (tile_count(total, ctx.settings["BM"]),)
        weights, shares = logits.new_empty(total, rule.active), logits.new_empty(*ctx.grid, experts)
        chosen, counts = torch.empty_like(weights, dtype=torch.int32), logits.new_zeros(experts, dtype=torch.int64)
        with on_device_of(logits):
            route_kernel[ctx.grid](
                LOGITS=logits, BIAS=bias, CHOSEN=chosen, WEIGHTS=weights, COUNTS=counts, SHARES=shares, **ctx.settings
            )
        ctx.save_for_backward(logits, chosen)
        ctx.mark_non_differentiable(chosen, counts)
        return chosen, weights, counts, shares.sum(0)

    @staticmethod
    def backward(ctx: Any, _chosen: Tensor, d_weights: Tensor, _counts: Tensor, d_means: Tensor) -> tuple:
        refuse_differentiated_backward("route")
        logits, chosen = ctx.saved_tensors
        d_logits = logits.new_empty(logits.shape)
        with on_device_of(logits):
            route_backward_kernel[ctx.grid](
                LOGITS=logits, CHOSEN=chosen, D_WEIGHTS=d_weights.contiguous(), D_MEANS=d_means.contiguous(),
                D_LOGITS=d_logits, **ctx.settings,
            )  # fmt: skip
        return d_logits, None, None
