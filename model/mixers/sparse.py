"""Sparse softmax attention, which can retrieve from the whole context at a cost that hardly grows with it."""

import torch
from torch import Tensor

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.sparse.attention import sparse_attention
from ...kernels.sparse.budget import Budget
from ...kernels.sparse.selection import pick_blocks, pick_blocks_in_cache
from ...kernels.sparse.step import sparse_step, store_token
from ...kernels.window.attention import key_spans, window_attention
from ..architecture import Architecture
from ..layout import Layout, extend_history
from ..mixer import State
from ..parts.attention import AttentionLayer, check_head_size, mean_keys, with_earlier_ranks


class SparseAttention(AttentionLayer):
    """Softmax attention in which each head of a query sees its recent keys, and the far blocks with its best keys.

    The picks have no weights and get no gradient, so the layer has the weights of a full softmax layer. Its KV cache
    grows as that one's does.
    """

    format_version = 4
    own_keys = (*AttentionLayer.own_keys, "sparse_window", "sparse_picks", "sparse_block")

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture, layer)
        self.budget = Budget(architecture.sparse_window, architecture.sparse_picks, architecture.sparse_block)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        if state is None:
            return self._attend_within_rows(q, k, v, layout), extend_history(
                None, (k, v), layout
            ) if want_state else None
        if layout.in_slots:
            store_token(state[0], k, v, layout.positions)
            picks = pick_blocks_in_cache(q, state[0], layout.positions, self.budget, self.backend)
            return sparse_step(q, state[0], picks, layout.positions, self.budget, self.backend), state
        history = extend_history(state, (k, v), layout)
        k, v = (x.transpose(1, 2).flatten(0, 1) for x in history)
        start = layout.token_documents() * history[0].shape[2]
        return self._pick_and_attend(q, k, v, start.int(), (start + layout.positions + 1).int()), history

    def _attend_within_rows(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        """Attends within documents that begin in this pass, on this rank or on an earlier one."""
        own = keys = layout.cu_seqlens
        if layout.split is not None:
            k, v, keys = with_earlier_ranks(k, v, layout)
        elif layout.longest <= self.budget.keys:
            return window_attention(q, k, v, own, own, None, self.backend)[0]
        return self._pick_and_attend(q, k, v, *key_spans(own, keys, total=len(q)))

    def _pick_and_attend(self, q: Tensor, k: Tensor, v: Tensor, start: Tensor, stop: Tensor) -> Tensor:
        picks = pick_blocks(q, k, start, stop, self.budget, self.backend)
        return sparse_attention(q, k, v, picks, start, stop, self.budget, self.backend)

    @classmethod
    def check(cls, architecture: Architecture, layers: list[int]) -> None:
        super().check(architecture, layers)
        if architecture.sparse_window % architecture.sparse_block:
            raise ValueError(
                f"model.sparse_window={architecture.sparse_window} must be a multiple of "
                f"model.sparse_block={architecture.sparse_block}."
            )

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        super().check_device(architecture, device, dtype)
        if device.type == "cuda":
            check_head_size(architecture, "On a GPU, sparse attention needs")

    def flops_per_token(self, context: float) -> float:
        """Counts the keys that a query attends to. Picking them is overhead, so it does not count towards MFU."""
        return 4 * mean_keys(context, most=self.budget.keys) * self.heads * self.head_size

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        window, picks, block = self.budget
        backend = BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]
        return f"Sparse attention ({backend}) over {window:,} recent keys and {picks} blocks of {block}"
