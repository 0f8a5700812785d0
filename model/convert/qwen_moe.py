"""Maps models of Gated DeltaNet and softmax layers with experts to transformers' Qwen3.5-MoE."""

from collections.abc import Collection
from typing import Any

from transformers import PreTrainedConfig, Qwen3_5MoeTextConfig

from ..architecture import Architecture
from .experts import router_links, separate_expert_links, shared_expert_links, stacked_expert_links
from .links import Link, renamed
from .qwen import Qwen35


class Qwen35Moe(Qwen35):
    """Its balancing loss is a mean over the layers and a sum over a token's choices, where ours is the reverse."""

    title = "Qwen3.5-MoE"
    class_name = "Qwen3_5MoeForCausalLM"
    config_class = Qwen3_5MoeTextConfig
    model_types = ("qwen3_5_moe_text", "qwen3_5_moe")
    has_experts = True
    has_balancing_bias = False

    def __init__(self, separate_experts: bool = False) -> None:
        self._separate_experts = separate_experts

    def is_for(self, architecture: Architecture) -> bool:
        return super().is_for(architecture) and architecture.experts > 0

    def as_stored(self, names: Collection[str]) -> "Qwen35Moe":
        """The released models stack their experts' weights, and transformers saves each expert's on its own."""
        return Qwen35Moe(separate_experts=any(".mlp.experts.0." in name for name in names))

    def obstacles(self, architecture: Architecture) -> list[str]:
        settings = architecture.expert_settings
        needs = {
            "model.router must be softmax": settings.router == "softmax",
            "model.normalize_routing must be true": settings.normalize,
            "model.routed_scale must be 1": architecture.routed_scale == 1,
            "model.shared_experts must be 1 or more": architecture.shared_experts > 0,
            "model.shared_gate must be true": settings.shared_gate,
            "model.dense_layers must be 0": settings.dense_layers == 0,
            "model.balance_rate must be 0 in all its training": settings.balance_rate == 0,
        }
        return super().obstacles(architecture) + [need for need, holds in needs.items() if not holds]

    def their_feed_forward(self, architecture: Architecture) -> dict[str, Any]:
        settings, active = architecture.expert_settings, architecture.active_experts
        return {
            "num_experts": architecture.experts,
            "num_experts_per_tok": active,
            "moe_intermediate_size": settings.size,
            "shared_expert_intermediate_size": architecture.shared_experts * settings.size,
            "router_aux_loss_coef": architecture.balance_loss * architecture.num_hidden_layers / active,
        }

    def our_feed_forward(self, theirs: PreTrainedConfig, layers: int) -> dict[str, Any]:
        size, shared_size = theirs.moe_intermediate_size, theirs.shared_expert_intermediate_size
        if min(size, shared_size, theirs.num_experts) < 1 or shared_size % size:
            raise ValueError(
                f"it needs experts, and a shared_expert_intermediate_size that is a multiple of their width {size}, "
                f"not {shared_size}"
            )
        active = theirs.num_experts_per_tok
        return {
            "intermediate_size": getattr(theirs, "intermediate_size", None) or active * size + shared_size,
            "experts": theirs.num_experts,
            "active_experts": active,
            "expert_size": size,
            "shared_experts": shared_size // size,
            "router": "softmax",
            "normalize_routing": True,
            "balance_loss": round(theirs.router_aux_loss_coef * active / layers, 12),
        }

    def feed_forward_links(self, architecture: Architecture) -> list[Link]:
        return [
            *router_links(architecture, "mlp.gate.weight", bias=None),
            *(separate_expert_links(architecture) if self._separate_experts else stacked_expert_links()),
            *shared_expert_links("mlp.shared_expert"),
            renamed("mlp.shared_gate.weight", "mlp.shared_expert_gate.weight"),
        ]
