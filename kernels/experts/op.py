"""The passes of a set of experts as one differentiable op, which `torch.compile` keeps whole."""

from typing import Any

import torch
from torch import Tensor

from ..derivatives import define_op
from ..sublayers.matrix import Matrix
from .passes import Passes
from .plan import TILES, Plan, empty_plan


def add_experts(
    base: Tensor | None,
    n: Tensor,
    up: Tensor,
    down: Tensor,
    chosen: Tensor,
    weights: Tensor,
    silu: bool,
    backend: str,
    count: int | None = None,
) -> Tensor:
    """Computes `base + sum_k weights[:, k] glu(n, up[chosen[:, k]], down[chosen[:, k]])` for the tokens n `[N, d]`.

    A choice of -1 adds nothing, and `count` is the number of the others, by default all. A base of None is zeros.
    """
    return _experts(base, n, up, down, chosen, weights, silu, backend, count)[0]


def _empty_results(*arguments: Any) -> list[Tensor]:
    _, n, up, _, chosen, _, _, backend, count = arguments
    plan = empty_plan(chosen, len(up), TILES[backend], count)
    return [n.new_empty(n.shape), n.new_empty(plan.choices.shape[0], up.shape[1]), *plan]


@define_op("experts", fake=_empty_results)
def _experts(
    base: Tensor | None,
    n: Tensor,
    up: Tensor,
    down: Tensor,
    chosen: Tensor,
    weights: Tensor,
    silu: bool,
    backend: str,
    count: int | None,
) -> list[Tensor]:
    """Returns the result, the factors and the tensors of the plan."""
    passes = Passes(backend, silu)
    with torch.autocast(n.device.type, enabled=False):
        plan, operands = passes.plan(chosen, len(up), count), passes.operands(up, down)
        factors, hidden = passes.first_matmul(Matrix(n), operands, plan)
        return [passes.second_matmul(hidden, operands.down, plan, weights, base, n.dtype), factors.rows, *plan]


@define_op("experts_backward", fake=lambda dy, inputs, *_: [x.new_empty(x.shape) for x in inputs])
def _gradients(dy: Tensor, inputs: list[Tensor], saved: list[Tensor], silu: bool, backend: str) -> list[Tensor]:
    (n, up, down, weights), (factors, *plan) = inputs, saved
    passes = Passes(backend, silu)
    operands = passes.operands(up, down)
    with torch.autocast(n.device.type, enabled=False):
        return [*passes.backward(Matrix(dy), Matrix(n), operands, Plan(*plan), weights, Matrix(factors), None, n.dtype)]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    base, n, up, down, _, weights, ctx.silu, ctx.backend, _ = inputs
    ctx.has_base = base is not None
    ctx.save_for_backward(n, up, down, weights, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple:
    dy, saved = gradients[0], list(ctx.saved_tensors)
    dn, d_up, d_down, d_weights = _gradients(dy, saved[:4], saved[4:], ctx.silu, ctx.backend)
    return dy if ctx.has_base else None, dn, d_up, d_down, None, d_weights, None, None, None


_experts.register_autograd(_backward, setup_context=_save)
