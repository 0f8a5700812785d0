"""Causal softmax attention within a window, for packed documents and grouped queries.

On a GPU it is PyTorch's FlashAttention-2, which skips the keys outside the window. That is called as `varlen_attn`
calls it, because the arguments of `varlen_attn` for grouped queries differ between the supported releases.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..derivatives import define_op
from .blockwise import blockwise_backward, blockwise_forward

HEAD_MULTIPLE = 8  # of a head's size, on a GPU
MAX_HEAD_SIZE = 256


class Bounds(NamedTuple):
    """Where the documents lie among the queries, or among the keys."""

    cu_seqlens: Tensor  # int32 [documents + 1]
    longest: int  # no document is longer


def window_attention(q: Tensor, k: Tensor, v: Tensor, queries: Bounds, keys: Bounds, window: int | None) -> Tensor:
    """Computes `softmax(q k^T / sqrt(D)) v`, where a query sees the last `window` keys, or all if that is None.

    q is `[N, H, D]`. k and v are `[M, G, D]`, and `H / G` neighbouring query heads share each of theirs. A document may
    have more keys than queries: its last query goes with its last key. Keys past the last document are not read, and
    their gradient is undefined.
    """
    o, _ = _forward(q, k, v, queries.cu_seqlens, keys.cu_seqlens, queries.longest, keys.longest, window)
    return o


def window_step(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attends from one query of each document, `[B, H, D]`, to its keys `[B, W, G, D]` that are `visible`, `[B, W]`."""
    grouped = q.unflatten(1, (k.shape[2], -1))  # the heads that share a key take the place of a row of queries
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):  # these take a mask
        o = F.scaled_dot_product_attention(grouped, k, v, attn_mask=visible[:, None, None])
    return o.flatten(1, 2)


def window_kernel_name(device: torch.device) -> str:
    return "FlashAttention-2 (PyTorch)" if device.type == "cuda" else "Blockwise attention (PyTorch)"


def _on_flash(q: Tensor) -> bool:
    return q.is_cuda


def _flash_options(window: int | None) -> dict[str, Any]:
    """Returns FlashAttention's masking options. A window that ends at the query is causal already."""
    reach = -1 if window is None else window - 1
    return {"dropout_p": 0.0, "is_causal": window is None, "window_size_left": reach, "window_size_right": 0}


def _empty_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.promote_types(q.dtype, torch.float32))


@define_op("window_attention", fake=_empty_results)
def _forward(
    q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor, q_most: int, k_most: int, window: int | None
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and each softmax's logsumexp."""
    if not _on_flash(q):
        return blockwise_forward(q, k, v, q_bounds, k_bounds, window)
    o, log_totals, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, q_bounds, k_bounds, q_most, k_most, return_debug_mask=False, **_flash_options(window)
    )
    return o.contiguous(), log_totals


def _empty_gradients(do: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@define_op("window_attention_backward", fake=_empty_gradients)
def _gradients(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    log_totals: Tensor,
    q_bounds: Tensor,
    k_bounds: Tensor,
    q_most: int,
    k_most: int,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if not _on_flash(q):
        return blockwise_backward(do, q, k, v, q_bounds, k_bounds, window)
    no_dropout = {"rng_state": q.new_zeros(2, dtype=torch.uint64), "unused": q.new_empty(0, dtype=torch.float32)}
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        do.contiguous(), q, k, v, o, log_totals, q_bounds, k_bounds, q_most, k_most,
        **no_dropout, **_flash_options(window),
    )  # fmt: skip
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    q, k, v, q_bounds, k_bounds, *ctx.sizes = inputs
    ctx.save_for_backward(q, k, v, *output, q_bounds, k_bounds)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, do: Tensor, _: Tensor) -> tuple:
    return *_gradients(do, *ctx.saved_tensors, *ctx.sizes), None, None, None, None, None


_forward.register_autograd(_backward, setup_context=_save)
