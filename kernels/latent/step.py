"""Latent attention for one token of each sequence: all heads read one cached vector as their key and their value."""

from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op

MAX_LATENT_RANK = 1024  # of the Triton kernel


def latent_step(
    q: Tensor, latent: Tensor, cache: Tensor, positions: Tensor, rank: int, scale: float, backend: str = "auto"
) -> Tensor:
    """Writes each latent into the cache, and computes `softmax(scale q c^T) c[:, :rank]` over the cached latents c.

    It has no gradients.

    Args:
        q: `[B, H, width]`.
        latent: `[B, width]`.
        cache: `[B, capacity, width]`, contiguous. The token at position p lies at `p % capacity`.
        positions: `[B]`, those of the new tokens.

    Returns:
        The outputs `[B, H, rank]`.
    """
    return _attend(q, latent, cache, positions, rank, scale, resolve_backend(backend, q.device, q.dtype))


def _empty_result(q: Tensor, latent: Tensor, cache: Tensor, positions: Tensor, rank: int, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[1], rank)


@define_op("latent_step", fake=_empty_result, mutates=("cache",))
def _attend(
    q: Tensor, latent: Tensor, cache: Tensor, positions: Tensor, rank: int, scale: float, backend: str
) -> Tensor:
    if backend == "triton":
        from .step_triton import launch

        return launch(q, latent, cache, positions, rank, scale)
    cache[torch.arange(len(cache), device=cache.device), positions % cache.shape[1]] = latent.to(cache.dtype)
    used = cache[:, : int(positions.max()) + 1] if cache.is_cpu else cache  # a GPU would have to wait for that number
    used = used.to(torch.promote_types(q.dtype, torch.float32))
    hidden = torch.arange(used.shape[1], device=cache.device) > positions[:, None, None]
    weights = (scale * q.to(used.dtype) @ used.mT).masked_fill(hidden, -torch.inf).softmax(2)
    return (weights @ used[..., :rank]).to(q.dtype)
