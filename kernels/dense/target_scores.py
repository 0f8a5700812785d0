"""Scores given tokens under a language model's head, without gradients and without holding the logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import resolve_backend

SLICE_LOGITS = 2**26  # that the PyTorch path holds at a time


class TargetScores(NamedTuple):
    logprobs: Tensor  # [N], in fp32 or wider
    is_greedy: Tensor  # bool [N]: whether the target is the first of the largest logits

    @classmethod
    def of_logits(cls, logits: Tensor, targets: Tensor) -> "TargetScores":
        logprobs = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
        return cls(logprobs.gather(1, targets[:, None])[:, 0], logits.argmax(1) == targets)


@torch.no_grad()
def target_scores(x: Tensor, weight: Tensor, targets: Tensor, backend: str = "auto") -> TargetScores:
    """Scores the ids `targets` `[N]` under `softmax(x @ weight.T)`, for x `[N, d]` and a weight `[V, d]`."""
    if resolve_backend(backend, x.device, x.dtype) == "triton":
        from .target_scores_triton import launch

        return TargetScores(*launch(x.to(weight.dtype).contiguous(), weight.contiguous(), targets.contiguous()))
    rows = max(1, SLICE_LOGITS // len(weight))
    slices = [TargetScores.of_logits(part @ weight.T, own) for part, own in zip(x.split(rows), targets.split(rows))]
    return TargetScores(*map(torch.cat, zip(*slices)))
