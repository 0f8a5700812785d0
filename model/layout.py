"""Inside the model all tokens lie on one axis, `[N, d]`. A layout says which document and position each one has."""

from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    cu_seqlens: Tensor  # int32 [documents + 1]
    positions: Tensor  # int64 [N], counting what came before in a cache
    longest: int  # no document has more tokens here
    equal: bool  # every document has exactly `longest` tokens

    @classmethod
    def of_rows(cls, rows: int, length: int, offsets: Tensor | None, device: torch.device) -> "Layout":
        positions = torch.arange(length, device=device).expand(rows, length)
        positions = positions if offsets is None else positions + offsets[:, None]
        cu_seqlens = torch.arange(rows + 1, dtype=torch.int32, device=device) * length
        return cls(cu_seqlens, positions.flatten(), length, True)

    @classmethod
    def of_documents(cls, cu_seqlens: Tensor, total: int, longest: int, offsets: Tensor | None) -> "Layout":
        tokens = torch.arange(total, device=cu_seqlens.device)
        shift = -cu_seqlens[:-1] if offsets is None else offsets - cu_seqlens[:-1]
        return cls(cu_seqlens.int(), tokens + shift[document_of(tokens, cu_seqlens)], longest, False)


def document_of(tokens: Tensor, cu_seqlens: Tensor) -> Tensor:
    return torch.searchsorted(cu_seqlens[1:-1].long().contiguous(), tokens, right=True)
