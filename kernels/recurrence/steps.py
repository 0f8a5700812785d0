"""Turns the few numbers that a token gives each head into Mamba-2's step and decay, and the delta rule's beta.

The tensors are small, so in PyTorch the time goes into launching some thirty kernels. Triton takes one each way.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op


def decay_and_strength(
    controls: Tensor, step_bias: Tensor, log_rate: Tensor, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Returns the log decay `-exp(log_rate) step`, and how strongly each token writes, as `[N, H]` in fp32 or more.

    The last H of the `controls` give `step = softplus(control + step_bias)`. If H more come before them, the strength
    is their sigmoid, and otherwise it is the step.

    The recurrences refuse NaN as a decay or as beta, so there it becomes 0. A NaN from an earlier layer still reaches
    the loss through v, and so makes the run skip its update.
    """
    if resolve_backend(backend, controls.device, controls.dtype) == "triton":
        log_decay, strength = _forward(controls, step_bias, log_rate)
        return log_decay, strength
    *for_beta, for_step = controls.to(torch.promote_types(controls.dtype, torch.float32)).split(len(log_rate), 1)
    step = F.softplus(for_step + step_bias)
    log_decay = -log_rate.to(step.dtype).exp() * step
    return log_decay.nan_to_num(), for_beta[0].sigmoid().nan_to_num() if for_beta else step


def _empty_results(controls: Tensor, step_bias: Tensor, log_rate: Tensor) -> list[Tensor]:
    return [controls.new_empty((controls.shape[0], len(log_rate)), dtype=torch.float32) for _ in range(2)]


@define_op("decay_and_strength", fake=_empty_results)
def _forward(controls: Tensor, step_bias: Tensor, log_rate: Tensor) -> list[Tensor]:
    from .steps_triton import forward

    log_decay, strength = _empty_results(controls, step_bias, log_rate)
    forward(controls, step_bias, log_rate, log_decay, strength)
    return [log_decay, strength]


def _empty_gradients(controls: Tensor, step_bias: Tensor, *_: Any) -> list[Tensor]:
    return [controls.new_empty(controls.shape), step_bias.new_empty(2, len(step_bias))]


@define_op("decay_and_strength_backward", fake=_empty_gradients)
def _gradients(
    controls: Tensor, step_bias: Tensor, log_rate: Tensor, d_log_decay: Tensor, d_strength: Tensor
) -> list[Tensor]:
    """Returns the gradient of the controls, and those of `step_bias` and `log_rate` as the rows of one tensor."""
    from .steps_triton import backward

    return backward(controls, step_bias, log_rate, d_log_decay, d_strength)


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, d_results: list[Tensor]) -> tuple:
    d_controls, d_weights = _gradients(*ctx.saved_tensors, *d_results)
    return d_controls, *d_weights.unbind()


_forward.register_autograd(_backward, setup_context=_save)
