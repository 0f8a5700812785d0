"""Finds the fp32 tensors in which DeepSpeed keeps this rank's part of the weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from ...common.sharding import Sharding


class Partition(NamedTuple):
    """This rank's part of a group of weights. Each group can be sharded over a process group of its own."""

    master: Tensor  # The optimizer updates this tensor, and keeps its state under it.
    weights: list[Tensor]  # the model's parameters in the group
    sharding: Sharding
    ranks: ProcessGroup | None  # None if the weights are not sharded

    def parts(self) -> Iterator[tuple[Tensor, range, slice]]:
        """Yields each weight, the range of it that this rank holds, and where that lies in the flattened `master`."""
        rank = self.ranks.rank() if self.ranks else 0
        for index, weight in enumerate(self.weights):
            values = self.sharding.part(rank, index)
            yield weight, values, self.sharding.place(rank, index, values)


def sharded_partitions(engine: Any) -> list[Partition]:
    """Returns one partition for each optimizer group at ZeRO stages 1 to 3. Stage 3 splits a large group further."""
    optimizer = engine.optimizer
    each_parameter = engine.zero_optimization_stage() == 3
    if each_parameter:
        masters, groups = optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups
        process_groups = optimizer.sub_group_process_groups
    else:
        masters = [group["params"][0] for group in optimizer.optimizer.param_groups]
        groups = optimizer.bf16_groups if hasattr(optimizer, "bf16_groups") else optimizer.bit16_groups
        process_groups = optimizer.real_dp_process_group

    partitions = []
    for master, weights, ranks in zip(masters, groups, process_groups, strict=True):
        sizes = [getattr(weight, "ds_numel", weight.numel()) for weight in weights]
        sharding = Sharding(sizes, ranks.size(), each_parameter)
        assert sharding.length == len(master), "this DeepSpeed partitions its weights in a way that tnl does not know"
        partitions.append(Partition(master, weights, sharding, ranks))
    return partitions


def whole_partitions(optimizer: Any, groups: list[list[Tensor]]) -> list[Partition]:
    """Returns one partition for each weight at ZeRO stage 0, where the optimizer has a whole tensor for each."""
    return [
        Partition(master, [weight], Sharding([weight.numel()], ranks=1), ranks=None)
        for group, weights in zip(optimizer.param_groups, groups, strict=True)
        for master, weight in zip(group["params"], weights, strict=True)
    ]
