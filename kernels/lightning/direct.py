"""Calls the passes in eager mode without a custom op, whose dispatch would cost more CPU time than all launches."""

from typing import Any

import torch
from torch import Tensor

from ..derivatives import needs_dispatcher, refuse_forward_mode
from .op import attention, attention_backward
from .passes import backward, backward_from_context, forward, save_context


def attend(rows: list[Tensor], *options: Any) -> tuple[Tensor, Tensor | None]:
    """Returns the outputs and the final states for inputs `[B, T, H, D]`, with the other arguments of `forward`."""
    if needs_dispatcher(rows[0]):  # A compiler, for example, must see a custom op.
        o, final, _ = attention([x.flatten(0, 1) for x in rows], *options)
        return o.view(*rows[0].shape[:2], *o.shape[1:]), final
    refuse_forward_mode("attention")
    log_decay, initial, *constants = options
    return _Attention.apply(log_decay, initial, constants, *rows)


class _Attention(torch.autograd.Function):
    """Runs the passes under autograd, which tracks no tensors in a list, so q, k and v come unpacked as `rows`."""

    @staticmethod
    def forward(ctx: Any, log_decay: Tensor, initial: Tensor | None, constants: list, *rows: Tensor) -> tuple:
        arguments: Any = ([x.flatten(0, 1) for x in rows], log_decay, initial, *constants)
        o, final, carry = forward(*arguments)
        save_context(ctx, arguments, carry, inputs=rows)
        return o.view(*rows[0].shape[:2], *o.shape[1:]).detach(), final  # autograd would forbid writing to a view

    @staticmethod
    def backward(ctx: Any, do: Tensor | None, d_final: Tensor | None) -> tuple:
        refuse_forward_mode("attention_backward")
        *rows, log_decay, initial, cu_seqlens, carry = ctx.saved_tensors
        saved = (*(x.flatten(0, 1) for x in rows), log_decay, initial, cu_seqlens, carry)
        # Gradients are enabled here only for a second derivative, which the op refuses.
        needs_op = torch.is_grad_enabled() or (do is not None and needs_dispatcher(do))
        do = None if do is None else do.flatten(0, 1)
        run_backward = attention_backward if needs_op else backward
        d_inputs, d_log_decay, d_initial, *_ = backward_from_context(ctx, saved, do, d_final, run_backward)
        return d_log_decay, d_initial, None, *(dx.view(x.shape) for dx, x in zip(d_inputs, rows))
