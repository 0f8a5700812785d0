"""Expert parallelism on DeepSpeed's process groups.

Each group of R consecutive ranks holds one copy of the routed experts. ZeRO shards an expert's state and reduces its
gradient over the ranks that hold the same experts, one from each group. All other weights are treated as before.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ...common.errors import ConfigError
from ...model.feed_forwards.experts import Experts
from ...model.layers import Matrices


class Share(NamedTuple):
    """Says which experts of a whole weight `[E, rows, columns]` a rank's parameter holds."""

    whole_shape: tuple[int, ...]
    experts: slice

    @property
    def first_value(self) -> int:
        """The index of the parameter's first value in the flattened whole weight."""
        return self.experts.start * self.whole_shape[1] * self.whole_shape[2]


def share_of(weight: Tensor | None) -> Share | None:
    """Returns a parameter's share of its experts, or None if it is the same on all ranks."""
    return getattr(weight, "expert_share", None)


@contextmanager
def sharing_experts(library: Any, ranks: int) -> Iterator[None]:
    """Surrounds the building of a model, whose routed experts it cuts to this rank's share as they are created."""
    if ranks == 1:
        yield
        return
    groups, name = library.utils.groups, f"ep_size_{ranks}"
    groups._create_expert_and_data_parallel(ranks)
    exchanging = groups._get_expert_parallel_group(name)

    def cut(module: nn.Module, _name: str, whole: Any) -> nn.Parameter | None:
        if not isinstance(module, Matrices) or whole.ndim < 3 or share_of(whole):
            return None
        each = len(whole) // ranks
        weight = nn.Parameter(whole.new_empty(each, *whole.shape[1:]))
        share = Share(tuple(whole.shape), slice(exchanging.rank() * each, (exchanging.rank() + 1) * each))
        # DeepSpeed reads the first two of its attributes at stages 1 and 2, and the others at stage 3.
        vars(weight).update(
            expert_share=share,
            exchanging_group=exchanging.group_name,
            allreduce=False,
            group_name=name,
            ds_zero_placement_family="autoep_expert",
            ds_zero_partition_group_name=name,
            ds_zero_partition_process_group=groups._get_expert_data_parallel_group(name),
        )
        return weight

    with register_module_parameter_registration_hook(cut):  # type: ignore[arg-type]
        yield


@contextmanager
def as_whole(weight: Tensor | None) -> Iterator[None]:
    """Gives a share of experts its whole shape, so that its random initial values do not depend on R."""
    if weight is None or (share := share_of(weight)) is None:
        yield
        return
    own = weight.data
    weight.data = own.new_empty(share.whole_shape)
    yield
    weight.data = own.copy_(weight.data[share.experts])


def connect_experts(model: nn.Module, library: Any, stage: int) -> None:
    """Tells the layers over which ranks they are shared, and DeepSpeed that the model has such layers."""
    layers: list[Any] = [x for x in model.modules() if isinstance(x, Experts) and share_of(x.up.weight)]
    for layer in layers:
        if not (layer.up.weight.requires_grad and layer.down.weight.requires_grad):
            raise ConfigError("Frozen experts cannot be shared between ranks. Set parallel.experts=1.")
        layer.group = layer.up.weight.exchanging_group
    if layers and stage < 3:  # These stages look for an instance of DeepSpeed's own layer, which stage 3 refuses.
        marker = object.__new__(library.moe.layer.MoE)
        nn.Module.__init__(marker)
        vars(marker).update(num_experts=layers[0].count, set_deepspeed_parallelism=lambda *_: None)
        model.expert_parallel_marker = marker
