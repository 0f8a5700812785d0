"""Chunked prefill, whose memory does not grow with the prompt."""

from collections.abc import Callable

import torch
from torch import Tensor

from .cache import TnlCache


def prefill_in_chunks(
    forward: Callable[[Tensor, Tensor | None], Tensor], prompt: Tensor, mask: Tensor | None, cache: TnlCache, chunk: int
) -> Tensor:
    """Returns the hidden state of each row's last real token, `[B, 1, d]`.

    `forward(part, mask)` gives the hidden states of some columns, and advances `cache` over them.
    """
    columns = prompt.shape[1]
    last = None
    for start in range(0, columns, chunk):
        part = prompt[:, start : start + chunk]
        real = None if mask is None else mask[:, -columns:][:, start : start + chunk].bool()
        if real is not None and not real.any():
            cache.columns += part.shape[1]
            continue
        hidden = forward(part, real)[:, -1:].clone()  # a view would keep the whole chunk in memory
        if real is not None and last is not None:
            hidden = torch.where(real.any(1)[:, None, None], hidden, last)
        last = hidden
    if last is None:
        raise ValueError("attention_mask hides every token")
    return last
