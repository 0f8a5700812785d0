"""The whole sublayer of a mixture of experts: its norm, its router, its experts and its sum with the residual stream.

It is a chain of autograd functions. Each returns the normalised tokens n beside its result, and the next one reads that
copy. The gradients of n then arrive as a running sum, which each backward pass extends without a pass of its own.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..derivatives import refuse_differentiated_backward
from ..short_conv.reference import Conv
from ..sublayers.context import Context, Fp8Context, attach_rounded
from ..sublayers.folding import with_gain
from ..sublayers.gated_unit import MATMUL_MULTIPLE
from ..sublayers.matrix import Matrix
from ..sublayers.normed import Normed, conv_arguments, normalise, normalise_backward, with_bounded_conv
from .exchange import add_remote_experts
from .fp8 import Fp8Passes
from .mixture import Glus, Mixture
from .passes import Operands, Passes
from .plan import Plan
from .routing import Routing


def add_mixture(
    x: Tensor,
    mixture: Mixture,
    *,
    gain: Tensor | None = None,
    eps: float,
    recompute: bool,
    context: Context,
    conv: Conv | None = None,
) -> tuple[Tensor, Routing]:
    """Computes `x + mixture(gain * norm(x))`, and returns it with the routing. `conv` follows the norm.

    The router reads the norm in the model's dtype, also in FP8. With `recompute`, the backward pass runs the experts'
    first matmul again.
    """

    def channel_factors() -> Any:
        return conv.taps.new_ones(d, dtype=dtype) if gain is None and conv is not None and context.is_fp8 else gain

    d, dtype = x.shape[1], x.dtype
    bounded_conv, bounded_factors = with_bounded_conv(conv, channel_factors, context)

    def folded(w: Tensor) -> Tensor:
        return with_gain(w.flatten(0, -2), bounded_factors()).view_as(w)

    total, n = _Norm.apply(x, eps, Context(context.backend), *conv_arguments(bounded_conv))
    logits, n = _Logits.apply(n, folded(mixture.deciding_rows()))
    routing, gate = mixture.decide(logits, context.backend)
    experts = _Experts(mixture.silu, folded, bounded_conv, recompute, context)
    rounded = experts.operand(n)
    if mixture.shared is not None:
        total, n = experts.add(total, n, rounded, mixture.shared, torch.zeros_like(gate, dtype=torch.int32), gate)
    if mixture.group is None:
        return experts.add(total, n, rounded, mixture.routed, routing.chosen, routing.weights)[0], routing
    own_experts = partial(experts.of_all_ranks, mixture.routed)
    return add_remote_experts(total, n, routing, own_experts, mixture.group, context.backend), routing


class _Norm(torch.autograd.Function):
    """Passes x through, and returns its norm beside it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float, context: Context, *conv: Any) -> tuple[Tensor, Tensor]:
        normed = normalise(x, Conv(*conv) if conv else None, eps, context)
        ctx.save_for_backward(*normed, *conv)
        ctx.eps, ctx.context = eps, context
        return x.view_as(x), normed.rows

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, dn: Tensor) -> tuple:
        saved = iter(ctx.saved_tensors)
        normed, conv = Normed(*islice(saved, len(Normed._fields))), list(saved)
        dx, d_conv, _ = normalise_backward(dn, normed, Conv(*conv) if conv else None, d_out, ctx.eps, ctx.context)
        return dx, None, None, *d_conv


class _Logits(torch.autograd.Function):
    """Returns `n rows^T` in fp32, padded with columns of zeros to a width that suits cuBLAS, and passes n through."""

    @staticmethod
    def forward(ctx: Any, n: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.count = len(rows)
        rows = F.pad(rows, (0, 0, 0, -len(rows) % MATMUL_MULTIPLE))
        ctx.save_for_backward(n, rows)
        logits = torch.mm(n, rows.T, out_dtype=torch.float32) if n.is_cuda else n.float() @ rows.float().T
        return logits, n.view_as(n)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor, dn: Tensor) -> tuple[Tensor, Tensor]:
        n, rows = ctx.saved_tensors
        d_logits = d_logits.to(n.dtype)
        return dn.addmm_(d_logits, rows), (d_logits.T @ n)[: ctx.count]  # No one else holds the running sum dn.


