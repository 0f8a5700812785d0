"""Links the parts that mixtures of experts have in all layouts. Names are relative to a block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...common.errors import ConfigError
from ..architecture import Architecture
from .links import Link, halves, renamed

SWIGLU_NAMES = ("gate_proj", "up_proj", "down_proj")


def stacked_expert_links(prefix: str = "mlp.experts") -> list[Link]:
    """Links the routed experts to the two tensors in which transformers holds them in memory."""
    return [renamed("mlp.up.weight", f"{prefix}.gate_up_proj"), renamed("mlp.down.weight", f"{prefix}.down_proj")]


def separate_expert_links(
    architecture: Architecture, prefix: str = "mlp.experts", names: Sequence[str] = SWIGLU_NAMES
) -> list[Link]:
    """Links the routed experts to three matrices each, whose `names` are those of the gate, up and down."""

    def of_all(*parts: str) -> list[str]:
        return [f"{prefix}.{expert}.{part}.weight" for expert in range(architecture.experts) for part in parts]

    def split(up: Tensor) -> Sequence[Tensor]:
        return up.unflatten(1, (2, -1)).flatten(0, 1).unbind()

    def join(*parts: Tensor) -> list[Tensor]:
        return [torch.cat(parts).unflatten(0, (architecture.experts, -1))]

    return [
        Link(["mlp.up.weight"], of_all(*names[:2]), split, join),
        Link(["mlp.down.weight"], of_all(names[2]), Tensor.unbind, join),
    ]


def shared_expert_links(prefix: str) -> list[Link]:
    gate, up, down = (f"{prefix}.{name}.weight" for name in SWIGLU_NAMES)
    return [halves("mlp.shared_up.weight", gate, up), renamed("mlp.shared_down.weight", down)]


def router_links(architecture: Architecture, router: str, bias: str | None) -> list[Link]:
    """Links the router and its balancing bias. A layout without a `bias` takes only a model whose bias is zeros."""

    def zeros(dtype: torch.dtype) -> list[Tensor]:
        return [torch.zeros(architecture.experts, dtype=dtype)]

    def without_bias(x: Tensor) -> list[Tensor]:
        if not x.is_meta and x.any():
            raise ConfigError(
                "This layout has no balancing bias, and the model has learnt one. Leave out format=native."
            )
        return []

    ours = "mlp.balancing_bias"
    return [
        renamed("mlp.router.weight", router),
        renamed(ours, bias) if bias else Link([ours], [], without_bias, lambda: zeros(torch.float32)),
        Link(["mlp.last_counts"], [], lambda _: [], lambda: zeros(torch.int64)),  # Only training reads these.
    ]
