"""Windowed attention in PyTorch, a block of queries at a time. `attention.py` has the arguments."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

BLOCK = 128  # queries


def blockwise_forward(
    q: Tensor, k: Tensor, v: Tensor, query_bounds: Tensor, key_bounds: Tensor, window: int | None
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and each softmax's logsumexp, `[H, N]`."""
    o = q.new_empty(q.shape)
    q, k, v = _grouped(q, k), _wide(k), _wide(v)
    log_totals = q.new_empty(*q.shape[1:3], len(q))
    for rows, columns, visible in _blocks(query_bounds, key_bounds, window):
        scores = _scores(q[rows], k[columns], visible)
        log_totals[..., rows] = scores.logsumexp(-1)
        o[rows] = torch.einsum("ghij,jgd->ighd", scores.softmax(-1), v[columns]).flatten(1, 2)
    return o, log_totals.flatten(0, 1)


def blockwise_backward(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, query_bounds: Tensor, key_bounds: Tensor, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v."""
    dtype = q.dtype
    do, q, k, v = _grouped(do, k), _grouped(q, k), _wide(k), _wide(v)
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for rows, columns, visible in _blocks(query_bounds, key_bounds, window):
        p = _scores(q[rows], k[columns], visible).softmax(-1)
        dp = torch.einsum("ighd,jgd->ghij", do[rows], v[columns])
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        dq[rows] = torch.einsum("ghij,jgd->ighd", ds, k[columns])
        dk[columns] += torch.einsum("ghij,ighd->jgd", ds, q[rows])
        dv[columns] += torch.einsum("ghij,ighd->jgd", p, do[rows])
    return dq.flatten(1, 2).to(dtype), dk.to(dtype), dv.to(dtype)


def _blocks(query_bounds: Tensor, key_bounds: Tensor, window: int | None) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields each block's queries, the keys that any of them sees, and which sees which."""
    for (start, end), (key_start, key_end) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist())):
        shift = key_end - end  # from a query to its own key
        reach = window or key_end - key_start
        for first in range(start, end, BLOCK):
            rows = slice(first, min(first + BLOCK, end))
            columns = slice(max(key_start, first + shift - reach + 1), rows.stop + shift)
            own_keys = torch.arange(rows.start, rows.stop, device=query_bounds.device) + shift
            distance = own_keys[:, None] - torch.arange(columns.start, columns.stop, device=query_bounds.device)
            yield rows, columns, (distance >= 0) & (distance < reach)


def _scores(q: Tensor, k: Tensor, visible: Tensor) -> Tensor:
    return (torch.einsum("ighd,jgd->ghij", q, k) * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)


def _grouped(q: Tensor, k: Tensor) -> Tensor:
    """Returns `[N, G, H / G, D]`: the query heads by the key head that they share."""
    return _wide(q).unflatten(1, (k.shape[1], -1))


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