class _Experts(NamedTuple):
    """How the experts of one sublayer run."""

    silu: bool
    folded: Callable[[Tensor], Tensor]  # multiplies a weight by the factors that n lacks, such as the norm's gain
    conv: Conv | None
    recompute: bool
    context: Context

    def passes(self) -> Passes:
        context = self.context
        if context.saturated is None:
            return Passes(context.backend, self.silu)
        return Fp8Passes(context.backend, self.silu, self.conv, context.saturated)

    def weights_of(self, glus: Glus) -> Glus:
        return Glus(self.folded(glus.up), glus.down).stacked()

    @torch.no_grad()
    def operand(self, n: Tensor) -> Matrix:
        if not self.context.is_fp8:
            return Matrix(n.detach())
        rounded = self.context.activation(n.shape, n, n.shape[1] ** 0.5)
        self.context.steps.cast(n, rounded)
        return rounded

    def add(
        self,
        total: Tensor,
        n: Tensor,
        rounded: Matrix,
        glus: Glus,
        chosen: Tensor,
        weights: Tensor,
        count: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Does the work of `add_experts` on `rounded`, the operand of n, and passes n through."""
        passes, (up, down) = self.passes(), self.weights_of(glus)
        with torch.no_grad():
            plan, operands = passes.plan(chosen, len(up), count), passes.operands(up, down)
            factors, hidden = passes.first_matmul(rounded, operands, plan)
        # A saved copy of the weights would undo ZeRO-3's sharding, so only FP8 keeps one, unless memory is short.
        kept = operands if self.context.is_fp8 and not self.recompute else Operands(Matrix(None), Matrix(None))
        saved = (
            *rounded, *plan, None, kept.up.columns, kept.up.scale, None, kept.down.columns, kept.down.scale,
            kept.lengths, None if self.recompute else factors.rows,
        )  # fmt: skip
        total, n = _Keep.apply(self, glus, saved, total, n, up, down, weights)
        weights, dtype = weights.detach(), n.dtype
        return _Add.apply(total, lambda x: passes.second_matmul(hidden, operands.down, plan, weights, x, dtype)), n

    def of_all_ranks(self, glus: Glus, n: Tensor, chosen: Tensor, weights: Tensor, count: int) -> Tensor:
        """Returns the outputs for tokens from several ranks. Their gradients need not fit this rank's FP8 scale."""
        context = self.context
        if isinstance(context, Fp8Context):
            context = copy.copy(context)
            context.gradient_scale = torch.empty_like(context.gradient_scale)
        y, _ = self._replace(context=context).add(torch.zeros_like(n), n, self.operand(n), glus, chosen, weights, count)
        return context.measuring(y)


class _Keep(torch.autograd.Function):
    """Passes the sum and n through, and implements the backward pass of the experts.

    It comes before the last matmul, because activation checkpointing recomputes only up to the last saved tensor.
    """

    @staticmethod
    def forward(
        ctx: Any,
        experts: _Experts,
        glus: Glus,
        saved: tuple,
        total: Tensor,
        n: Tensor,
        up: Tensor,
        down: Tensor,
        weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*saved, weights)
        ctx.experts, ctx.glus = experts, glus
        ctx.set_materialize_grads(False)
        return total.view_as(total), n.view_as(n)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, dn: Tensor | None) -> tuple:
        refuse_differentiated_backward("add_mixture")
        experts, glus = ctx.experts, ctx.glus
        passes, saved = experts.passes(), iter(ctx.saved_tensors)
        n, plan = Matrix(*islice(saved, 3)), Plan(*islice(saved, 4))
        operands = Operands(Matrix(*islice(saved, 3)), Matrix(*islice(saved, 3)), next(saved))
        factor_rows, weights = saved
        if operands.lengths is None:
            operands = passes.operands(*experts.weights_of(glus))
        factors = passes.first_matmul(n, operands, plan)[0] if factor_rows is None else n._replace(rows=factor_rows)

        dy = experts.context.cast_gradient(d_out)
        if experts.context.is_fp8:  # The shared expert gets the same gradient next.
            attach_rounded(d_out, dy)
        return None, None, None, d_out, *passes.backward(dy, n, operands, plan, weights, factors, dn, d_out.dtype)


class _Add(torch.autograd.Function):
    """Runs a function that adds the experts' outputs to the sum. It hands the gradient to `_Keep` unchanged."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
        return add(total)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return d_out, None
