"""The norm and the first matmuls of a sublayer."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..derivatives import refuse_differentiated_backward
from ..short_conv.reference import Conv
from .context import Context
from .matrix import E5M2, WIDTH_MULTIPLE, Fp8, empty
from .normed import Normed, conv_arguments, normalise, normalise_backward, with_unit_taps


def norm_project(
    x: Tensor, weights: Sequence[Tensor], *, eps: float, silu: bool, context: Context, conv: Conv | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Computes `norm(x) W^T` for each weight, the first through SiLU if asked. `conv` follows the norm, if it is given.

    It also returns x. If the caller continues with that, the norm's kernel adds up the two gradients of x.
    """
    padded = [F.pad(w, (0, 0, 0, -len(w) % WIDTH_MULTIPLE)) if len(w) % WIDTH_MULTIPLE else w for w in weights]
    bounds = list(pairwise(accumulate(map(len, padded), initial=0)))
    joined = torch.cat(padded) if len(padded) > 1 else padded[0]
    if conv is not None:
        conv, joined = with_unit_taps(conv, joined)
    x, *results = _NormProject.apply(x, joined, bounds, eps, silu, context, *conv_arguments(conv))
    return x, [z if z.shape[1] == len(w) else z[:, : len(w)] for z, w in zip(results, weights)]


class _NormProject(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bounds: list[tuple[int, int]],
        eps: float,
        silu: bool,
        context: Context,
        *conv: Any,
    ) -> tuple[Tensor, ...]:
        steps = context.steps
        normed = normalise(x, Conv(*conv) if conv else None, eps, context)
        n = normed.matrix
        w = context.cast(weight)

        parts = [w.of_rows(start, stop) for start, stop in bounds]
        first, slope = steps.silu_matmul(n, parts[0], x.dtype) if silu else (steps.matmul(n, parts[0], x.dtype), None)
        others = [steps.matmul(n, part, x.dtype) for part in parts[1:]]

        ctx.save_for_backward(*normed, w.columns, w.scale, slope, *conv)
        ctx.eps = eps
        ctx.bounds = bounds
        ctx.context = context
        return x.view_as(x), first, *others

    @staticmethod
    def backward(ctx: Any, d_residual: Tensor, *d_results: Tensor) -> tuple:
        refuse_differentiated_backward("norm_project")
        n_rows, inverse_rms, unmixed_rows, w_columns, w_scale, slope, *conv = ctx.saved_tensors
        context = ctx.context
        steps = context.steps
        normed = Normed(n_rows, inverse_rms, unmixed_rows)
        w = Fp8(None, w_columns, w_scale)

        dz = empty((len(n_rows), ctx.bounds[-1][1]), E5M2, context.gradient_scale)  # all the results' side by side
        for (start, stop), d_result in zip(ctx.bounds, d_results):
            own_slope = slope if start == 0 else None
            steps.cast(d_result, dz.of_columns(start, stop), slope=own_slope, saturated=context.saturated)
        d_weight = steps.matmul(dz.T, context.with_columns(normed.matrix).T, d_residual.dtype, long_sum=True)
        dn = steps.matmul(dz, w.T, d_residual.dtype)
        del dz
        dx, d_conv = normalise_backward(dn, normed, Conv(*conv) if conv else None, d_residual, ctx.eps, context)
        return dx, d_weight, None, None, None, None, *d_conv
