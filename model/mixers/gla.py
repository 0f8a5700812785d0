"""Gated linear attention (arXiv 2312.06635): each token chooses a decay for each row of the state."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.attention import lightning_attention
from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.lightning.step import attention_step
from ..architecture import Architecture
from ..layers import linear, stacked_linear, widened
from ..layout import Layout
from ..mixer import OptimizerRole, State
from ..parts.gated_state import check_state_size
from ..parts.sublayer import FusedMixer, Sublayer

DECAY_RANK = 16
TEMPERATURE = 16  # the decay is this root of a sigmoid, so that it starts near 1


class GatedLinearAttention(FusedMixer):
    """`S_t = diag(a_t) S_{t-1} + k_t^T v_t` and `o_t = q_t S_t / sqrt(K)`, then `(norm(o) * silu(x Wg)) Wo`.

    The decay is `a = sigmoid(x W1 W2 + b)^(1/16)`. The norm is of each head.
    """

    format_version = 3
    card_title = "A gated linear attention language model"
    card_tag = "linear-attention"
    own_keys = ("state_heads", "state_key_size", "state_value_size")

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        d = architecture.hidden_size
        self.state_shape = H, K, V = _state_shape(architecture)
        self.backend = architecture.backend
        self.qkv = stacked_linear(d, [H * K, H * K, H * V])
        self.gate = linear(d, H * V)
        self.decay_down = linear(d, DECAY_RANK)
        self.decay_up = nn.Linear(DECAY_RANK, H * K)
        self.norm = nn.RMSNorm(V, architecture.norm_eps)
        self.out = linear(H * V, d)

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        tokens, gate = self._read(sublayer)
        q, k, v, log_decay = (x[None] for x in tokens)
        o, S = lightning_attention(
            q,
            k,
            v,
            log_decay,
            initial_state=None if state is None else state[0],
            output_final_state=want_state,
            cu_seqlens=layout.cu_seqlens,
            backend=self.backend,
        )
        return self._write(sublayer, o[0], gate), None if S is None else (S,)

    def step_fused(self, sublayer: Sublayer, layout: Layout, state: State) -> tuple[Tensor, State | None]:
        tokens, gate = self._read(sublayer)
        q, k, v, log_decay = (x[:, None] for x in tokens)
        o, S = attention_step(q, k, v, log_decay, state[0], backend=self.backend, overwrite=layout.in_slots)
        return self._write(sublayer, o[:, 0], gate), (S,)

    def _read(self, sublayer: Sublayer) -> tuple[list[Tensor], Tensor]:
        """Returns q, k, v and the log decay, each `[N, H, ...]`, and the gate before its SiLU."""
        H, K, V = self.state_shape
        qkv, gate, low_rank = sublayer.project(self.qkv, self.gate, self.decay_down)
        q, k, v = qkv.split([H * K, H * K, H * V], 1)
        log_decay = F.logsigmoid(widened(self.decay_up(low_rank))) / TEMPERATURE
        # The op refuses NaN. One from an earlier layer must reach the loss, as it does through v, and skip the update.
        log_decay = log_decay.nan_to_num().to(q.dtype)
        return [x.unflatten(1, (H, -1)) for x in (q * K**-0.5, k, v, log_decay)], gate

    def _write(self, sublayer: Sublayer, o: Tensor, gate: Tensor) -> Tensor:
        normed = F.rms_norm(widened(o), o.shape[2:], eps=self.norm.eps) * self.norm.weight
        return sublayer.output((normed.flatten(1) * F.silu(widened(gate))).to(gate.dtype), self.out)

    def empty_state(self, documents: int, device: torch.device) -> State:
        return (torch.zeros(documents, *self.state_shape, device=device),)

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        return dict.fromkeys(("decay_down.weight", "decay_up.weight"), OptimizerRole.DECAYED)

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        return True

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        _, K, V = _state_shape(architecture)
        check_state_size(K, V, resolve_backend(architecture.backend, device, dtype))

    def flops_per_token(self, context: float) -> float:
        H, K, V = self.state_shape
        return 4 * H * K * V

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        return f"Gated linear attention ({BACKEND_NAMES[resolve_backend(self.backend, device, dtype)]})"


def _state_shape(architecture: Architecture) -> tuple[int, int, int]:
    """Returns H, K and V. As in the paper, the keys are half as wide as the values."""
    return (
        architecture.state_heads or architecture.num_attention_heads,
        architecture.state_key_size or max(1, architecture.head_size // 2),
        architecture.state_value_size or architecture.head_size,
    )
