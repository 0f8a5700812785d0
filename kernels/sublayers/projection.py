"""The norm and the first matmuls of a sublayer."""

from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..derivatives import refuse_differentiated_backward
from ..gpu import tile_count
from ..short_conv.reference import Conv
from .context import Context, Weight
from .followers import Follower
from .matrix import WIDTH_MULTIPLE, Matrix
from .normed import Normed, conv_arguments, normalise, normalise_backward, with_bounded_conv


class _Options(NamedTuple):
    weight: Weight  # All matmuls' weights are stacked into this one.
    bounds: list[tuple[int, int]]  # each matmul's rows of it
    eps: float
    silu: bool
    follower: Follower | None
    context: Context
    has_backward: bool


def norm_project(
    x: Tensor,
    weights: Sequence[Tensor],
    *,
    gain: Tensor | None = None,
    eps: float,
    silu: bool,
    context: Context,
    conv: Conv | None = None,
    follower: Follower | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Computes `(gain * norm(x)) W^T` for each weight, the first through SiLU if asked. `conv` follows the norm.

    The results of a `follower` replace the first result, whose width must then be a multiple of `WIDTH_MULTIPLE`.
    The function also returns x. If the caller continues with that, the norm's kernel adds up the two gradients of x.
    """
    heights = [tile_count(len(w), WIDTH_MULTIPLE) * WIDTH_MULTIPLE for w in weights]

    def stacked() -> Tensor:
        folded = weights if gain is None else [w * gain for w in weights]  # Autograd would save a stacked copy.
        padded = [w if len(w) == rows else F.pad(w, (0, 0, 0, rows - len(w))) for w, rows in zip(folded, heights)]
        return torch.cat(padded) if len(padded) > 1 else padded[0]

    conv, weight = with_bounded_conv(conv, stacked, context)
    bounds = list(pairwise(accumulate(heights, initial=0)))
    options = _Options(stacked, bounds, eps, silu, follower, context, has_backward=torch.is_grad_enabled())
    x, *results = _NormProject.apply(options, x, weight(), *conv_arguments(conv))
    for index, (w, rows) in enumerate(zip(weights, heights), start=len(results) - len(weights)):
        if len(w) < rows:
            results[index] = results[index][:, : len(w)]
    return x, results


class _NormProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: _Options, x: Tensor, weight: Tensor, *conv: Any) -> tuple[Tensor, ...]:
        context = options.context
        steps = context.steps
        normed = normalise(x, Conv(*conv) if conv else None, options.eps, context)
        n = normed.matrix
        w = context.cast(weight)

        first, *others = (w.of_rows(start, stop) for start, stop in options.bounds)
        if options.silu:
            z, slope = steps.silu_matmul(n, first, x.dtype, want_slope=options.has_backward)
        else:
            z, slope = steps.matmul(n, first, x.dtype), None
        results, of_follower = options.follower.forward(z, context) if options.follower else ([z], [])
        results += [steps.matmul(n, part, x.dtype) for part in others]

        ctx.save_for_backward(*normed, *context.weight_to_save(w), *conv, slope, *of_follower)
        ctx.options = options
        ctx.conv_size = len(conv)
        return x.view_as(x), *(result.detach() for result in results)  # Autograd would forbid writing to a view.

    @staticmethod
    def backward(ctx: Any, d_residual: Tensor, *d_results: Tensor) -> tuple:
        refuse_differentiated_backward("norm_project")
        options = ctx.options
        context = options.context
        steps = context.steps
        dtype = d_residual.dtype
        saved = iter(ctx.saved_tensors)
        normed = Normed(*islice(saved, len(Normed._fields)))
        w = context.saved_weight(Matrix(*islice(saved, len(Matrix._fields))), options.weight)
        conv = Conv(*islice(saved, ctx.conv_size)) if ctx.conv_size else None
        slope, *of_follower = saved

        if context.is_fp8 or options.silu or options.follower:
            parts = [_joined_gradient(list(d_results), slope, of_follower, options)]
            dn = steps.matmul(parts[0], w.T, dtype)
        else:  # Nothing else needs a pass over these gradients, so each gets its own matmuls where it lies.
            parts = [Matrix(d_result) for d_result in d_results]
            first, *others = (w.rows[start:stop] for start, stop in options.bounds)
            dn = d_results[0] @ first
            for d_result, rows in zip(d_results[1:], others):
                dn.addmm_(d_result, rows)
        dx, d_conv, n = normalise_backward(dn, normed, conv, d_residual, options.eps, context)
        del dn
        d_weights = [steps.matmul(dz.T, n.T, dtype, long_sum=True) for dz in parts]
        return None, dx, torch.cat(d_weights) if len(parts) > 1 else d_weights[0], *d_conv


def _joined_gradient(d_results: list[Tensor], slope: Tensor | None, saved: list[Tensor], options: _Options) -> Matrix:
    """Returns the gradients of all the matmuls' results, before SiLU and the follower, side by side in one operand."""
    context = options.context
    dz = context.gradient((len(d_results[0]), options.bounds[-1][1]), d_results[0])
    first, *others = (dz.of_columns(start, stop) for start, stop in options.bounds)
    count = len(d_results) - len(others)
    if options.follower:
        options.follower.backward(saved, d_results[:count], slope, first, context)
    else:
        context.steps.cast(d_results[0], first, slope=slope, saturated=context.saturated)
    for d_result, part in zip(d_results[count:], others):
        context.steps.cast(d_result, part, saturated=context.saturated)
    return dz
