"""Decodes one token of each sequence with softmax attention, over a KV cache that is a ring buffer.

A *ring* is `[B, size, 2 G, D]`: the heads of the keys, and then those of the values. The token at position p lies at
`p % size`, so a token sees itself and the `size - 1` before it. Keys carry their positions, so their order is free.
"""

from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op
from .attention import window_step


def ring_attention(q: Tensor, k: Tensor, v: Tensor, ring: Tensor, positions: Tensor, backend: str = "auto") -> Tensor:
    """Writes k and v `[B, G, D]` into the ring at `positions`, and attends from q `[B, H, D]`. It has no gradients."""
    return _attend(q, k, v, ring, positions, resolve_backend(backend, q.device, q.dtype))


def fill_ring(ring: Tensor, newest: Tensor, length: int) -> None:
    """Makes a ring hold sequences of that length, from their last tokens `[B, up to size, 2 G, D]`."""
    places = torch.arange(length - newest.shape[1], length, device=ring.device) % ring.shape[1]
    ring.zero_().index_copy_(1, places, newest.to(ring.dtype))


def _empty_result(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


@define_op("ring_attention", fake=_empty_result, mutates=("ring",))
def _attend(q: Tensor, k: Tensor, v: Tensor, ring: Tensor, positions: Tensor, backend: str) -> Tensor:
    if backend == "triton":
        from .ring_triton import launch

        return launch(q, k, v, ring, positions)
    ring[torch.arange(len(ring), device=ring.device), positions % ring.shape[1]] = torch.cat([k, v], 1).to(ring.dtype)
    used = ring[:, : int(positions.max()) + 1] if ring.is_cpu else ring  # a GPU would have to wait for that number
    visible = torch.arange(used.shape[1], device=ring.device) <= positions[:, None]
    keys, values = used.to(q.dtype).chunk(2, 2)
    return window_step(q, keys, values, visible).contiguous()
