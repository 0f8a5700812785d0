"""Finds the likeliest token of each row, which is all that greedy decoding does with the logits."""

import torch
from torch import Tensor

from ..backend import resolve_backend

NOT_FINITE = -1  # This replaces the token of a row that has a NaN, or whose largest logit is infinite.


def likeliest(logits: Tensor, ban: Tensor, backend: str = "auto") -> Tensor:
    """Returns the first index of the largest value in each row of `logits + ban`, for `[B, V]` and `[V]` in fp32."""
    if resolve_backend(backend, logits.device, logits.dtype) == "triton":
        from .likeliest_triton import launch

        return launch(logits.contiguous(), ban, NOT_FINITE)
    highest, tokens = torch.max(logits + ban, -1)
    return tokens.masked_fill_(~highest.isfinite(), NOT_FINITE)
