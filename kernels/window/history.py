"""Prepends cached keys and values to those of a forward pass, in shapes that depend on no tensor's values."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tails import last_tokens, newest, only


class History(NamedTuple):
    """The cached keys and values that are still within the window of some documents."""

    tails: Tensor  # [holders, window - 1, 2 G, D]: the heads of the keys, and then those of the values
    counts: Tensor  # int32 [holders]: how many tokens each tail has


def prepend(history: History, holders: Tensor, kv: Tensor, own: Tensor, documents: Tensor) -> tuple[Tensor, Tensor]:
    """Puts each history before its document of `holders` in kv `[N, 2 G, D]`. Returns the tokens and new bounds.

    `own` has the documents' bounds in kv, and `documents` each token's document.
    The result has room for full tails, and zeros past its last document.
    """
    tails, counts = history
    size = tails.shape[1]
    added = counts.new_zeros(len(own) - 1).index_copy(0, holders, counts)
    shifts = F.pad(added.cumsum(0), (1, 0))
    cu_seqlens = (own + shifts).int()

    spare = len(kv) + len(tails) * size  # a last row, which takes the empty places of all tails
    filled = newest(counts, size)
    tail_rows = (cu_seqlens[holders] + counts - size)[:, None] + torch.arange(size, device=kv.device)
    own_rows = torch.arange(len(kv), device=kv.device) + shifts[documents + 1]
    rows = torch.cat([torch.where(filled, tail_rows, spare).flatten(), own_rows])
    tokens = torch.cat([only(filled, tails).flatten(0, 1).to(kv.dtype), kv])
    joined = kv.new_zeros(spare + 1, *kv.shape[1:]).index_copy(0, rows, tokens)
    return joined, cu_seqlens


def history_of(kv: Tensor, bounds: Tensor, holders: Tensor, size: int) -> History:
    """Returns what the documents `holders` hand on, with at most `size` tokens each."""
    starts, ends = bounds[holders], bounds[holders + 1]
    return History(last_tokens(kv, starts, ends, size), counts=(ends - starts).clamp(max=size))
