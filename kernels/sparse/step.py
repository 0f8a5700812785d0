"""Decodes one token of each sequence with sparse attention.

The *cache* is a contiguous `[B, size, 2 G, D]`: the heads of the keys, and then those of the values. The token at
position p lies at p. A row that runs past `size`, as an idle slot may, starts again at 0.
"""

from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op
from .attention import sparse_attention
from .budget import Budget
from .selection import cached_spans


def store_token(cache: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> None:
    """Writes k and v `[B, G, D]` into the cache at `positions`."""
    rows = torch.arange(len(cache), device=cache.device)
    cache[rows, positions % cache.shape[1]] = torch.cat([k, v], 1).to(cache.dtype)


def sparse_step(
    q: Tensor, cache: Tensor, picks: Tensor, positions: Tensor, budget: Budget, backend: str = "auto"
) -> Tensor:
    """Attends as `sparse_attention` does, from q `[B, H, D]` whose own keys are in the cache. It has no gradients."""
    budget.check()
    backend = resolve_backend(backend, q.device, q.dtype)
    return _step(q.detach(), cache, picks, positions, list(budget), backend)


def _empty_result(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


@define_op("sparse_step", fake=_empty_result)
def _step(q: Tensor, cache: Tensor, picks: Tensor, positions: Tensor, budget: list[int], backend: str) -> Tensor:
    if backend == "triton":
        from .step_triton import launch

        return launch(q, cache, picks, positions, Budget(*budget))
    k, v = cache.flatten(0, 1).chunk(2, 1)
    return sparse_attention(q, k, v, picks, *cached_spans(cache, positions), Budget(*budget), backend)
