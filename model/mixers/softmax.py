"""Softmax attention with rotary embeddings: LLaMA's token mixer, and with its options a windowed layer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.baselines.rotary import rotate_qkv
from ...kernels.baselines.softmax import softmax_attention, softmax_kernel_name
from ...kernels.tails import newest, tails_from_earlier_ranks
from ...kernels.window.attention import MAX_HEAD_SIZE, window_attention, window_step
from ...kernels.window.heads import split_heads
from ...kernels.window.history import History, history_of, prepend
from ...kernels.window.ring import fill_ring, ring_attention
from ..architecture import Architecture
from ..layers import Constant, cos_sin, linear, stacked_linear
from ..layout import Layout, extend_history
from ..mixer import OptimizerRole, State, Use
from ..parts.sublayer import FusedMixer, Sublayer


def head_size(architecture: Architecture) -> int:
    return architecture.softmax_head_size or architecture.head_size


def rotary_size(architecture: Architecture) -> int:
    """Returns how many channels of a head are rotated."""
    return int(head_size(architecture) * architecture.rotary_fraction)


def rotary_frequencies(architecture: Architecture) -> list[float]:
    """Returns the frequencies of the rotary embeddings, in turns per token."""
    size = rotary_size(architecture)
    return [architecture.rope_base ** (-i / size) / math.tau for i in range(0, size, 2)]


class SoftmaxAttention(FusedMixer):
    """`softmax(q k^T) v Wo`, where `q, k, v = x Wqkv`, and q and k are rotated by their positions.

    `qk_norm` makes each head of q and k `(1 + offset) x / rms(x)` before its rotation, and `softmax_gate` multiplies
    the attention's output by `sigmoid(x Wg)`.

    With a window, its state is a `History` of fixed size. In a segment there is one for each row and not for each
    document, of which there may be thousands. Without a window it is all keys and values so far,
    `[documents, G, positions, D]`, so it grows with the length. In slots, either is a ring.
    """

    own_keys = (
        "rope_base", "softmax_kernel", "window", "queries_per_key", "qk_norm", "softmax_gate", "rotary_fraction",
        "softmax_head_size",
    )  # fmt: skip

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        d = architecture.hidden_size
        self.heads = architecture.num_attention_heads
        self.key_heads = self.heads // architecture.queries_per_key
        self.head_size = head_size(architecture)
        self.window = architecture.window
        self.eps = architecture.norm_eps
        self.kernel = architecture.softmax_kernel
        self.backend = architecture.backend
        width = self.heads * self.head_size
        key_width = self.key_heads * self.head_size
        self.qkv = stacked_linear(d, [width, key_width, key_width])
        self.out = linear(width, d)
        self.gate = linear(d, width) if architecture.softmax_gate else None
        self.gain_offset = nn.Parameter(torch.zeros(2, self.head_size)) if architecture.qk_norm else None  # of q and k
        self.frequencies = Constant(rotary_frequencies(architecture))
        self.has_llama_heads = key_width == width and architecture.rotary_fraction == 1 and not architecture.qk_norm

    def initial_values(self) -> dict[str, Tensor]:
        return {} if self.gain_offset is None else {"gain_offset": torch.zeros(2, self.head_size)}

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        return {} if self.gain_offset is None else {"gain_offset": OptimizerRole.UNDECAYED}

    def prepare(self, layout: Layout) -> Layout:
        return layout._replace(rotary=cos_sin(layout.positions, self.frequencies()))

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        qkv, *gate = sublayer.project(self.qkv) if self.gate is None else sublayer.project(self.qkv, self.gate)
        q, k, v = self._heads(qkv, layout)
        if layout.in_slots and state is not None:
            o = ring_attention(q, k, v, state[0], layout.positions, self.backend)
        else:
            attend = self._attend_to_all if self.window is None else self._attend_in_window
            o, state = attend(q, k, v, layout, state, want_state)
        y = o.flatten(1) * gate[0].sigmoid() if gate else o.flatten(1)
        return sublayer.output(y, self.out), state if want_state else None

    def _heads(self, projected: Tensor, layout: Layout) -> list[Tensor]:
        """Returns q `[N, H, D]`, and k and v `[N, G, D]`, as attention takes them."""
        assert layout.rotary is not None, "the layout must pass through `prepare`"
        qkv = projected.view(-1, self.heads + 2 * self.key_heads, self.head_size)
        if self.has_llama_heads:
            return rotate_qkv(qkv, layout.rotary, self.backend)
        wide = torch.promote_types(qkv.dtype, torch.float32)
        gains = None if self.gain_offset is None else 1 + self.gain_offset.to(wide)
        return split_heads(qkv, self.heads, layout.rotary, gains, self.eps, self.backend)

    def _attend_to_all(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        if state is None:
            history = extend_history(None, (k, v), layout) if want_state else None
            return self._attend_within_pass(q, k, v, layout), history
        history = extend_history(state, (k, v), layout)
        return _attend_to_history(q, history, layout), history

    def _attend_within_pass(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        """Attends within documents that begin in this pass. Without a window, it uses LLaMA's kernels where it can."""
        is_llamas = self.window is None and self.key_heads == self.heads
        is_short = self.window is None or (
            layout.longest <= self.window and self._leaves_short_rows_to_pytorch(q.device)
        )
        if (is_llamas or (layout.equal and is_short)) and not q.is_meta:  # There, PyTorch's attention saves all scores.
            return softmax_attention(q, k, v, layout.cu_seqlens, layout.longest, layout.equal, self.kernel)
        return window_attention(q, k, v, layout.cu_seqlens, layout.cu_seqlens, self.window, self.backend)[0]

    def _leaves_short_rows_to_pytorch(self, device: torch.device) -> bool:
        """Tells whether PyTorch gets rows that fit in the window. FlashAttention-2's gradients vary between runs."""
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
            history = _from_earlier_ranks(kv, layout, size=self.window - 1) if state is None else History(*state)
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
        shape = (rows, self.window or capacity, 2 * self.key_heads, self.head_size)
        return (torch.zeros(shape, dtype=self.out.weight.dtype, device=device),)

    def fill_slot(self, slot: State, state: State | None, length: int) -> None:
        if state is None:
            tokens = slot[0].new_empty(1, 0, *slot[0].shape[2:])
        elif self.window is None:
            tokens = torch.cat([x[:, :, :length] for x in state], 1).transpose(1, 2)
        else:
            tokens = History(*state).tails[:, -length:]
        fill_ring(slot[0], tokens, length)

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
    def can_split(cls, architecture: Architecture) -> bool:
        return architecture.window is not None

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        return True

    @classmethod
    def gains_from_compiling(cls, architecture: Architecture) -> bool:
        return False

    @classmethod
    def divides_width(cls, architecture: Architecture) -> bool:
        return architecture.softmax_head_size is None

    @classmethod
    def check(cls, architecture: Architecture, layers: list[int]) -> None:
        size = rotary_size(architecture)
        if architecture.rotary_fraction == 1 and size % 2:
            raise ValueError(
                f"Rotary embeddings need an even head size, not {size}. Change {_size_keys(architecture)}."
            )
        if size % 2 or size == 0:
            raise ValueError(
                f"Rotary embeddings turn pairs of channels, and model.rotary_fraction={architecture.rotary_fraction} "
                f"of a head's {head_size(architecture)} is {size}. Choose a share that is an even number above 0."
            )
        if architecture.num_attention_heads % architecture.queries_per_key:
            raise ValueError(
                f"model.queries_per_key={architecture.queries_per_key} must divide "
                f"model.num_attention_heads={architecture.num_attention_heads}."
            )

    @classmethod
    def check_use(cls, architecture: Architecture, use: Use) -> None:
        if use.packed and architecture.softmax_kernel == "cudnn":
            raise ValueError(
                "model.softmax_kernel=cudnn cannot keep packed documents apart, which data.reset_documents=true asks "
                "for. Set data.reset_documents=false or model.softmax_kernel=flash."
            )

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        if device.type != "cuda":
            return
        if dtype == torch.float32:
            raise ValueError(
                "The softmax-attention kernels do not run in fp32 on a GPU. "
                "Set train.precision=bf16 for a run, and dtype=bf16 or device=cpu for a trained model."
            )
        size = head_size(architecture)
        needs_window_kernel = architecture.window is not None or architecture.queries_per_key > 1
        if needs_window_kernel and size > MAX_HEAD_SIZE:
            raise ValueError(
                f"On a GPU, a window and grouped queries need a head size of at most {MAX_HEAD_SIZE}, not {size}. "
                f"Change {_size_keys(architecture)}."
            )

    def flops_per_token(self, context: float) -> float:
        if self.window is not None and 2 * context > self.window:  # the mean over a document of 2 `context` tokens
            context = self.window - self.window**2 / (4 * context)
        return 4 * context * self.heads * self.head_size

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        for_rows = softmax_kernel_name(self.kernel, device)
        for_others = f"Blockwise attention ({BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]})"
        if self.window is not None:
            shorter = (
                f" ({for_rows} for unpacked rows that fit in one)" if self._leaves_short_rows_to_pytorch(device) else ""
            )
            return f"{for_others} in windows of {self.window:,}{shorter}"
        if self.key_heads < self.heads:
            return f"{for_rows} ({for_others} for packed rows)"
        return for_rows


