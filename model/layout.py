"""Inside the model all tokens lie on one axis, `[N, d]`. A layout says which document and position each one has."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.lightning.split import Edges, Split


class Layout(NamedTuple):
    cu_seqlens: Tensor  # int32 [documents + 1]
    positions: Tensor  # int64 [N], counting what came before in a cache
    longest: int  # no document has more tokens here
    equal: bool  # every document has exactly `longest` tokens
    rotary: Tensor | None = None  # cos and sin of the positions, which all softmax layers share
    split: Split | None = None  # the rows continue in other ranks
    edges: Edges | None = None  # the rows are slices of longer ones
    places: tuple[Tensor, Tensor] | None = None  # `token_places()`, if all layers share it
    in_slots: bool = False  # the states are slots, which a step may overwrite
    is_padding: Tensor | None = None  # bool [N]: the tokens that only fill up a row of a training batch
    input_ids: Tensor | None = None  # int64 [N], which only value embeddings read

    @classmethod
    def of_rows(cls, rows: int, length: int, offsets: Tensor | None, device: torch.device) -> "Layout":
        """Builds a layout with one document in each row. `offsets` counts the tokens that a cache has seen of each."""
        positions = torch.arange(length, device=device).expand(rows, length)
        if offsets is not None:
            positions = positions + offsets[:, None]
        cu_seqlens = torch.arange(rows + 1, dtype=torch.int32, device=device) * length
        return cls(cu_seqlens, positions.flatten(), longest=length, equal=True)

    @classmethod
    def of_documents(cls, cu_seqlens: Tensor, total: int, longest: int, offsets: Tensor | None) -> "Layout":
        """Builds the layout of documents of any lengths, with `total` tokens in all."""
        tokens = torch.arange(total, device=cu_seqlens.device)
        shift = -cu_seqlens[:-1] if offsets is None else offsets - cu_seqlens[:-1]
        positions = tokens + shift[document_of(tokens, cu_seqlens)]
        return cls(cu_seqlens.int(), positions, longest=longest, equal=False)

    @property
    def is_one_token_each(self) -> bool:
        """Says whether every document has exactly one token here, as in decoding."""
        return self.equal and self.longest == 1 and self.split is None

    def token_documents(self) -> Tensor:
        """Returns the document of each token, `[N]`."""
        tokens = torch.arange(len(self.positions), device=self.positions.device)
        return document_of(tokens, self.cu_seqlens)

    def token_places(self) -> tuple[Tensor, Tensor]:
        """Returns each token's document, and how many of these tokens precede it there. Both are int32 `[N]`."""
        if self.places is not None:
            return self.places
        documents = self.token_documents()
        tokens = torch.arange(len(self.positions), device=self.positions.device)
        return documents.int(), (tokens - self.cu_seqlens[documents]).int()


def document_of(tokens: Tensor, cu_seqlens: Tensor) -> Tensor:
    return torch.searchsorted(cu_seqlens[1:-1].long().contiguous(), tokens, right=True)


def extend_history(state: tuple[Tensor, ...] | None, new: tuple[Tensor, ...], layout: Layout) -> tuple[Tensor, ...]:
    """Puts tensors `[N, H, D]` at their positions in a state that grows, `[documents, H, positions, D]`."""
    _, H, D = new[0].shape
    documents = len(layout.cu_seqlens) - 1
    state = state or tuple(x.new_zeros(documents, H, 0, D) for x in new)
    growth = max(0, int(layout.positions.max()) + 1 - state[0].shape[2])
    state = tuple(F.pad(old, (0, 0, 0, growth)) for old in state)
    document = layout.token_documents()
    for grown, x in zip(state, new):
        grown[document, :, layout.positions] = x
    return state


def lay_out(
    x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, offsets: Tensor | None, packing: Tensor | None = None
) -> tuple[Layout, Tensor | None]:
    """Returns the layout of rows `[B, T, d]` and, if some tokens are padding, which ones are real.

    Padding is left out of the layout, so it cannot reach a state. `cu_seqlens` bounds documents in rows that have no
    padding, and `packing` bounds them among the real tokens of any rows.
    """
    B, T = x.shape[:2]
    documents = B if cu_seqlens is None else len(cu_seqlens) - 1
    if offsets is not None and len(offsets) != documents:
        raise ValueError(f"The cache holds {len(offsets)} sequences, but the input has {documents}")
    if mask is not None and not (real := real_tokens(x, mask)).all():
        if cu_seqlens is not None:
            raise ValueError("Packed documents take no padding: pass cu_seqlens or attention_mask, not both")
        bounds = row_bounds(real) if packing is None else packing
        return Layout.of_documents(bounds, total=int(bounds[-1]), longest=T, offsets=offsets), real
    if (whole := cu_seqlens if packing is None else packing) is not None:
        return Layout.of_documents(whole, total=B * T, longest=T, offsets=offsets), None
    return Layout.of_rows(B, T, offsets, x.device), None


def real_tokens(x: Tensor, mask: Tensor | None) -> Tensor:
    """Returns which tokens of rows `[B, T, d]` are no padding, `[B, T]`."""
    B, T = x.shape[:2]
    if mask is None:
        return x.new_ones(B, T, dtype=torch.bool)
    if mask.ndim != 2 or mask.shape[0] != B or mask.shape[1] < T:
        raise ValueError(
            f"attention_mask must be [B, T] = [{B}, {T}], after any cached columns, not {list(mask.shape)}"
        )
    return mask[:, -T:].to(x.device, torch.bool)


def as_rows(x: Tensor, shape: torch.Size, real: Tensor | None) -> Tensor:
    """Puts tokens `[N, d]` back into the rows of that shape which `lay_out` took them from.

    Padding repeats the token before it, so that generation continues from a right-padded prompt. Before any, it is 0.
    """
    if real is None:
        return x.view(shape)
    latest_real_token = real.flatten().cumsum(0).view(real.shape) - 1
    before_any = real.cumsum(1) == 0
    return x[latest_real_token].masked_fill(before_any[..., None], 0)


def row_bounds(real: Tensor) -> Tensor:
    """Returns `cu_seqlens` over the real tokens, with each row as one document."""
    return F.pad(real.sum(1).cumsum(0), (1, 0))


def cut_rows(real: Tensor, starts: Tensor) -> Tensor | None:
    """Returns `cu_seqlens` over the real tokens, where each row and each of `starts` opens a document.

    None if no row holds more than one.
    """
    rows = row_bounds(real)
    within_rows = starts[~torch.isin(starts, rows)].unique()
    return torch.cat([rows, within_rows]).sort().values if len(within_rows) else None


def last_documents(packing: Tensor, real: Tensor) -> Tensor:
    """Returns the last document of each row, among those that `cut_rows` gave."""
    rows = row_bounds(real)
    within_rows = packing[~torch.isin(packing, rows)]
    return torch.arange(len(real), device=real.device) + torch.searchsorted(within_rows, rows[1:])


def packed_documents(position_ids: Tensor, shape: torch.Size, real: Tensor | None = None) -> Tensor | None:
    """Cuts the rows wherever positions `[B, T]` do not count up. They may count the padding, or leave it out."""
    if real is None:
        real = position_ids.new_ones(shape, dtype=torch.bool)
    steps = position_ids.expand(shape)[real].diff()
    columns_passed = real.nonzero()[:, 1].diff()
    opens = (steps < 1) | (steps > columns_passed)
    return cut_rows(real, starts=opens.nonzero()[:, 0] + 1)
