"""The base class of mixers whose state is one number in each channel, computed by a linear scan over each document."""

import torch
from torch import Tensor

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.scan import linear_scan
from ..architecture import Architecture
from ..layout import Layout
from ..mixer import Mixer


class ChannelScan(Mixer):
    """A mixer on `h_t = a_t h_{t-1} + b_t`. Give `scan` fp32: bf16 has no values between 0.996 and 1."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.backend = architecture.backend

    def scan(self, a: Tensor, b: Tensor, layout: Layout, start: Tensor | None) -> Tensor:
        """Returns all h, `[N, d]` like b. Each document continues from its row of `start`, or from zero."""
        if start is not None and layout.is_one_token_each:
            return b + a * start
        # All documents are scanned as one row. Each one's first token resets h, and adds its initial state through b.
        documents, places = layout.token_places()
        opens = places[:, None] == 0
        if start is not None:
            b = torch.where(opens, b + a * start[documents], b)
        return linear_scan(torch.where(opens, 0, a).expand_as(b)[None], b[None], backend=self.backend)[0]

    def prepare(self, layout: Layout) -> Layout:
        return layout._replace(places=layout.token_places())

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        return True

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        return f"Linear scan ({BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]})"


def at_ends(h: Tensor, layout: Layout, start: Tensor | None) -> Tensor:
    """Returns h `[N, d]` at each document's last token. A document without tokens keeps its start."""
    if layout.is_one_token_each:
        return h
    is_empty = (layout.cu_seqlens.diff() == 0)[:, None]
    return torch.where(is_empty, 0 if start is None else start, h[layout.cu_seqlens[1:] - 1])


def previous(h: Tensor, layout: Layout, start: Tensor | None) -> Tensor:
    """Returns `h_{t-1}` for each token of h `[N, d]`. Before a document's first, that is its start, or zero."""
    documents, places = layout.token_places()
    return torch.where(places[:, None] == 0, 0 if start is None else start[documents], h.roll(1, 0))
