"""Causal softmax attention within a window, for packed documents and grouped queries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..backend import resolve_backend
from ..derivatives import define_op
from .blockwise import backward as torch_backward
from .blockwise import forward as torch_forward
from .blockwise import tiles_between

MAX_HEAD_SIZE = 256  # of the Triton kernels


def window_attention(
    q: Tensor, k: Tensor, v: Tensor, query_bounds: Tensor, key_bounds: Tensor, window: int | None, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Computes `softmax(q k^T / sqrt(D)) v`, where a query sees the last `window` keys, or all if that is None.

    Args:
        q: `[N, H, D]`.
        k, v: `[M, G, D]`. Each head serves `H / G` neighbouring query heads.
        query_bounds, key_bounds: int32 `[documents + 1]`. A document may have more keys than queries, and its last
            query goes with its last key. Keys past the last document must be finite, and are ignored.

    Returns:
        The outputs `[N, H, D]`, and the log-sum-exp of each query's scores, `[H, N]`. Both are differentiable, so the
        result can be merged with attention over other keys.
    """
    start, stop = key_spans(query_bounds, key_bounds, total=len(q))
    if window is not None:
        start = torch.maximum(start, stop - window)
    return _forward(q, k, v, start, stop, resolve_backend(backend, q.device, q.dtype))


def key_spans(query_bounds: Tensor, key_bounds: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Returns, for each of the `total` queries, the first key of its document and the key after its own."""
    queries = torch.arange(total, dtype=torch.int32, device=query_bounds.device)
    documents = torch.searchsorted(query_bounds, queries, right=True)  # This is the index of the document's end.
    return key_bounds[documents - 1], queries + 1 + (key_bounds - query_bounds)[documents]


def window_step(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attends from one query of each document, `[B, H, D]`, to its keys `[B, W, G, D]` that are `visible`, `[B, W]`."""
    grouped = q.unflatten(1, (k.shape[2], -1))  # the heads that share a key take the place of a row of queries
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):  # these take a mask
        o = F.scaled_dot_product_attention(grouped, k, v, attn_mask=visible[:, None, None])
    return o.flatten(1, 2)


def _empty_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.promote_types(q.dtype, torch.float32))


@define_op("window_attention", fake=_empty_results)
def _forward(q: Tensor, k: Tensor, v: Tensor, start: Tensor, stop: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Attends from query i to the keys from `start[i]` up to `stop[i]`."""
    if backend == "torch" or not len(q):
        return torch_forward(q, k, v, tiles_between(start, stop))
    from .attention_triton import forward

    return forward(q, k, v, start, stop)


def _empty_gradients(do: Tensor, d_lse: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@define_op("window_attention_backward", fake=_empty_gradients)
def _gradients(
    do: Tensor,
    d_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    start: Tensor,
    stop: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    if backend == "torch" or not len(q):
        return torch_backward(do, d_lse, q, k, v, tiles_between(start, stop))
    from .attention_triton import backward

    dq, dk, dv, _ = backward(do, d_lse, q, k, v, o, lse, start, stop)
    return dq, dk, dv


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    q, k, v, start, stop, ctx.backend = inputs
    ctx.save_for_backward(q, k, v, *output, start, stop)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, do: Tensor | None, d_lse: Tensor | None) -> tuple:
    saved = ctx.saved_tensors
    return *_gradients(torch.zeros_like(saved[0]) if do is None else do, d_lse, *saved, ctx.backend), None, None, None


_forward.register_autograd(_backward, setup_context=_save)
