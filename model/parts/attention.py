"""What all softmax-attention mixers share: the projections, the heads, and the keys from before a pass."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.baselines.rotary import rotate_qkv
from ...kernels.tails import tails_from_earlier_ranks
from ...kernels.window.attention import MAX_HEAD_SIZE
from ...kernels.window.heads import split_heads
from ...kernels.window.history import History, prepend
from ...kernels.window.ring import fill_ring
from ..architecture import Architecture
from ..layers import linear, stacked_linear
from ..layout import Layout
from ..mixer import OptimizerRole, State, Use
from .rotary import Rotary, check_rotary, head_size, head_size_keys
from .sublayer import FusedMixer, Sublayer


class AttentionLayer(FusedMixer):
    """`attend(q, k, v) Wo`, where `q, k, v = x Wqkv`, and q and k are rotated by their positions.

    `qkv_bias` adds a bias to q, k and v. `qk_norm` makes each head of q and k `(1 + offset) x / rms(x)` before its
    rotation, and `softmax_gate` multiplies the attention's output by `sigmoid(x Wg)`. With `value_embeddings`, v gains
    `sqrt(D) E[id]`, where E is this layer's own table and id is the token's.

    Unless a subclass bounds it, the state is all keys and values so far, each `[documents, G, positions, D]`. In slots
    they are one tensor, `[rows, capacity, 2 G, D]`.
    """

    own_keys: ClassVar[tuple[str, ...]] = (
        "queries_per_key", "qk_norm", "softmax_gate", "softmax_head_size", "rotary_fraction", "rope_base",
        "rope_factor", "rope_original_length", "rope_stretch", "qkv_bias", "value_embeddings",
    )  # fmt: skip

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        d = architecture.hidden_size
        self.heads = architecture.num_attention_heads
        self.key_heads = self.heads // architecture.queries_per_key
        self.head_size = head_size(architecture)
        self.eps = architecture.norm_eps
        self.backend = architecture.backend
        width = self.heads * self.head_size
        key_width = self.key_heads * self.head_size
        self.qkv = stacked_linear(d, [width, key_width, key_width])
        # The bias is no part of the linear layer, because the fused matmuls take none.
        self.qkv_bias = nn.Parameter(torch.zeros(width + 2 * key_width)) if architecture.qkv_bias else None
        self.out = linear(width, d)
        self.gate = linear(d, width) if architecture.softmax_gate else None
        self.gain_offset = nn.Parameter(torch.zeros(2, self.head_size)) if architecture.qk_norm else None  # of q and k
        self.value_embedding = None
        if architecture.value_embeddings:
            assert architecture.vocab_size is not None
            self.value_embedding = nn.Embedding(architecture.vocab_size, key_width)
        self.frequencies = Rotary(architecture)
        self.has_llama_heads = key_width == width and architecture.rotary_fraction == 1 and not architecture.qk_norm

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        """Returns the outputs `[N, H, D]` and the next state, from q `[N, H, D]`, and k and v `[N, G, D]`."""
        raise NotImplementedError

    def initial_values(self) -> dict[str, Tensor]:
        gains = {} if self.gain_offset is None else {"gain_offset": torch.zeros(2, self.head_size)}
        return gains | ({} if self.qkv_bias is None else {"qkv_bias": torch.zeros(self.qkv.out_features)})

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        return {} if self.gain_offset is None else {"gain_offset": OptimizerRole.UNDECAYED}

    def prepare(self, layout: Layout) -> Layout:
        return layout._replace(rotary=self.frequencies.waves(layout.positions))

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        layers = [self.qkv] if self.gate is None else [self.qkv, self.gate]
        if self.has_llama_heads and self.qkv_bias is None and layout.rotary is not None and sublayer.can_join(*layers):
            q, k, v, *gate = sublayer.project_and_rotate(*layers, waves=layout.rotary)
        else:
            qkv, *gate = sublayer.project(*layers)
            q, k, v = self._heads(qkv if self.qkv_bias is None else qkv + self.qkv_bias.to(qkv.dtype), layout)
        if self.value_embedding is not None:
            embedded = self.value_embedding(layout.input_ids).view(v.shape).to(v.dtype)
            v = v.add(embedded, alpha=self.head_size**0.5)
        o, state = self.attend(q, k, v, layout, state, want_state)
        y = o.flatten(1)
        y = sublayer.gated_output(y, gate[0], None, self.out) if gate else sublayer.output(y, self.out)
        return y, state if want_state else None

    def _heads(self, projected: Tensor, layout: Layout) -> list[Tensor]:
        assert layout.rotary is not None, "the layout must pass through `prepare`"
        qkv = projected.view(-1, self.heads + 2 * self.key_heads, self.head_size)
        if self.has_llama_heads:
            return rotate_qkv(qkv, layout.rotary, self.backend)
        wide = torch.promote_types(qkv.dtype, torch.float32)
        gains = None if self.gain_offset is None else 1 + self.gain_offset.to(wide)
        return split_heads(qkv, self.heads, layout.rotary, gains, self.eps, self.backend)

    def empty_slots(self, rows: int, capacity: int, device: torch.device) -> State:
        shape = (rows, capacity, 2 * self.key_heads, self.head_size)
        return (torch.zeros(shape, dtype=self.out.weight.dtype, device=device),)

    def fill_slot(self, slot: State, state: State | None, length: int) -> None:
        if state is None:
            slot[0].zero_()
        else:
            fill_ring(slot[0], torch.cat([x[:, :, :length] for x in state], 1).transpose(1, 2), length)

    @classmethod
    def can_split(cls, architecture: Architecture) -> bool:
        return True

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
        check_rotary(architecture)
        if architecture.num_attention_heads % architecture.queries_per_key:
            raise ValueError(
                f"model.queries_per_key={architecture.queries_per_key} must divide "
                f"model.num_attention_heads={architecture.num_attention_heads}."
            )

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        check_precision(device, dtype)


def check_precision(device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cuda" and dtype == torch.float32:
        raise ValueError(
            "The softmax-attention kernels do not run in fp32 on a GPU. "
            "Set train.precision=bf16 for a run, and dtype=bf16 or device=cpu for a trained model."
        )


def check_packing(architecture: Architecture, use: Use) -> None:
    if use.packed and architecture.softmax_kernel == "cudnn":
        raise ValueError(
            "model.softmax_kernel=cudnn cannot keep packed documents apart, which data.reset_documents=true asks "
            "for. Set data.reset_documents=false or model.softmax_kernel=flash."
        )


def check_head_size(architecture: Architecture, subject: str) -> None:
    """Refuses heads that our Triton kernels do not take. `subject` says what needs those, and ends with its verb."""
    if (size := head_size(architecture)) > MAX_HEAD_SIZE:
        raise ValueError(
            f"{subject} a head size of at most {MAX_HEAD_SIZE}, not {size}. Change {head_size_keys(architecture)}."
        )


def mean_keys(context: float, most: int) -> float:
    """Returns how many keys a query sees on average in a document of `2 context` tokens, if none sees over `most`."""
    return context if 2 * context <= most else most - most**2 / (4 * context)


def history_from_earlier_ranks(kv: Tensor, layout: Layout, size: int) -> History:
    """Fetches the last `size` keys and values that each row's first document has on the earlier ranks."""
    assert layout.split is not None and layout.split.before is not None
    return History(tails_from_earlier_ranks(kv, size, layout.split), counts=layout.split.before.clamp(max=size))


def with_earlier_ranks(k: Tensor, v: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Completes this rank's documents with all their keys and values from earlier ranks. Also returns their bounds."""
    assert layout.split is not None
    kv = torch.cat([k, v], 1)
    history = history_from_earlier_ranks(kv, layout, size=layout.split.length)
    kv, bounds = prepend(history, layout.split.edges.first, kv, layout.cu_seqlens, documents=layout.token_places()[0])
    k, v = kv.chunk(2, 1)
    return k, v, bounds


def attend_to_history(q: Tensor, history: State, layout: Layout) -> Tensor:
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
