"""Fuses the output projection with its cross-entropy, a slice of tokens at a time, to never hold all the logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import refuse_differentiated_backward, refuse_forward_mode
from .target_scores import target_scores

IGNORE = -100
SLICE_BYTES = 2**30  # of logits
ROW_MULTIPLE = 128  # so that a slice fills whole tiles of the matmuls

Passes = Callable[[Tensor, Tensor, Tensor], tuple[list[Tensor], Tensor]]


def linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, backend: str = "auto", z_loss: float = 0.0
) -> Tensor:
    """Computes `F.cross_entropy(x @ weight.T, targets)` for x `[N, d]`, or 0 if every target is the ignored -100.

    The gradients, but not the value, also have the mean of `z_loss * logsumexp(logits) ** 2` over the targets.
    """
    backend = resolve_backend(backend, x.device, x.dtype)
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        refuse_forward_mode("linear_cross_entropy")
        passes = partial(_passes, targets=targets, backend=backend, z_loss=z_loss)
        total = SummedLoss.apply(x, weight, passes, "linear_cross_entropy")
    else:  # not under no_grad, because torch.vmap hides that a tensor requires a gradient
        total = _token_losses(x, weight, targets, backend).sum()
    return total / (targets != IGNORE).sum().clamp(min=1)


@torch.no_grad()
def token_losses(x: Tensor, weight: Tensor, targets: Tensor, backend: str = "auto") -> Tensor:
    """Returns each token's loss `[N]`, without gradients. The Triton kernel keeps no logits in memory."""
    if resolve_backend(backend, x.device, x.dtype) == "triton":
        return torch.where(targets == IGNORE, 0.0, -target_scores(x, weight, targets, "triton").logprobs)
    return _token_losses(x, weight, targets, "torch")


def _token_losses(x: Tensor, weight: Tensor, targets: Tensor, backend: str) -> Tensor:
    rows = slice_rows(weight, backend)
    losses = [
        _losses(x_slice @ weight.T, target_slice, with_gradient=False, backend=backend)
        for x_slice, target_slice in zip(x.split(rows), targets.split(rows))
    ]
    return torch.cat(losses)


class SummedLoss(torch.autograd.Function):
    """Sums the tokens' losses, and computes the gradients in the forward pass, while a slice's logits are at hand.

    `passes(x, weight, dx)` writes the gradient of x into dx, and returns each slice's losses and the weight's gradient.
    `name` is that of the calling function, for error messages.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, passes: Passes, name: str) -> Tensor:
        dx = x.new_empty(x.shape)
        losses, d_weight = passes(x, weight, dx)
        ctx.save_for_backward(dx, d_weight)
        ctx.op_name = name
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, Tensor, None, None]:
        refuse_differentiated_backward(ctx.op_name)
        dx, d_weight = ctx.saved_tensors
        d_loss = d_loss.view(1)  # A 0-d factor would first be rounded to the dtype of dx.
        scaled_dx = torch.mul(dx, d_loss, out=torch.empty_like(dx))
        scaled_d_weight = torch.mul(d_weight, d_loss, out=torch.empty_like(d_weight, dtype=dx.dtype))
        return scaled_dx, scaled_d_weight, None, None


def _passes(
    x: Tensor, weight: Tensor, dx: Tensor, targets: Tensor, backend: str, z_loss: float
) -> tuple[list[Tensor], Tensor]:
    rows = slice_rows(weight, backend)
    d_weight = torch.zeros_like(weight, dtype=torch.promote_types(x.dtype, torch.float32))
    losses = []
    with torch.autocast(x.device.type, enabled=False):
        for x_slice, dx_slice, target_slice in zip(x.split(rows), dx.split(rows), targets.split(rows)):
            logits = x_slice @ weight.T
            losses.append(_losses(logits, target_slice, with_gradient=True, backend=backend, z_loss=z_loss))
            d_logits = logits  # overwritten by now
            torch.mm(d_logits, weight, out=dx_slice)
            add_head_gradient(d_weight, d_logits, x_slice)
            del logits, d_logits  # This frees them before the next slice's are allocated.
    return losses, d_weight


def add_head_gradient(d_weight: Tensor, d_logits: Tensor, x: Tensor) -> None:
    """Adds a slice's `d_logits.T @ x` to the weight's gradient, which may have a wider dtype."""
    if x.is_cuda and x.dtype != d_weight.dtype:
        torch.addmm(d_weight, d_logits.T, x, out_dtype=d_weight.dtype, out=d_weight)
    else:
        d_weight.addmm_(d_logits.T.to(d_weight.dtype), x.to(d_weight.dtype))


def slice_rows(weight: Tensor, backend: str) -> int:
    """Returns how many tokens' logits fit in SLICE_BYTES."""
    bytes_per_logit = weight.element_size() if backend == "triton" else 16  # PyTorch makes fp32 copies
    rows = SLICE_BYTES // (len(weight) * bytes_per_logit)
    return max(1, rows // ROW_MULTIPLE) * ROW_MULTIPLE


def _losses(logits: Tensor, targets: Tensor, with_gradient: bool, backend: str, z_loss: float = 0.0) -> Tensor:
    """Returns each row's loss. `with_gradient` stores `(1 + 2 z_loss logsumexp) softmax - one_hot` in the logits."""
    if backend == "triton":
        from .cross_entropy_triton import launch

        refuse_forward_mode("linear_cross_entropy")
        return launch(logits, targets.contiguous(), ignore=IGNORE, with_gradient=with_gradient, z_loss=z_loss)
    log_p = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    losses = torch.nn.functional.nll_loss(log_p, targets, reduction="none")
    if with_gradient:
        counted = (targets != IGNORE)[:, None].to(log_p.dtype)
        gradient = log_p.exp_().mul_(counted)
        if z_loss:
            gradient.mul_(1 + 2 * z_loss * logits.to(log_p.dtype).logsumexp(-1, keepdim=True))
        gradient.scatter_add_(1, targets.clamp(min=0)[:, None], -counted)
        logits.copy_(gradient)
    return losses
