"""Fuses a student's and a teacher's output projections with their KL divergence, to never hold all of their logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import refuse_differentiated_backward, refuse_forward_mode
from .cross_entropy import IGNORE, add_head_gradient, slice_rows


class DistillationLosses(NamedTuple):
    """Means over the tokens whose target is not -100, or 0 if there are none. Only `loss` has a gradient."""

    loss: Tensor
    kl: Tensor
    cross_entropy: Tensor


def linear_kl_divergence(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    targets: Tensor,
    label_weight: float = 0.0,
    backend: str = "auto",
) -> DistillationLosses:
    """Computes `loss = (1 - label_weight) KL(p || q) + label_weight cross_entropy(q, targets)`.

    The student's `q = softmax(x @ weight.T)` comes from x `[N, d]` and a weight `[V, d]`. The teacher's p comes from
    its own two tensors, which get no gradient and may have another width. The two vocabularies may be padded
    differently: the teacher's ids from V on are left out, and those that it lacks have `p = 0`.
    """
    refuse_forward_mode("linear_kl_divergence")
    backend = resolve_backend(backend, x.device, x.dtype)
    teacher = teacher_x.detach(), teacher_weight.detach()[: len(weight)]
    with_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    sums = _SummedLosses.apply(x, weight, *teacher, targets, label_weight, backend, with_gradient)
    count = (targets != IGNORE).sum().clamp(min=1)
    return DistillationLosses(*(total / count for total in sums))


class _SummedLosses(torch.autograd.Function):
    """Computes the gradients in the forward pass, while a slice's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        teacher_x: Tensor,
        teacher_weight: Tensor,
        targets: Tensor,
        label_weight: float,
        backend: str,
        with_gradient: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = slice_rows(weight, backend) // 2  # A slice has the logits of two models.
        wide = torch.promote_types(x.dtype, torch.float32)
        if with_gradient:
            dx, d_weight = x.new_empty(x.shape), torch.zeros_like(weight, dtype=wide)
        losses = x.new_empty((len(x), 2), dtype=wide)
        with torch.autocast(x.device.type, enabled=False):
            for start in range(0, len(x), rows):
                own = slice(start, start + rows)
                logits = x[own] @ weight.T
                losses[own] = _losses(logits, teacher_x[own] @ teacher_weight.T, targets[own], label_weight, backend)
                if with_gradient:
                    torch.mm(logits, weight, out=dx[own])
                    add_head_gradient(d_weight, d_logits=logits, x=x[own])
                del logits  # This frees them before the next slice's are allocated.
        if with_gradient:
            ctx.save_for_backward(dx, d_weight.to(weight.dtype))  # The fp32 sum would outlast the backward pass's peak.
        kl, cross_entropy = (column.sum() for column in losses.unbind(1))
        ctx.mark_non_differentiable(kl, cross_entropy)
        return (1 - label_weight) * kl + label_weight * cross_entropy, kl, cross_entropy

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        refuse_differentiated_backward("linear_kl_divergence")
        d_loss = d_loss.view(1)  # A 0-d factor would first be rounded to the gradients' dtype.
        return *(torch.mul(y, d_loss, out=torch.empty_like(y)) for y in ctx.saved_tensors), *[None] * 6


def _losses(logits: Tensor, teacher_logits: Tensor, targets: Tensor, label_weight: float, backend: str) -> Tensor:
    """Returns each row's KL and cross-entropy as `[rows, 2]`, and replaces the logits by their gradient."""
    if backend == "triton":
        from .kl_divergence_triton import launch

        return launch(logits, teacher_logits, targets.contiguous(), ignore=IGNORE, label_weight=label_weight)
    wide, shared = torch.promote_types(logits.dtype, torch.float32), teacher_logits.shape[1]
    counted = (targets != IGNORE)[:, None].to(wide)
    log_q, log_p = logits.log_softmax(-1, dtype=wide), teacher_logits.log_softmax(-1, dtype=wide)
    p = log_p.exp()
    kl = log_p.sub_(log_q[:, :shared]).mul_(p).sum(-1) * counted[:, 0]
    cross_entropy = torch.nn.functional.nll_loss(log_q, targets, reduction="none")
    gradient = log_q.exp_()
    gradient[:, :shared].sub_(p, alpha=1 - label_weight)
    gradient.scatter_add_(1, targets.clamp(min=0)[:, None], -label_weight * counted)
    logits.copy_(gradient.mul_(counted))
    return torch.stack([kl, cross_entropy], 1)
