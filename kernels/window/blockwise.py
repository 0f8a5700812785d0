"""Masked attention in PyTorch, a tile of queries at a time. `attention.py` has the arguments."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

BLOCK = 128  # queries
# Some queries, the keys that any of them sees, and which sees which: a mask that broadcasts to `[G, H / G, i, j]`.
Tile = tuple[slice, slice, Tensor]


def forward(q: Tensor, k: Tensor, v: Tensor, tiles: Iterable[Tile]) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the log-sum-exp."""
    o = q.new_empty(q.shape)
    q, k, v = _grouped(q, k), _wide(k), _wide(v)
    lse = q.new_empty(*q.shape[1:3], len(q))
    for rows, columns, visible in tiles:
        scores = _scores(q[rows], k[columns], visible)
        lse[..., rows] = scores.logsumexp(-1)
        o[rows] = torch.einsum("ghij,jgd->ighd", scores.softmax(-1), v[columns]).flatten(1, 2)
    return o, lse.flatten(0, 1)


def backward(
    do: Tensor, d_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, tiles: Iterable[Tile]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v."""
    dtype = q.dtype
    do, q, k, v = _grouped(do, k), _grouped(q, k), _wide(k), _wide(v)
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for rows, columns, visible in tiles:
        p = _scores(q[rows], k[columns], visible).softmax(-1)
        dp = torch.einsum("ighd,jgd->ghij", do[rows], v[columns])
        delta = (p * dp).sum(-1, keepdim=True)
        if d_lse is not None:
            delta -= d_lse[:, rows].reshape(delta.shape)
        ds = p * (dp - delta) * q.shape[-1] ** -0.5
        dq[rows] = torch.einsum("ghij,jgd->ighd", ds, k[columns])
        dk[columns] += torch.einsum("ghij,ighd->jgd", ds, q[rows])
        dv[columns] += torch.einsum("ghij,ighd->jgd", p, do[rows])
    return dq.flatten(1, 2).to(dtype), dk.to(dtype), dv.to(dtype)


def tiles_between(start: Tensor, stop: Tensor) -> Iterator[Tile]:
    """Yields the tiles in which query i sees the keys from `start[i]` up to `stop[i]`."""
    for first in range(0, len(start), BLOCK):
        rows = slice(first, first + BLOCK)
        columns = slice(int(start[first]), int(stop[rows][-1]))
        keys = torch.arange(columns.start, columns.stop, device=start.device)
        yield rows, columns, (keys >= start[rows, None]) & (keys < stop[rows, None])


def _scores(q: Tensor, k: Tensor, visible: Tensor) -> Tensor:
    return (torch.einsum("ighd,jgd->ghij", q, k) * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)


def _grouped(q: Tensor, k: Tensor) -> Tensor:
    """Returns `[N, G, H / G, D]`: the query heads by the key head that they share."""
    return _wide(q).unflatten(1, (k.shape[1], -1))


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
