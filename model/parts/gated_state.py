"""The base class of Gated DeltaNet, KDA and Mamba-2: a state `[K, V]` in each head, with a data-dependent decay."""

import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.backend import resolve_backend
from ...kernels.dense.gated_norm import gated_norm
from ...kernels.handover import take_slot
from ...kernels.lightning.settings import MAX_HEAD_SIZE
from ...kernels.recurrence.steps import decay_and_strength
from ...kernels.short_conv.reference import Conv
from ..architecture import Architecture
from ..layers import linear, stacked_linear
from ..layout import Layout
from ..mixer import OptimizerRole, State
from .short_conv import TAPS, conv_over, first_taps
from .sublayer import FusedMixer, Sublayer

FIRST_RATES = (1.0, 16.0)  # As in Mamba-2, each head's initial rate is drawn uniformly from this range.
FIRST_STEPS = (1e-3, 1e-1)  # The logarithm of its initial step is drawn uniformly between those of these two.


class Heads(NamedTuple):
    value_heads: int  # H
    key_heads: int  # G
    key_size: int  # K
    value_size: int  # V

    @property
    def widths(self) -> list[int]:
        """Returns the widths of q, k and v."""
        return [self.key_heads * self.key_size] * 2 + [self.value_heads * self.value_size]


class Tokens(NamedTuple):
    """The inputs of the convolution and of the recurrence."""

    qkv: Tensor  # [N, sum(widths)]
    conv: Conv
    log_decay: Tensor  # [N, H] in fp32 or more, or the logits [N, H, K] of KDA's forget gate
    strength: Tensor  # [N, H], in fp32 or more: the delta rule's beta, or Mamba-2's step


class Outputs(NamedTuple):
    o: Tensor  # [1, N, H, V], or in decoding [N, 1, H, V]
    S: Tensor | None
    shortcut: Tensor | None = None  # [N, H V], which is added to o


