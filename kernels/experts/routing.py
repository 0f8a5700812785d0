"""Chooses each token's experts, and their weights, from the router's logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from .rule import LEAST_SUM, Rule


class Routing(NamedTuple):
    chosen: Tensor  # int32 [N, K]
    weights: Tensor  # [N, K]
    counts: Tensor  # int64 [E], the tokens that chose each expert
    mean_scores: Tensor  # [E], the mean over the tokens of their scores, each token's divided by their sum
    loss: Tensor | None = None  # the balancing loss, which a `Mixture` adds


def route(logits: Tensor, bias: Tensor, rule: Rule, backend: str) -> Routing:
    """Chooses the K experts with the largest `score + bias`, for logits `[N, E]` in fp32. The bias enters no weight."""
    if backend == "triton" and not (logits.is_meta or torch.compiler.is_compiling()):  # A compiler fuses the rest.
        from .routing_triton import Route

        return Routing(*Route.apply(logits, bias, rule))
    scores = logits.softmax(1) if rule.softmax else logits.sigmoid()
    chosen = (scores.detach() + bias).topk(rule.active).indices
    weights = scores.gather(1, chosen)
    if rule.normalise:
        weights = weights / (weights.sum(1, keepdim=True) + LEAST_SUM)
    counts = torch.zeros_like(scores, dtype=torch.bool).scatter(1, chosen, True).sum(0)
    mean_scores = (scores / (scores.sum(1, keepdim=True) + LEAST_SUM)).mean(0)
    return Routing(chosen.int(), weights * rule.scale, counts, mean_scores)
