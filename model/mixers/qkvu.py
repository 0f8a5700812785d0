"""The token mixer of the released 385M, 1B and 7B TransNormerLLM: linear attention with a linear gate of full rank."""

import torch.nn.functional as F
from torch import Tensor

from ..architecture import Architecture
from ..layers import linear, stacked_linear
from ..layout import Layout
from ..mixer import State
from ..parts.sublayer import Sublayer
from .linear import LinearAttention


class QkvuAttention(LinearAttention):
    """`(u * norm(attention(q, k, v))) Wo`, where `q, k = silu(x Wqk)` and `v, u = x Wvu`."""

    format_version = 2
    own_keys = tuple(key for key in LinearAttention.own_keys if key != "gate_rank")

    def _add_projections(self, architecture: Architecture) -> None:
        d = architecture.hidden_size
        self.qk = stacked_linear(d, [d, d])  # apart from v and u, so that an FP8 matmul can end in SiLU
        self.vu = stacked_linear(d, [d, d])
        self.out = linear(d, d)

    def mix_fused(
        self, sublayer: Sublayer, layout: Layout, state: State | None, want_state: bool
    ) -> tuple[Tensor, State | None]:
        q, k, v, u, log_decay = self._project(sublayer, layout)
        o, state = self._attend(q, k, v, log_decay, layout, state, want_state)
        return self._gate(sublayer, o, u), state

    def step_fused(self, sublayer: Sublayer, layout: Layout, state: State) -> tuple[Tensor, State | None]:
        q, k, v, u, log_decay = self._project(sublayer, layout)
        q, k, v = (part.transpose(0, 1) for part in (q, k, v))  # one row for each document
        o, following = self._attend_once(q, k, v, log_decay, layout, state, silu=False)
        return self._gate(sublayer, o, u), following

    def _project(self, sublayer: Sublayer, layout: Layout) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Returns q, k and v as one row `[1, N, H, K]`, the gate u `[N, d]`, and the decay."""
        layers = [self.qk, self.vu] if self.decay.step is None else [self.qk, self.vu, self.decay.step]
        activated = sublayer.can_apply_silu
        qk, vu, *steps = sublayer.project(*layers, silu=activated)
        q, k = self._as_heads(qk if activated else F.silu(qk))[None].chunk(2, 2)
        if self.lrpe is not None:
            q, k = self.lrpe(q, k, layout.positions)
        v, u = vu.chunk(2, -1)
        return q, k, self._as_heads(v)[None], u, self.decay.given(steps[0] if steps else None, u.dtype)

    def _gate(self, sublayer: Sublayer, o: Tensor, gate: Tensor) -> Tensor:
        """Computes `(gate * norm(o)) Wo`."""
        return sublayer.output((gate * self.norm(o.view(gate.shape))).to(gate.dtype), self.out)

    @classmethod
    def gains_from_compiling(cls, architecture: Architecture) -> bool:
        return True
