"""TransNormerLLM's token mixer: gated linear attention with a decay per head."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.attention import fused_lightning_attention, lightning_attention
from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.baselines.quadratic import quadratic_attention
from ...kernels.dense.lrpe import lrpe_qkv
from ...kernels.lightning.settings import MAX_HEAD_SIZE
from ...kernels.lightning.step import attention_step
from ..architecture import Architecture
from ..layers import Constant, cos_sin, linear, stacked_linear
from ..layout import Layout
from ..mixer import State, Use
from ..parts.sublayer import FusedMixer, Sublayer


def slopes(schedule: str, heads: int, layer: int, layers: int) -> list[float]:
    """Returns `-log a` for each head of a layer."""
    if schedule == "fla":
        return [8 * h / heads * (1 - layer / layers) for h in range(heads)]
    if schedule == "retnet":
        return [-math.log1p(-(2.0 ** (-5 - h))) for h in range(heads)]
    whole = 1 << (heads.bit_length() - 1)  # ALiBi: heads beyond a power of two fall between the others
    ranks = [*range(1, whole + 1), *(h + 0.5 for h in range(heads - whole))]
    return [2 ** (-8 * rank / whole) * (1 - layer / max(layers - 1, 1) + 1e-5) for rank in ranks]


def lrpe_angles(channels: int) -> list[float]:
    """Returns LRPE's theta for each channel, in radians per token."""
    return [10000 ** (-2 * i / channels) for i in range(channels)]


