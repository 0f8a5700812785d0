"""Causal softmax attention over a recent window and picked far blocks, for packed documents and grouped queries."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op
from ..window.blockwise import Tile, tiles_between
from ..window.blockwise import backward as torch_backward
from ..window.blockwise import forward as torch_forward
from .budget import Budget, block_numbers


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, picks: Tensor, start: Tensor, stop: Tensor, budget: Budget, backend: str = "auto"
) -> Tensor:
    """Computes `softmax(q k^T / sqrt(D)) v`, where a query sees its window and the far blocks that it picked.

    Args:
        q: `[N, H, D]`, as is the result.
        k, v: `[M, G, D]`, all finite. Each head serves `H / G` neighbouring query heads.
        picks: int32 `[N, H, budget.picks]`: distinct blocks, counted from the start of the query's document. Any number
            that is no far block of the query, such as -1, picks nothing.
        start, stop: int32 `[N]`. The document of query i begins at key `start[i]`, and its own key is `stop[i] - 1`.
            Neither may decrease. `window.attention.key_spans` computes them for packed documents.
    """
    budget.check()
    if picks.shape != (*q.shape[:2], budget.picks) or picks.dtype != torch.int32:
        raise ValueError(f"picks must be int32 {[*q.shape[:2], budget.picks]}, not {picks.dtype} {list(picks.shape)}")
    picks = torch.where(picks < budget.far_blocks(stop - start)[:, None, None], picks, -1)
    return _forward(q, k, v, picks, start, stop, list(budget), resolve_backend(backend, q.device, q.dtype))[0]


def _picked_tiles(picks: Tensor, start: Tensor, stop: Tensor, budget: Budget, key_heads: int) -> Iterator[Tile]:
    """Yields the masks of the PyTorch path, which scores all earlier keys and hides those that were not picked."""
    counts = budget.far_blocks(stop - start)
    for rows, columns, causal in tiles_between(start, stop):
        keys = torch.arange(columns.start, columns.stop, device=start.device)
        blocks = ((keys - start[rows, None]) // budget.block).clamp(min=0)
        chosen = picks[rows].transpose(0, 1).long()
        spare = int(blocks.max()) + 1
        picked = causal.new_zeros(*chosen.shape[:2], spare + 1).scatter_(2, chosen.where(chosen >= 0, spare), True)
        visible = picked.gather(2, blocks.expand(len(chosen), -1, -1)) | (blocks >= counts[rows, None])
        yield rows, columns, (visible & causal).unflatten(0, (key_heads, -1))


def _empty_results(q: Tensor, k: Tensor, _v: Tensor, picks: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, budget, backend = others
    (N, H, _D), (M, G, _D) = q.shape, k.shape
    table = picks.numel() // G + block_numbers(M, Budget(*budget)) + 1 if backend == "triton" else 0
    lse = q.new_empty(H, N, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(q.shape), lse, picks.new_empty(G, table)


@define_op("sparse_attention", fake=_empty_results)
def _forward(
    q: Tensor, k: Tensor, v: Tensor, picks: Tensor, start: Tensor, stop: Tensor, budget: list[int], backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs and, for the backward pass in Triton, the log-sum-exp and the sorted pairs."""
    if backend == "torch" or not len(q):
        o, lse = torch_forward(q, k, v, _picked_tiles(picks, start, stop, Budget(*budget), k.shape[1]))
        return o, lse, _empty_results(q, k, v, picks, budget, backend)[2]
    from .attention_triton import forward

    return forward(q, k, v, picks, start, stop, Budget(*budget))


def _empty_gradients(do: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@define_op("sparse_attention_backward", fake=_empty_gradients)
def _gradients(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    table: Tensor,
    picks: Tensor,
    start: Tensor,
    stop: Tensor,
    budget: list[int],
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    if backend == "torch" or not len(q):
        return torch_backward(do, None, q, k, v, _picked_tiles(picks, start, stop, Budget(*budget), k.shape[1]))
    from .attention_triton import backward

    return backward(do, q, k, v, o, lse, table, picks, start, stop, Budget(*budget))


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    q, k, v, picks, start, stop, ctx.budget, ctx.backend = inputs
    ctx.save_for_backward(q, k, v, *output, picks, start, stop)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, do: Tensor, *_: Any) -> tuple:
    return *_gradients(do, *ctx.saved_tensors, ctx.budget, ctx.backend), None, None, None, None, None


_forward.register_autograd(_backward, setup_context=_save)
