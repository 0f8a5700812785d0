"""The passes of `passes.py` as a pair of `torch.library` ops, which `torch.compile` keeps whole.

Autograd calls `differentiate`, which calls the op `attention_backward`. An op cannot return None, so a result that was
not asked for is an empty tensor.
"""

from typing import Any

from torch import Tensor

from ..derivatives import define_op
from .passes import backward, backward_from_context, forward, save_context, split_qkv
from .settings import span_count


def _empty_results(
    inputs: list[Tensor],
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    want_final: bool,
    backend: str,
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    _, k, v = split_qkv(inputs)
    _, H, K = k.shape
    V = v.shape[2]
    final_shape = (cu_seqlens.shape[0] - 1, H, K, V) if want_final else (0,)
    carry_shape = (span_count(int(H), k.device), H, K, V) if backend == "triton" else (0,)
    return v.new_empty(v.shape), log_decay.new_empty(final_shape), log_decay.new_empty(carry_shape)


@define_op("attention", fake=_empty_results)
def attention(
    inputs: list[Tensor],
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    want_final: bool,
    backend: str,
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs, the final states, and the states carried between spans."""
    o, final, carry = forward(inputs, log_decay, initial, cu_seqlens, scale, want_final, backend, silu)
    return o, _or_empty(final, like=log_decay), carry


def save_for_backward(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    """Keeps what `differentiate` needs from a call of `attention`."""
    _, _, carry = output
    ctx.mark_non_differentiable(carry)
    save_context(ctx, inputs, carry, inputs=inputs[0])


def differentiate(ctx: Any, do: Tensor | None, d_final: Tensor | None, d_carry: None) -> tuple:
    """Returns the gradient of each argument of `attention`, from those of its results."""
    return backward_from_context(ctx, ctx.saved_tensors, do, d_final, attention_backward)


attention.register_autograd(differentiate, setup_context=save_for_backward)


def _empty_gradients(inputs: list[Tensor], log_decay: Tensor, initial: Tensor | None, *_: Any) -> list[Tensor]:
    d_inputs = [x.new_empty(x.shape) for x in inputs]
    d_log_decay = log_decay.new_empty(log_decay.shape if log_decay.ndim == 2 else (0,))
    d_initial = log_decay.new_empty((0,) if initial is None else initial.shape)
    return [*d_inputs, d_log_decay, d_initial]


@define_op("attention_backward", fake=_empty_gradients)
def attention_backward(
    inputs: list[Tensor],
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    carry: Tensor,
    do: Tensor,
    d_final: Tensor | None,
    scale: float,
    backend: str,
    silu: bool,
) -> list[Tensor]:
    """Returns the gradients of each of `inputs`, of `log_decay` and of `initial`."""
    found = backward(inputs, log_decay, initial, cu_seqlens, carry, do, d_final, scale, backend, silu)
    return [_or_empty(gradient, like=log_decay) for gradient in found]


def _or_empty(x: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if x is None else x