class Decay(nn.Module):
    """`log a = -slope`, times `exp(offset)` if it is learned, and then times `softplus(x W) / ln 2` for each token."""

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        heads = architecture.num_attention_heads
        kind = architecture.decay
        own_slopes = slopes(architecture.decay_schedule, heads, layer, architecture.num_hidden_layers)
        self.fixed = Constant([-slope for slope in own_slopes])  # Storing it as the kernels take it saves a launch.
        self.offset = None if kind == "fixed" else nn.Parameter(torch.zeros(heads))  # starts at 0: safe in bf16
        self.step = linear(architecture.hidden_size, heads) if kind == "per_token" else None

    def forward(self, x: Tensor) -> Tensor:
        """Returns `log a`, as `[H]` or, per token, `[1, N, H]`."""
        return self.given(None if self.step is None else self.step(x), x.dtype)

    def slopes(self) -> Tensor:
        """Returns each head's slope before any learned or per-token factor, in fp64."""
        return -self.fixed()

    def given(self, steps: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Returns `log a` from `steps = x W`, which only a decay per token has."""
        log_decay = self.fixed().to(torch.promote_types(dtype, torch.float32))
        if self.offset is not None:
            log_decay = log_decay * self.offset.to(log_decay.dtype).exp()
        if steps is not None:
            log_decay = log_decay * F.softplus(steps.to(log_decay.dtype))[None] / math.log(2)
        return log_decay


class Lrpe(nn.Module):
    """Linearised relative positions: `x -> [x cos(theta t), x sin(theta t)]`, so q . k depends on the distance."""

    def __init__(self, channels: int, learned: bool) -> None:
        super().__init__()
        self.frequencies = Constant([angle / math.tau for angle in lrpe_angles(channels)])
        self.relative_offset = nn.Parameter(torch.zeros(channels)) if learned else None  # starts at 0: safe in bf16

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = self.frequencies()
        if self.relative_offset is not None:
            frequencies = frequencies * (1 + self.relative_offset.double())
        waves = cos_sin(positions, frequencies.view(q.shape[2:])).unflatten(0, q.shape[:2])
        q, k = ((x.unsqueeze(-2) * waves).to(x.dtype).flatten(-2) for x in (q, k))
        return q, k


class LinearAttention(FusedMixer):
    """`(norm(attention(q, k, v)) * sigmoid(x Wdown Wup)) Wo`, where `q, k, v = silu(x Wqkv)`."""

    card_title = "A TransNormerLLM-style language model"
    card_tag = "linear-attention"
    own_keys: ClassVar[tuple[str, ...]] = (
        "decay", "decay_schedule", "gate_rank", "lrpe_layers", "learn_lrpe", "linear_kernel",
    )  # fmt: skip

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        d = architecture.hidden_size
        self.heads = architecture.num_attention_heads
        self.head_size = architecture.head_size
        self.backend = architecture.backend
        self.quadratic = architecture.linear_kernel == "lightning1"
        self._add_projections(architecture)
        self.norm = nn.RMSNorm(d, architecture.norm_eps, elementwise_affine=False)
        self.decay = Decay(architecture, layer)
        self.lrpe = Lrpe(d, architecture.learn_lrpe) if layer in architecture.lrpe_layers else None
        self.key_size = self.head_size * (1 if self.lrpe is None else 2)
        # Only Lightning Attention-2 with a fixed decay and no LRPE can join the projection before it.
        self._is_basic = self.lrpe is None and architecture.decay == "fixed" and not self.quadratic

    def _add_projections(self, architecture: Architecture) -> None:
        d = architecture.hidden_size
        rank = architecture.gate_rank or architecture.head_size
        self.qkv = stacked_linear(d, [d, d, d])
        self.out = linear(d, d)
        self.gate_down = linear(d, rank)
        self.gate_up = linear(rank, d)

    def initial_values(self) -> dict[str, Tensor]:
        return {name: torch.zeros_like(x) for name, x in self.named_parameters() if name.endswith("offset")}

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        layers = self._first_layers()
        stands_alone = state is None and not want_state and layout.split is None
        if stands_alone and self._is_basic and sublayer.can_join(*layers):
            log_decay = self.decay.given(None, torch.float32)
            o, narrow_gate = sublayer.project_and_attend(*layers, log_decay=log_decay, cu_seqlens=layout.cu_seqlens)
            return self._gate(sublayer, o, narrow_gate), None
        activated = sublayer.can_apply_silu
        projected, *steps, narrow_gate = sublayer.project(*layers, silu=activated)
        qkv = self._as_heads(projected)[None]  # one row, which cu_seqlens cuts into documents
        log_decay = self.decay.given(steps[0] if steps else None, projected.dtype)
        if self.lrpe is None and not self._runs_quadratic(state, want_state):  # the kernel can apply the SiLU
            options = self._kernel_options(layout, state, want_state)
            o, final = fused_lightning_attention(qkv, log_decay, silu=not activated, **options)
            state = None if final is None else (final,)
        else:
            o, state = self._attend(*self._split(qkv, layout, activated), log_decay, layout, state, want_state)
        return self._gate(sublayer, o, narrow_gate), state

    def step_fused(self, sublayer: Sublayer, layout: Layout, state: State) -> tuple[Tensor, State | None]:
        projected, *steps, narrow_gate = sublayer.project(*self._first_layers())
        qkv = self._as_heads(projected)[:, None]  # one row for each document
        kernel_applies_silu = self.lrpe is None
        if kernel_applies_silu:
            q, k, v = qkv.chunk(3, 2)
        elif layout.in_slots and not torch.compiler.is_compiling():  # LRPE is then one launch
            q, k, v = self._split(F.silu(qkv), layout, activated=True)
        else:
            q, k, v = self._split(qkv, layout, activated=False)
        # The step takes a fixed decay as it is stored, which saves a launch in each layer.
        log_decay = self.decay.given(steps[0], projected.dtype) if steps else self.decay.given(None, torch.float64)
        o, following = self._attend_once(q, k, v, log_decay, layout, state, silu=kernel_applies_silu)
        return self._gate(sublayer, o, narrow_gate), following

    def _first_layers(self) -> list[nn.Linear]:
        return [self.qkv, self.gate_down] if self.decay.step is None else [self.qkv, self.decay.step, self.gate_down]

    def _attend_once(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, layout: Layout, state: State, silu: bool
    ) -> tuple[Tensor, State]:
        """Returns the outputs for one token in each row `[B, 1, H, K]`, and the next state."""
        if log_decay.ndim > 1:
            log_decay = log_decay.transpose(0, 1)
        o, following = attention_step(
            q, k, v, log_decay, state[0], silu=silu, backend=self.backend, overwrite=layout.in_slots
        )
        return o, (following,)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        """Returns the outputs for one row `[1, N, H, K]`, and the next state if wanted."""
        if self._runs_quadratic(state, want_state):
            return quadratic_attention(q, k, v, log_decay, cu_seqlens=layout.cu_seqlens, backend=self.backend), None
        o, final = lightning_attention(q, k, v, log_decay, **self._kernel_options(layout, state, want_state))
        return o, None if final is None else (final,)

    def _runs_quadratic(self, state: State | None, want_state: bool) -> bool:
        """Returns whether Lightning Attention-1 serves this pass. It has no state."""
        return self.quadratic and state is None and not want_state

    def _kernel_options(self, layout: Layout, state: State | None, want_state: bool) -> dict[str, Any]:
        return {
            "initial_state": None if state is None else state[0],
            "output_final_state": want_state,
            "cu_seqlens": layout.cu_seqlens,
            "backend": self.backend,
            "split": layout.split,
        }

    def _as_heads(self, projected: Tensor) -> Tensor:
        """Reshapes to `[N, heads, K]`. fp16 is widened, because the outputs outgrow it before their norm."""
        wide_enough = projected.float() if projected.dtype == torch.float16 else projected
        return wide_enough.view(-1, projected.shape[1] // self.head_size, self.head_size)

    def _split(self, qkv: Tensor, layout: Layout, activated: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q, k and v after SiLU, unless they are `activated` already, and after LRPE if the layer has it."""
        if activated and self.lrpe is not None and self.lrpe.relative_offset is None:
            return lrpe_qkv(qkv, layout.positions, self.lrpe.frequencies(), self.backend)
        q, k, v = (part if activated else F.silu(part) for part in qkv.chunk(3, 2))
        if self.lrpe is not None:
            q, k = self.lrpe(q, k, layout.positions)
        return q, k, v

    def _gate(self, sublayer: Sublayer, o: Tensor, gate: Tensor) -> Tensor:
        """Computes `(norm(o) * sigmoid(gate Wup)) Wo`."""
        y = o.view(-1, self.heads * self.head_size)
        return sublayer.low_rank_gated_output(y, gate, self.gate_up, self.norm, self.out)

    def empty_state(self, documents: int, device: torch.device) -> State:
        return (torch.zeros(documents, self.heads, self.key_size, self.head_size, device=device),)

    @classmethod
    def can_split(cls, architecture: Architecture) -> bool:
        return True

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        return True

    @classmethod
    def gains_from_compiling(cls, architecture: Architecture) -> bool:
        return architecture.learn_lrpe

    @classmethod
    def check(cls, architecture: Architecture, layers: list[int]) -> None:
        if architecture.linear_kernel == "lightning1" and architecture.decay != "fixed":
            raise ValueError(f"model.linear_kernel=lightning1 needs model.decay=fixed, not {architecture.decay}.")
        if not set(architecture.lrpe_layers) <= set(layers):
            raise ValueError(
                f"model.lrpe_layers={architecture.lrpe_layers} must be among the linear-attention layers, {layers}. "
                "model.lrpe_layers=[] turns LRPE off."
            )

    @classmethod
    def check_use(cls, architecture: Architecture, use: Use) -> None:
        if use.sliced and architecture.linear_kernel == "lightning1":
            raise ValueError(
                "Segments and sequence parallelism need a state of fixed size, and Lightning Attention-1 has none. "
                "Set model.linear_kernel=lightning2."
            )

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        key_size = architecture.head_size * (2 if architecture.lrpe_layers else 1)
        if key_size > MAX_HEAD_SIZE and resolve_backend(architecture.backend, device, dtype) == "triton":
            raise ValueError(
                f"The Triton kernels take keys of up to {MAX_HEAD_SIZE} values, and this model's have {key_size} (LRPE "
                "doubles them). Raise model.num_attention_heads, or set model.lrpe_layers=[] or model.backend=torch."
            )

    def flops_per_token(self, context: float) -> float:
        K, V = self.key_size, self.head_size
        return self.heads * (2 * context * (K + V) if self.quadratic else 4 * K * V)

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        backend = BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]
        return f"Lightning Attention-{1 if self.quadratic else 2} ({backend})"
