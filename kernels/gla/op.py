"""The passes of gated linear attention as a pair of ops. The backward pass computes the states again."""

from typing import Any

import torch
from torch import Tensor

from ..checks import check_values
from ..derivatives import define_op
from .chunked import backward as torch_backward
from .chunked import forward as torch_forward
from .levels import CHUNKS, operand_dtype


def _empty_results(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, initial: Any, cu_seqlens: Tensor, scale: float, backend: str, *_: Any
) -> tuple:
    documents = cu_seqlens.shape[0] - 1
    final = v.new_empty(documents, *k.shape[1:], v.shape[2], dtype=torch.promote_types(q.dtype, torch.float32))
    scores = q.new_empty(*q.shape[:2], CHUNKS[backend], dtype=operand_dtype(q.dtype))
    return v.new_empty(v.shape), final, scores


@define_op("channel_attention", fake=_empty_results)
def channel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs, the final states and the chunks' scores, for tokens `[N, H, D]` and a decay of k's shape."""
    check_values(log_decay, cu_seqlens, total=len(q))
    initial = None if initial is None else initial.contiguous()
    if backend == "triton":
        from .launcher import forward

        return forward(q, k, v, log_decay, initial, cu_seqlens, scale)
    with torch.autocast(q.device.type, enabled=False):
        return torch_forward(q, k, v, log_decay, initial, cu_seqlens, scale)


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    _, d_initial, _ = _empty_results(*arguments)
    return [*(x.new_empty(x.shape) for x in arguments[:4]), d_initial]


@define_op("channel_attention_backward", fake=_empty_gradients)
def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor,
    scale: float,
    backend: str,
    scores: Tensor,
    do: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    initial, d_final = (None if x is None else x.contiguous() for x in (initial, d_final))
    if backend == "triton":
        from .launcher import backward

        return backward(q, k, v, log_decay, initial, cu_seqlens, scale, scores, do, d_final)
    with torch.autocast(q.device.type, enabled=False):
        return torch_backward(q, k, v, log_decay, initial, cu_seqlens, scale, scores, do, d_final)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.backend = inputs
    _, _, scores = output
    ctx.save_for_backward(*tensors, scores)
    ctx.mark_non_differentiable(scores)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, do: Tensor | None, d_final: Tensor | None, d_scores: None) -> tuple:
    *tensors, scores = ctx.saved_tensors
    _, _, v, _, initial, _ = tensors
    do = torch.zeros_like(v) if do is None else do
    *gradients, d_initial = _gradients(*tensors, ctx.scale, ctx.backend, scores, do, d_final)
    return *gradients, None if initial is None else d_initial, None, None, None


channel_attention.register_autograd(_backward, setup_context=_save)
