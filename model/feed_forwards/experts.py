"""A mixture of experts that drops no token. docs/guides/experts.md explains its keys."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from ...kernels.backend import BACKEND_NAMES
from ...kernels.experts.mixture import Glus, Mixture, grouped_backend, kernels_fit
from ...kernels.experts.routing import Routing
from ...kernels.experts.rule import Rule
from ..architecture import Architecture
from ..component import OptimizerRole
from ..feed_forward import Auxiliary
from ..layers import Matrices, start_with_std
from ..layout import Layout
from ..parts.sublayer import FusedFeedForward, Sublayer


class Experts(FusedFeedForward):
    """Sends each token to K of E GLUs, and adds a shared GLU that every token passes through.

    Two things keep the experts equally busy. A *balancing bias* (arXiv 2408.15664) is added to the scores for choosing
    only, and after each step moves towards the experts that got too few tokens. A *balancing loss* (arXiv 2101.03961)
    is `sum_e load_e * mean_score_e`, where an expert's load is its tokens over its fair share.

    In a run of tnl's, the loads are those of the whole previous step. The loss is then a plain mean over tokens, so
    micro-batches, segments and ranks do not change the gradient. Under any other trainer they are those of the call.
    """

    format_version = 4
    group: str | None = None  # With `parallel.experts`, `up` and `down` hold this rank's share in this process group.
    balancing_bias: Tensor  # fp32 [E], whatever the model's dtype
    last_counts: Tensor  # int64 [E], the tokens that chose each expert in the previous step

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        self.settings = settings = architecture.expert_settings
        self.count, self.width, self.d = architecture.experts, settings.size, architecture.hidden_size
        self.shared_width = architecture.shared_experts * self.width
        softmax = settings.router == "softmax"
        self.rule = Rule(architecture.active_experts, softmax, settings.normalize, architecture.routed_scale)
        self.balance_loss = architecture.balance_loss
        self.silu = architecture.glu_activation == "silu"
        self.backend = architecture.backend

        self.router = Matrices(self.count, self.d)
        self.up = Matrices(self.count, 2 * self.width, self.d, stacked=[self.width] * 2)
        self.down = Matrices(self.count, self.d, self.width)
        self.shared_up = self.shared_down = self.shared_gate = None
        if self.shared_width:
            self.shared_up = Matrices(2 * self.shared_width, self.d, stacked=[self.shared_width] * 2)
            self.shared_down = Matrices(self.d, self.shared_width)
            self.shared_gate = Matrices(1, self.d) if settings.shared_gate else None
        start_with_std(self.shared_down, architecture.output_std)
        for name, value in self.initial_values().items():
            self.register_buffer(name, value)

    def initial_values(self) -> dict[str, Tensor]:
        return {
            "balancing_bias": torch.zeros(self.count, dtype=torch.float32),
            "last_counts": torch.zeros(self.count, dtype=torch.int64),
        }

    def forward_fused(self, sublayer: Sublayer, layout: Layout) -> tuple[Tensor, Auxiliary | None]:
        y, routing = sublayer.experts(self.mixture())
        if not (self.training and routing):
            return y, None
        counts = routing.counts
        if layout.is_padding is not None:  # All padding chooses the same experts, which would seem overloaded.
            padded = layout.is_padding[:, None].expand_as(routing.chosen).flatten()
            counts = counts.index_add(0, routing.chosen.flatten(), -padded.long())
        return y, Auxiliary(routing.loss, counts=counts)

    def mixture(self) -> Mixture:
        shared = None
        if self.shared_up is not None and self.shared_down is not None:
            shared = Glus(self.shared_up.weight, self.shared_down.weight)
        gate = None if self.shared_gate is None else self.shared_gate.weight
        routed = Glus(self.up.weight, self.down.weight)
        loss = self._balancing_loss if self.training and self.balance_loss else None
        return Mixture(
            self.router.weight, self.balancing_bias, self.rule, routed, shared, gate, self.silu, self.backend,
            self.group, loss,
        )  # fmt: skip

    def count_metrics(self, counts: Tensor) -> dict[str, Tensor]:
        loads = self._loads(counts)
        return {"largest_load": loads.max(), "smallest_load": loads.min(), "idle_experts": (counts == 0).sum()}

    def after_step(self, counts: Tensor) -> None:
        self.last_counts.copy_(counts)
        direction = (counts.sum() - self.count * counts).sign().float()
        self.balancing_bias += self.settings.balance_rate * (direction - direction.mean())

    def flops_per_token(self) -> float:
        deciding_rows = self.count + (self.shared_gate is not None)
        return 2 * self.d * (deciding_rows + 3 * (self.rule.active * self.width + self.shared_width))

    def routed_parameters(self) -> int:
        return self.count * 3 * self.d * self.width

    def inactive_parameters(self) -> int:
        return (self.count - self.rule.active) * 3 * self.d * self.width

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        return f"Grouped experts ({BACKEND_NAMES[grouped_backend(self.backend, device, dtype, (self.d, self.width))]})"

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        """Leaves the router and the gate to AdamW, since orthogonalising would tie their rows to each other."""
        glus = (name for name in ("up", "down", "shared_up", "shared_down") if getattr(self, name) is not None)
        return {f"{name}.weight": OptimizerRole.MATRIX for name in glus}

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        return kernels_fit((architecture.hidden_size, architecture.expert_settings.size))

    @classmethod
    def gains_from_compiling(cls, architecture: Architecture) -> bool:
        return False

    @classmethod
    def check(cls, architecture: Architecture, layers: list[int]) -> None:
        if architecture.feed_forward == "experts":
            raise ValueError("Leave model.feed_forward out, and ask for experts as in model.experts=32.")
        if architecture.active_experts > architecture.experts:
            raise ValueError(
                f"model.active_experts={architecture.active_experts} must be at most "
                f"model.experts={architecture.experts}."
            )
        if not layers:
            raise ValueError(
                f"model.dense_layers={architecture.dense_layers} leaves none of the "
                f"{architecture.num_hidden_layers} layers with experts. Lower it, or set model.experts=0."
            )

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        widths = (architecture.hidden_size, architecture.expert_settings.size)
        try:
            grouped_backend(architecture.backend, device, dtype, widths)
        except ValueError as error:
            raise ValueError(str(error).replace("backend='torch'", "model.backend=torch")) from None

    def _balancing_loss(self, routing: Routing) -> Tensor:
        loads = self._loads(self.last_counts if self.is_stepped else routing.counts)
        return self.balance_loss * (loads * routing.mean_scores).sum()

    def _loads(self, counts: Tensor) -> Tensor:
        """Returns each expert's tokens over its fair share. Before the first step, they are zeros."""
        return counts * self.count / counts.sum().clamp(min=1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets the bias follow the model to a device, but not to a narrower dtype, which would swallow its steps."""
        bias = self.balancing_bias
        super()._apply(fn, recurse)
        if self.balancing_bias.dtype != bias.dtype:
            self.balancing_bias = bias.to(self.balancing_bias.device)
        return self