class GatedState(FusedMixer):
    """`q, k, v = silu(conv(x Wqkv))` feed a recurrence, whose outputs pass a norm and the gate `silu(x Wg)`, and `Wo`.

    A subclass defines the recurrence and `norm`. Its state is the recurrence's, and the convolution's tail.
    """

    CONTROLS: ClassVar[int]  # how many numbers each token gives each head, such as its step
    GATE_FIRST: ClassVar[bool]  # whether the gate comes before the norm
    SIGMOID_GATE: ClassVar[bool] = False  # whether a sigmoid replaces the SiLU of the gate
    norm: nn.RMSNorm
    format_version = 3
    card_tag = "linear-attention"
    own_keys: ClassVar[tuple[str, ...]] = ("state_heads", "state_key_size", "state_value_size")

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        d = architecture.hidden_size
        self.heads = heads = self.heads_of(architecture)
        self.backend = architecture.backend
        self.qkv = stacked_linear(d, heads.widths)
        self.gate = linear(d, heads.value_heads * heads.value_size)
        self.controls = linear(d, self.CONTROLS * heads.value_heads)
        self.out = linear(heads.value_heads * heads.value_size, d)
        self.taps = nn.Parameter(torch.zeros(TAPS, sum(heads.widths)))  # tap i weighs the token i places back
        self.conv_bias: nn.Parameter | None = None
        self.log_rate = nn.Parameter(torch.zeros(heads.value_heads))
        self.step_bias = nn.Parameter(torch.zeros(heads.value_heads))

    @classmethod
    def heads_of(cls, architecture: Architecture) -> Heads:
        raise NotImplementedError

    def recur(self, tokens: Tokens, layout: Layout, S: Tensor | None, want_state: bool) -> Outputs:
        """Runs the convolution and the recurrence over all tokens. The result has the next S only if it is wanted."""
        raise NotImplementedError

    def recur_once(self, tokens: Tokens, S: Tensor, overwrite: bool) -> Outputs:
        """Does the work of `recur` for one token in each row, without gradients. It may `overwrite` S."""
        raise NotImplementedError

    def project(self, sublayer: Sublayer) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns qkv, the gate before its activation, and the `log_decay` and the `strength` of `Tokens`."""
        qkv, gate, controls = sublayer.project(self.qkv, self.gate, self.controls)
        return qkv, gate, *decay_and_strength(controls, self.step_bias, self.log_rate, self.backend)

    def prepare(self, layout: Layout) -> Layout:
        return layout._replace(places=layout.token_places())

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        S, tail = state or (None, None)
        tokens, gate, tail = self._read(sublayer, layout, tail, want_state)
        outputs = self.recur(tokens, layout, S, want_state)
        return self._write(sublayer, outputs, gate), None if outputs.S is None or tail is None else (outputs.S, tail)

    def step_fused(self, sublayer: Sublayer, layout: Layout, state: State) -> tuple[Tensor, State | None]:
        tokens, gate, tail = self._read(sublayer, layout, state[1], want_state=True)
        outputs = self.recur_once(tokens, state[0], overwrite=layout.in_slots)
        assert outputs.S is not None and tail is not None
        return self._write(sublayer, outputs, gate), (outputs.S, tail)

    def _read(
        self, sublayer: Sublayer, layout: Layout, tail: Tensor | None, want_state: bool
    ) -> tuple[Tokens, Tensor, Tensor | None]:
        """Returns the tokens, the gate before its activation, and the next tail if it is wanted."""
        qkv, gate, log_decay, strength = self.project(sublayer)
        if want_state or layout.split is not None:
            take_slot(qkv)  # The tail adds a gradient of its own, so the convolution must not round its part alone.
        conv, tail = conv_over(qkv, self.taps, layout, tail, want_state)
        return Tokens(qkv, conv, log_decay, strength), gate, tail

    def _write(self, sublayer: Sublayer, outputs: Outputs, gate: Tensor) -> Tensor:
        weight, eps = self.norm.weight, self.norm.eps
        assert eps is not None
        o = outputs.o.reshape(gate.shape)  # Indexing its one row would make the backward pass copy the gradient.
        y = gated_norm(
            o,
            gate,
            weight,
            eps,
            self.backend,
            gate_first=self.GATE_FIRST,
            sigmoid=self.SIGMOID_GATE,
            shortcut=outputs.shortcut,
        )
        return sublayer.output(y, self.out)

    def empty_state(self, documents: int, device: torch.device) -> State:
        H, _, K, V = self.heads
        tail = torch.zeros(documents, TAPS - 1, self.qkv.out_features, dtype=self.taps.dtype, device=device)
        return torch.zeros(documents, H, K, V, device=device), tail

    def initial_values(self) -> dict[str, Tensor]:
        H = self.heads.value_heads
        return {
            "step_bias": first_step_bias(H),
            "taps": first_taps(self.qkv.out_features),
            "log_rate": torch.empty(H, dtype=torch.float32).uniform_(*FIRST_RATES).log(),
        }

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        return {"controls.weight": OptimizerRole.DECAYED}  # each of its few rows sets a gate of its own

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
        return architecture.state_key_size is None or architecture.state_value_size is None

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        _, _, K, V = cls.heads_of(architecture)
        check_state_size(K, V, resolve_backend(architecture.backend, device, dtype))


def check_state_size(K: int, V: int, backend: str) -> None:
    if max(K, V) > MAX_HEAD_SIZE and backend == "triton":
        raise ValueError(
            f"The Triton kernels take states of up to {MAX_HEAD_SIZE} x {MAX_HEAD_SIZE}, and this model's are "
            f"{K} x {V}. Lower model.state_key_size and model.state_value_size, or set model.backend=torch."
        )


def first_step_bias(count: int) -> Tensor:
    """Returns random values whose softplus lies within `FIRST_STEPS`."""
    steps = torch.empty(count, dtype=torch.float32).uniform_(*map(math.log, FIRST_STEPS)).exp()
    return steps.expm1().log()