def _size_keys(architecture: Architecture) -> str:
    """Names the keys that set the size of a head."""
    is_stated = architecture.softmax_head_size is not None
    return "model.softmax_head_size" if is_stated else "model.hidden_size or model.num_attention_heads"


def _holders(layout: Layout) -> tuple[Tensor, Tensor]:
    """Returns the documents that continue from a history, and those that hand one on."""
    if layout.edges is not None:
        return layout.edges.first, layout.edges.last
    everyone = torch.arange(len(layout.cu_seqlens) - 1, device=layout.cu_seqlens.device)
    return everyone, everyone


def _from_earlier_ranks(kv: Tensor, layout: Layout, size: int) -> History:
    assert layout.split is not None and layout.split.before is not None
    return History(tails_from_earlier_ranks(kv, size, layout.split), counts=layout.split.before.clamp(max=size))


def _decode(q: Tensor, kv: Tensor, history: History) -> tuple[Tensor, State]:
    """Attends from one new token of each document, and moves the window on."""
    window = torch.cat([history.tails.to(kv.dtype), kv[:, None]], 1)
    counts = history.counts + 1
    size = window.shape[1]
    k, v = window.chunk(2, 2)
    return window_step(q, k, v, visible=newest(counts, size)), (window[:, 1:], counts.clamp(max=size - 1))


def _attend_to_history(q: Tensor, history: State, layout: Layout) -> Tensor:
    """Attends from queries `[N, H, D]` to their documents' keys so far, by way of one padded row for each document."""
    keys, values = history
    document = layout.token_documents()
    column = torch.arange(len(q), device=q.device) - layout.cu_seqlens[document]
    rows = q.new_zeros(len(keys), layout.longest, *q.shape[1:]).index_put((document, column), q)
    positions = layout.positions.new_zeros(rows.shape[:2]).index_put((document, column), layout.positions)
    visible = torch.arange(keys.shape[2], device=q.device) <= positions[:, None, :, None]
    grouped = keys.shape[1] < q.shape[1]
    o = F.scaled_dot_product_attention(rows.transpose(1, 2), keys, values, attn_mask=visible, enable_gqa=grouped)
    return o.transpose(1, 2)[document, column]
