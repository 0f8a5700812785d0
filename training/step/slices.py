"""Slices positions `lo` to `hi` out of a batch's sequences, for segments and for sequence parallelism."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...data.sampling.stream import Batch
from ...kernels.lightning.split import Edges
from ...model.layout import Layout


class Slice(NamedTuple):
    input_ids: Tensor
    targets: Tensor
    layout: Layout
    edges: Edges
    before: Tensor | None = None  # int32 [rows]: the tokens that each row's first document has before the slice


def cut(batch: Batch, lo: int, hi: int, reset_documents: bool, device: torch.device) -> Slice:
    rows, seq_len = batch.input_ids.shape
    width = hi - lo

    # These find where documents start, first among the batch's flattened tokens and then among the slice's.
    starts = batch.cu_seqlens[:-1].long() if reset_documents else torch.arange(rows) * seq_len
    row, column = starts // seq_len, starts % seq_len
    starts_inside = (row * width + column - lo)[(lo <= column) & (column < hi)]
    row_starts = torch.arange(rows + 1) * width
    bounds = torch.cat([starts_inside, row_starts]).unique()
    first_of_row = torch.searchsorted(bounds, row_starts)
    # An empty document is appended, because torch.compile would recompile for a slice that had only one.
    cu_seqlens = torch.cat([bounds, bounds[-1:]]).int()

    positions = torch.arange(lo, hi, device=device).repeat(rows)  # only distances count, so they need not restart
    edges = Edges(
        first=_to(first_of_row[:-1], device),
        last=_to(first_of_row[1:] - 1, device),
        continues=_to(~torch.isin(row_starts[:-1], starts_inside), device),
    )
    first_tokens = torch.arange(rows) * seq_len + lo
    before = first_tokens - starts[torch.searchsorted(starts, first_tokens, right=True) - 1]
    return Slice(
        input_ids=_to(batch.input_ids[:, lo:hi], device),
        targets=_to(batch.labels[:, lo:hi], device),
        layout=Layout(_to(cu_seqlens, device), positions, longest=width, equal=False, edges=edges),
        edges=edges,
        before=_to(before.int(), device),
    )


def _to(x: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor without making the host wait."""
    return x.contiguous().pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.contiguous()
