"""Multi-head latent attention (MLA, arXiv 2405.04434), as Kimi Linear and Ling 3.0 compute it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.baselines.softmax import softmax_attention, softmax_kernel_name
from ...kernels.latent.step import MAX_LATENT_RANK, latent_step
from ...kernels.window.attention import MAX_HEAD_SIZE, window_attention
from ...kernels.window.history import prepend
from ..architecture import Architecture
from ..layers import linear, widened
from ..layout import Layout, extend_history
from ..mixer import OptimizerRole, State, Use
from ..parts.attention import attend_to_history, check_packing, check_precision, history_from_earlier_ranks
from ..parts.rotary import Rotary, check_yarn, head_size
from ..parts.sublayer import FusedMixer, Sublayer

LATENT_EPS = 1e-6  # transformers' classes normalise the latents with this, whatever the model's other norms have.


class LatentSizes(NamedTuple):
    rank: int  # of the latent
    own: int  # the channels of a key that each head computes from the latent
    shared: int  # the channels of a key that all heads share
    rotated: int  # the first so many of the shared channels have rotary embeddings
    value: int

    @classmethod
    def of(cls, architecture: Architecture) -> "LatentSizes":
        """Returns a model's sizes. By default they have the proportions of DeepSeek's, Kimi's and Ling's."""
        own = head_size(architecture)
        shared = architecture.mla_shared_size or max(1, own // 2)
        rotated = int(shared * architecture.rotary_fraction)
        return cls(architecture.mla_rank or 4 * own, own, shared, rotated, architecture.mla_value_size or own)

    @property
    def key(self) -> int:
        return self.own + self.shared


class LatentAttention(FusedMixer):
    """Softmax attention in which all heads compute their keys and values from one narrow latent of each token.

        c, s = x Wkv        k_h, v_h = norm(c) Wup_h        o_h = attend(x Wq_h, [k_h, s], v_h)

    Rotary embeddings turn neighbouring channels of the shared key s and of the matching part of q. `softmax_gate`
    multiplies each head's output by one sigmoid. With `mla_query_rank`, q also comes from a normalised latent.

    The state is `[norm(c), s]` of all tokens so far, `[documents, 1, positions, width]`, or in slots
    `[rows, capacity, width]`.
    """

    format_version = 4
    own_keys = (
        "mla_rank", "mla_query_rank", "mla_shared_size", "mla_value_size", "softmax_head_size", "softmax_gate",
        "softmax_kernel", "rotary_fraction", "rope_base", "rope_factor", "rope_original_length", "rope_stretch",
    )  # fmt: skip

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        d, query_rank = architecture.hidden_size, architecture.mla_query_rank
        self.heads = H = architecture.num_attention_heads
        self.sizes = sizes = LatentSizes.of(architecture)
        self.backend = architecture.backend
        self.kernel = architecture.softmax_kernel
        eps = architecture.norm_eps if "ling" in architecture.mixers else LATENT_EPS  # Ling 2.6 has one for all norms.
        self.q = linear(d, query_rank or H * sizes.key)
        self.q_norm = None if query_rank is None else nn.RMSNorm(query_rank, eps)
        self.q_up = None if query_rank is None else linear(query_rank, H * sizes.key)
        self.kv = linear(d, sizes.rank + sizes.shared)
        self.kv_norm = nn.RMSNorm(sizes.rank, eps)
        self.kv_up = linear(sizes.rank, H * (sizes.own + sizes.value))  # each head's key, and then its value
        self.gate = linear(d, H) if architecture.softmax_gate else None
        self.out = linear(H * sizes.value, d)
        self.frequencies = Rotary(architecture, sizes.rotated)

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        q, latent, gate = self._read(sublayer, layout)
        if layout.in_slots and state is not None:
            o = self._decode(q, latent[:, 0], state[0], layout)
        elif state is not None:
            state = extend_history(state, (latent,), layout)
            history = self._expand(state[0].transpose(1, 2))
            o = attend_to_history(q, tuple(x.transpose(1, 2) for x in history), layout)
        else:
            state = extend_history(None, (latent,), layout) if want_state else None
            o = self._attend_within_rows(q, latent, layout)
        if gate is not None:
            o = (o * widened(gate).sigmoid()[..., None]).to(o.dtype)
        return sublayer.output(o.flatten(1), self.out), state if want_state else None

    def _read(self, sublayer: Sublayer, layout: Layout) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns q `[N, H, key]`, the latent with the shared key `[N, 1, width]`, and any gate's logits `[N, H]`."""
        q, kv, *gate = sublayer.project(*(layer for layer in (self.q, self.kv, self.gate) if layer is not None))
        if self.q_up is not None and self.q_norm is not None:
            q = self.q_up(_normalised(q, self.q_norm))
        q = q.unflatten(1, (self.heads, -1))
        c, shared = kv[:, None].split([self.sizes.rank, self.sizes.shared], 2)
        if self.sizes.rotated:
            waves = self.frequencies.waves(layout.positions)
            q, shared = _rotated(q, waves, first=self.sizes.own), _rotated(shared, waves, first=0)
        return q, torch.cat([_normalised(c, self.kv_norm), shared], 2), gate[0] if gate else None

    def _expand(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the keys `[..., H, key]` and the values `[..., H, value]` of latents `[..., 1, width]`."""
        c, shared = latent.split([self.sizes.rank, self.sizes.shared], -1)
        own, v = self.kv_up(c.squeeze(-2)).unflatten(-1, (self.heads, -1)).split([self.sizes.own, self.sizes.value], -1)
        return torch.cat([own, shared.expand(*own.shape[:-1], -1)], -1), v

    def _attend_within_rows(self, q: Tensor, latent: Tensor, layout: Layout) -> Tensor:
        """Attends within documents that begin in this pass. Earlier ranks send their latents, and not their keys."""
        own = keys = layout.cu_seqlens
        if layout.split is not None:
            history = history_from_earlier_ranks(latent, layout, size=layout.split.length)
            latent, keys = prepend(history, layout.split.edges.first, latent, own, documents=layout.token_places()[0])
        # The kernels take one size for keys and values, and scale the scores by it.
        size = max(self.sizes.key, self.sizes.value)
        q = q if size == self.sizes.key else q * (size / self.sizes.key) ** 0.5
        q, k, v = (x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2])) for x in (q, *self._expand(latent)))
        if layout.split is None and not q.is_meta:  # On the meta device, PyTorch's attention saves all scores.
            o = softmax_attention(q, k, v, own, layout.longest, layout.equal, self.kernel)
        else:
            o, _ = window_attention(q, k, v, own, keys, None, self.backend)
        return o[..., : self.sizes.value]

    def _decode(self, q: Tensor, latent: Tensor, cache: Tensor, layout: Layout) -> Tensor:
        """Attends to the cached latents themselves, with `Wup` moved to the query and to the output."""
        rank, own, shared, _, value = self.sizes
        is_bare = type(self.kv_up) is nn.Linear  # An adapter's weight lacks its update.
        up = self.kv_up.weight if is_bare else self.kv_up(torch.eye(rank, dtype=q.dtype, device=q.device)).T
        to_key, to_value = up.unflatten(0, (self.heads, -1)).split([own, value], 1)
        q_own, q_shared = q.transpose(0, 1).split([own, shared], 2)
        q = torch.cat([q_own @ to_key, q_shared], 2).transpose(0, 1)
        mean_latent = latent_step(q, latent, cache, layout.positions, rank, self.sizes.key**-0.5, self.backend)
        return (mean_latent.transpose(0, 1) @ to_value.mT).transpose(0, 1)

    def empty_slots(self, rows: int, capacity: int, device: torch.device) -> State:
        return (torch.zeros(rows, capacity, self.kv.out_features, dtype=self.out.weight.dtype, device=device),)

    def fill_slot(self, slot: State, state: State | None, length: int) -> None:
        slot[0].zero_()
        if state is not None:
            slot[0][:, :length] = state[0][:, 0, :length]

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        return {} if self.gate is None else {"gate.weight": OptimizerRole.DECAYED}  # each row is one head's gate

    @classmethod
    def can_split(cls, architecture: Architecture) -> bool:
        return True

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        return True

    @classmethod
    def divides_width(cls, architecture: Architecture) -> bool:
        return architecture.softmax_head_size is None

    @classmethod
    def check(cls, architecture: Architecture, layers: list[int]) -> None:
        sizes, fraction = LatentSizes.of(architecture), architecture.rotary_fraction
        if sizes.rotated % 2 or (sizes.rotated == 0 and fraction > 0):
            raise ValueError(
                f"Rotary embeddings turn pairs of channels, and model.rotary_fraction={fraction} of mla's "
                f"{sizes.shared} shared ones is {sizes.rotated}. Change that key or model.mla_shared_size."
            )
        check_yarn(architecture)

    @classmethod
    def check_use(cls, architecture: Architecture, use: Use) -> None:
        check_packing(architecture, use)

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        check_precision(device, dtype)
        sizes = LatentSizes.of(architecture)
        if device.type == "cuda" and (max(sizes.key, sizes.value) > MAX_HEAD_SIZE or sizes.rank > MAX_LATENT_RANK):
            raise ValueError(
                f"On a GPU, mla takes keys and values of up to {MAX_HEAD_SIZE} channels and a latent of up to "
                f"{MAX_LATENT_RANK}, not {sizes.key}, {sizes.value} and {sizes.rank}. Lower model.softmax_head_size, "
                "model.mla_shared_size, model.mla_value_size or model.mla_rank."
            )

    def flops_per_token(self, context: float) -> float:
        return 2 * context * self.heads * (self.sizes.key + self.sizes.value)

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        backend = BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]
        return f"Latent attention on {softmax_kernel_name(self.kernel, device)} ({backend} for split rows)"


def _normalised(x: Tensor, norm: nn.RMSNorm) -> Tensor:
    """Applies the norm and keeps the dtype of x, which under autocast is not that of the norm's weight."""
    return norm(x.to(norm.weight.dtype)).to(x.dtype)


def _rotated(x: Tensor, waves: Tensor, first: int) -> Tensor:
    """Turns neighbouring channels of x `[N, heads, D]`, from its channel `first` on, by waves `[N, 2, pairs]`."""
    before, turning, after = x.tensor_split([first, first + 2 * waves.shape[2]], 2)
    a, b = turning.unflatten(2, (-1, 2)).unbind(3)
    cos, sin = waves.chunk(2, 1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], 3).flatten(2)
    return torch.cat([before, turned.to(x.dtype), after], 2)
