"""The norm and the first matmuls of a sublayer."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..derivatives import refuse_differentiated_backward
from ..gpu import tile_count
from ..handover import offer_slot
from ..short_conv.reference import Conv
from .context import Context, Weight
from .folding import with_gain
from .followers import Follower
from .joined import JoinedGradient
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
    gradient: JoinedGradient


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
        folded = [with_gain(w, gain) for w in weights]  # Autograd would save a stacked copy.
        padded = [w if len(w) == rows else F.pad(w, (0, 0, 0, rows - len(w))) for w, rows in zip(folded, heights)]
        return torch.cat(padded) if len(padded) > 1 else padded[0]

    conv, weight = with_bounded_conv(conv, stacked, context)
    bounds = list(pairwise(accumulate(heights, initial=0)))
    gradient = JoinedGradient(x, bounds, context)
    options = _Options(stacked, bounds, eps, silu, follower, context, torch.is_grad_enabled(), gradient)
    x, *results = _NormProject.apply(options, x, weight(), *conv_arguments(conv))
    for index, (w, rows) in enumerate(zip(weights, heights)):
        place = index - len(weights)  # A follower may have put several results in place of the first.
        if len(w) < rows:
            results[place] = results[place][:, : len(w)]
        elif index > 0 or not (silu or follower):
            offer_slot(results[place], partial(gradient.open_slot, index))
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
        ctx.likes = [(result.shape, result.dtype) for result in (x, *results)]
        ctx.set_materialize_grads(False)
        return x.view_as(x), *(result.detach() for result in results)  # Autograd would forbid writing to a view.

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        refuse_differentiated_backward("norm_project")
        options = ctx.options
        context = options.context
        steps = context.steps
        saved = iter(ctx.saved_tensors)
        normed = Normed(*islice(saved, len(Normed._fields)))
        w = context.saved_weight(Matrix(*islice(saved, len(Matrix._fields))), options.weight)
        conv = Conv(*islice(saved, ctx.conv_size)) if ctx.conv_size else None
        slope, *of_follower = saved
        in_slots = {len(gradients) - len(options.bounds) + index for index in options.gradient.opened}
        d_residual, *d_results = (
            given if given is not None or place in in_slots else normed.inverse_rms.new_zeros(shape, dtype=dtype)
            for place, (given, (shape, dtype)) in enumerate(zip(gradients, ctx.likes))
        )
        dtype = d_residual.dtype

        if context.is_fp8 or options.silu or options.follower or in_slots:
            parts = [_joined_gradient(d_results, slope, of_follower, options)]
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
    dz = options.gradient
    count = len(d_results) - len(options.bounds) + 1
    if options.follower:
        options.follower.backward(saved, d_results[:count], slope, dz.part(0), options.context)
    else:
        dz.add(0, d_results[0], slope)
    for index, d_result in enumerate(d_results[count:], start=1):
        dz.add(index, d_result)
    return dz.take()
