"""Lightning Attention-1, the baseline. It computes `lightning_attention` with `Q K^T` first: the paper's left product.

`O = ((Q K^T) * M) V` over each whole document, so its time is quadratic in the length. It has no state.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..checks import check_decay, check_qkv, document_bounds
from ..derivatives import define_op, refuse_gradient
from ..lightning.chunked import LOG_ZERO

TILE = 256  # queries at a time, in PyTorch


def quadratic_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, cu_seqlens: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Returns the outputs `[B, T, H, V]`, for the arguments of `lightning_attention`."""
    check_qkv(q, k, v)
    check_decay(log_decay, q)
    if log_decay.ndim != 1 or log_decay.requires_grad:
        raise ValueError("Lightning Attention-1 takes only a fixed decay per head. Use lightning_attention.")
    backend = resolve_backend(backend, q.device, q.dtype)
    cu_seqlens = document_bounds(q, cu_seqlens)
    Q, K, V = (x.flatten(0, 1) for x in (q, k, v))
    return left_product(Q, K, V, log_decay.float(), cu_seqlens, reverse=False, backend=backend).view(v.shape)


def _empty_output(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape)


@define_op("left_product", fake=_empty_output)
def left_product(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, cu_seqlens: Tensor, reverse: bool, backend: str
) -> Tensor:
    """Computes `o_i = sum_j a^|i - j| (q_i . k_j) v_j` over the j <= i of a document, or with `reverse` j >= i."""
    total = len(q)
    bounds = total - cu_seqlens.flip(0) if reverse else cu_seqlens.contiguous()
    tokens = torch.arange(total, dtype=bounds.dtype, device=q.device)
    first = bounds[torch.searchsorted(bounds, tokens, right=True) - 1]  # of each token's document
    if backend == "triton":
        from .quadratic_triton import launch

        return launch(q, k, v, log_decay.contiguous(), first, reverse)
    with torch.autocast(q.device.type, enabled=False):
        if reverse:
            return _torch_product(q.flip(0), k.flip(0), v.flip(0), log_decay, first).flip(0)
        return _torch_product(q, k, v, log_decay, first)


def _torch_product(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, first: Tensor) -> Tensor:
    o = v.new_empty(v.shape)
    wide = torch.promote_types(q.dtype, torch.float32)
    g = log_decay.to(wide).clamp(min=LOG_ZERO)[:, None, None]
    Q, K, V = (x.to(wide).transpose(0, 1) for x in (q, k, v))
    tokens = torch.arange(len(q), device=q.device)
    for start in range(0, len(q), TILE):
        rows = slice(start, start + TILE)
        columns = slice(int(first[start]), start + TILE)
        gap = tokens[rows, None] - tokens[columns]
        visible = (gap >= 0) & (tokens[columns] >= first[rows, None])
        M = (g * gap.clamp(min=0)).exp() * visible
        o[rows] = ((Q[:, rows] @ K[:, columns].mT * M) @ V[:, columns]).transpose(0, 1)
    return o


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    q, k, v, log_decay, cu_seqlens, reverse, backend = inputs
    refuse_gradient("log_decay", log_decay)
    ctx.save_for_backward(q, k, v, log_decay, cu_seqlens)
    ctx.reverse = reverse
    ctx.backend = backend


def _backward(ctx: Any, do: Tensor) -> tuple:
    """Computes each gradient as the same left product, with other tensors in the roles of q, k and v."""
    q, k, v, log_decay, cu_seqlens = ctx.saved_tensors
    product = functools.partial(left_product, log_decay=log_decay, cu_seqlens=cu_seqlens, backend=ctx.backend)
    dq = product(q=do, k=v, v=k, reverse=ctx.reverse)
    dk = product(q=v, k=do, v=q, reverse=not ctx.reverse)
    dv = product(q=k, k=q, v=do, reverse=not ctx.reverse)
    return dq, dk, dv, None, None, None, None


left_product.register_autograd(_backward, setup_context=_save)
