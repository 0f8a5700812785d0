"""Softmax attention: LLaMA's token mixer, and with its options a windowed layer."""

import torch
from torch import Tensor

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.baselines.softmax import softmax_attention, softmax_kernel_name
from ...kernels.tails import newest
from ...kernels.window.attention import window_attention, window_step
from ...kernels.window.history import History, history_of, prepend
from ...kernels.window.ring import fill_ring, ring_attention
from ..architecture import Architecture
from ..layout import Layout, extend_history
from ..mixer import State, Use
from ..parts.attention import (
    AttentionLayer,
    attend_to_history,
    check_head_size,
    check_packing,
    history_from_earlier_ranks,
    mean_keys,
    with_earlier_ranks,
)


class SoftmaxAttention(AttentionLayer):
    """Attends to all earlier keys of a document, or to the last `window` of them.

    With a window, its state is a `History` of fixed size, and its slots are a ring. In a segment there is one history
    for each row and not for each document, of which there may be thousands.
    """

    own_keys = (*AttentionLayer.own_keys, "softmax_kernel", "window")

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture, layer)
        self.window = architecture.window
        self.kernel = architecture.softmax_kernel

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        if layout.in_slots and state is not None:
            return ring_attention(q, k, v, state[0], layout.positions, self.backend), state
        attend = self._attend_to_all if self.window is None else self._attend_in_window
        return attend(q, k, v, layout, state, want_state)

    def _attend_to_all(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        if layout.split is not None:
            k, v, keys = with_earlier_ranks(k, v, layout)
            return window_attention(q, k, v, layout.cu_seqlens, keys, None, self.backend)[0], None
        if state is None:
            history = extend_history(None, (k, v), layout) if want_state else None
            return self._attend_within_pass(q, k, v, layout), history
        history = extend_history(state, (k, v), layout)
        return attend_to_history(q, history, layout), history

    def _attend_within_pass(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        """Attends within documents that begin in this pass. A layer like LLaMA's uses LLaMA's kernels."""
        is_llamas = self.window is None and self.key_heads == self.heads
        fits = layout.equal and (self.window is None or layout.longest <= self.window)
        on_pytorch = is_llamas or (fits and self._leaves_rows_to_pytorch(q.device))
        if on_pytorch and not q.is_meta:  # There, PyTorch's attention saves all scores.
            return softmax_attention(q, k, v, layout.cu_seqlens, layout.longest, layout.equal, self.kernel)
        return window_attention(q, k, v, layout.cu_seqlens, layout.cu_seqlens, self.window, self.backend)[0]

    def _leaves_rows_to_pytorch(self, device: torch.device) -> bool:
        """Tells whether PyTorch gets equal rows that fit in the window. Our kernel outruns only FlashAttention-2."""
        return device.type != "cuda" or self.kernel == "cudnn"

    def _attend_in_window(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        assert self.window is not None
        begins_here = state is None and layout.split is None
        if begins_here and not want_state:
            return self._attend_within_pass(q, k, v, layout), None
        kv = torch.cat([k, v], 1)
        if state is not None and layout.is_one_token_each:
            return _decode(q, kv, History(*state))

        receivers, senders = _holders(layout)
        own = keys = layout.cu_seqlens
        if begins_here:
            o = self._attend_within_pass(q, k, v, layout)
        else:
            history = history_from_earlier_ranks(kv, layout, self.window - 1) if state is None else History(*state)
            kv, keys = prepend(history, receivers, kv, own, documents=layout.token_places()[0])
            k, v = kv.chunk(2, 1)
            o, _ = window_attention(q, k, v, own, keys, self.window, self.backend)
        return o, tuple(history_of(kv, keys, senders, size=self.window - 1)) if want_state else None

    def empty_state(self, documents: int, device: torch.device) -> State:
        if self.window is None:
            raise NotImplementedError("Without model.window, the state of softmax attention grows")
        shape = (documents, self.window - 1, 2 * self.key_heads, self.head_size)
        tails = torch.zeros(shape, dtype=self.out.weight.dtype, device=device)
        return tails, torch.zeros(documents, dtype=torch.int32, device=device)

    def empty_slots(self, rows: int, capacity: int, device: torch.device) -> State:
        return super().empty_slots(rows, self.window or capacity, device)

    def fill_slot(self, slot: State, state: State | None, length: int) -> None:
        if state is None or self.window is None:
            super().fill_slot(slot, state, length)
        else:
            fill_ring(slot[0], History(*state).tails[:, -length:], length)

    def enter_slice(self, state: State, layout: Layout) -> State:
        assert layout.edges is not None
        tails, counts = state
        return tails, counts * layout.edges.continues

    def leave_slice(self, state: State, layout: Layout) -> State:
        return state

    @classmethod
    def has_fixed_state(cls, architecture: Architecture) -> bool:
        return architecture.window is not None

    @classmethod
    def check_use(cls, architecture: Architecture, use: Use) -> None:
        check_packing(architecture, use)
        if use.sliced and architecture.window is None:
            check_head_size(architecture, "Under parallel.sequence, full softmax attention needs")

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        super().check_device(architecture, device, dtype)
        if device.type == "cuda" and (architecture.window is not None or architecture.queries_per_key > 1):
            check_head_size(architecture, "On a GPU, a window and grouped queries need")

    def flops_per_token(self, context: float) -> float:
        keys = context if self.window is None else mean_keys(context, most=self.window)
        return 4 * keys * self.heads * self.head_size

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        for_rows, leaves_rows = softmax_kernel_name(self.kernel, device), self._leaves_rows_to_pytorch(device)
        for_others = f"Blockwise attention ({BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]})"
        if self.window is None and self.key_heads == self.heads:
            return f"{for_rows} ({for_others} for split rows)"
        if self.window is None:
            return f"{for_rows} ({for_others} for packed or split rows)" if leaves_rows else for_others
        shorter = f" ({for_rows} for unpacked rows that fit in one)" if leaves_rows else ""
        return f"{for_others} in windows of {self.window:,}{shorter}"


def _holders(layout: Layout) -> tuple[Tensor, Tensor]:
    """Returns the documents that continue from a history, and those that hand one on."""
    if layout.edges is not None:
        return layout.edges.first, layout.edges.last
    everyone = torch.arange(len(layout.cu_seqlens) - 1, device=layout.cu_seqlens.device)
    return everyone, everyone


def _decode(q: Tensor, kv: Tensor, history: History) -> tuple[Tensor, State]:
    """Attends from one new token of each document, and moves the window on."""
    window = torch.cat([history.tails.to(kv.dtype), kv[:, None]], 1)
    counts = history.counts + 1
    size = window.shape[1]
    k, v = window.chunk(2, 2)
    return window_step(q, k, v, visible=newest(counts, size)), (window[:, 1:], counts.clamp(max=size - 1))
