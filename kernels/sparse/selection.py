"""Picks the far blocks of each query and head: those that hold its best keys.

A block's score is the largest `q k` of its keys. A mean over even four keys would lose the one key that a query seeks.
Scoring every key takes quadratic time, so it runs in int8, with one scale for each query and one for each block.
Integer sums are exact in any order, so equal q and k give equal picks in training, prefill and decoding, on any device.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op
from .budget import LANES, NO_RANK, SMALLEST_SCALE, Budget

QUERY_TILE = 128


def pick_blocks(q: Tensor, k: Tensor, start: Tensor, stop: Tensor, budget: Budget, backend: str = "auto") -> Tensor:
    """Returns the `picks` of `sparse_attention`, which explains the arguments: the best blocks of each lane.

    A query's picks always include its `budget.picks / LANES` best blocks. Of two equal blocks, the later one wins.
    """
    budget.check()
    return _pick(q.detach(), k.detach(), start, stop, list(budget), resolve_backend(backend, q.device, q.dtype))


def pick_blocks_in_cache(q: Tensor, cache: Tensor, positions: Tensor, budget: Budget, backend: str = "auto") -> Tensor:
    """Returns what `pick_blocks` does, for the one query of each sequence that `sparse_step` takes."""
    budget.check()
    return _pick_in_cache(q.detach(), cache, positions, list(budget), resolve_backend(backend, q.device, q.dtype))


def cached_spans(cache: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `start` and `stop` of one query in each row of a cache `[B, size, ...]`, among its flattened tokens."""
    start = torch.arange(len(cache), device=cache.device) * cache.shape[1]
    return start.int(), (start + positions % cache.shape[1] + 1).int()


def _empty_picks(q: Tensor, *others: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], Budget(*others[-2]).picks, dtype=torch.int32)


@define_op("pick_blocks", fake=_empty_picks)
def _pick(q: Tensor, k: Tensor, start: Tensor, stop: Tensor, budget: list[int], backend: str) -> Tensor:
    if backend == "torch" or not len(q):
        return _pick_in_pytorch(q, k, start, stop, Budget(*budget))
    from .selection_triton import pick

    return pick(q, k, start, stop, Budget(*budget))


@define_op("pick_blocks_in_cache", fake=_empty_picks)
def _pick_in_cache(q: Tensor, cache: Tensor, positions: Tensor, budget: list[int], backend: str) -> Tensor:
    if backend == "torch":
        k, _ = cache.flatten(0, 1).chunk(2, 1)
        return _pick_in_pytorch(q, k, *cached_spans(cache, positions), Budget(*budget))
    from .selection_triton import pick_in_cache

    return pick_in_cache(q, cache, positions, Budget(*budget))


def _pick_in_pytorch(q: Tensor, k: Tensor, start: Tensor, stop: Tensor, budget: Budget) -> Tensor:
    picks = q.new_full((*q.shape[:2], budget.picks), -1, dtype=torch.int32)
    counts = budget.far_blocks(stop - start)
    for first in start[counts > 0].unique().tolist():
        queries = ((start == first) & (counts > 0)).nonzero()[:, 0]
        far_keys = k[first : first + int(counts[queries[-1]]) * budget.block]
        blocks, scales = _in_8_bits(far_keys.unflatten(0, (-1, budget.block)), dims=(1, 3))
        for rows in queries.split(QUERY_TILE):
            count = int(counts[rows[-1]])
            grouped = _in_8_bits(q[rows], dims=(2,))[0].unflatten(1, (k.shape[1], -1))
            best = torch.einsum("ighd,bjgd->ighbj", grouped, blocks[:count]).amax(-1).float()
            scores = best * scales[:count, 0, :, 0].T[:, None]
            picks[rows] = _best_of_each_lane(scores.flatten(1, 2), counts[rows, None, None], budget.picks)
    return picks


def _in_8_bits(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Returns `round(127 x / scale)` in fp64, whose sums are exact, and the scale: the largest `|x|` over `dims`."""
    x = x.float()
    scale = x.abs().amax(dims, keepdim=True).clamp(min=SMALLEST_SCALE)
    return ((x * (scale.reciprocal() * 254)).floor().double() + 1) // 2, scale


def _best_of_each_lane(scores: Tensor, counts: Tensor, picks: int) -> Tensor:
    """Picks among the first `counts` blocks by their *ranks*: the scores' bits, with the block in the lowest ones."""
    blocks = torch.arange(scores.shape[-1], dtype=torch.int32, device=scores.device)
    low_bits = (1 << torch.frexp(counts.float()).exponent) - 1
    bits = scores.view(torch.int32)
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)  # These integers are in the order of the floats.
    ranks = torch.where(blocks < counts, ordered & ~low_bits | blocks, NO_RANK)
    by_lane = F.pad(ranks, (0, -len(blocks) % LANES), value=NO_RANK).unflatten(-1, (-1, LANES))
    return by_lane.topk(picks // LANES, -2).values.flatten(-2) & low_bits
