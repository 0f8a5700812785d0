"""Hybrid sharding: ZeRO-3 within each group of consecutive ranks, such as a node, and replication between groups."""

from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...configs.schema import Parallel
from ..sharded.buckets import BucketReducer
from ..sharded.reductions import all_reduce_buckets
from ..world import World


class Replicas:
    """Shows DeepSpeed only the ranks of one replica, and averages gradients between the replicas once per step."""

    def __init__(self, world: World, parallel: Parallel) -> None:
        sharing = parallel.sharing_ranks(world.size)
        self.is_first = world.rank < sharing
        self.sharing_group, _ = dist.new_subgroups(sharing)
        same_shard = [list(range(first, world.size, sharing)) for first in range(sharing)]
        self._same_shard_group, _ = dist.new_subgroups_by_enumeration(same_shard)
        self._sequence_group = dist.new_subgroups(parallel.sequence)[0] if parallel.sequence > 1 else None
        self._sequence_ranks = parallel.sequence

    @classmethod
    def if_any(cls, world: World, parallel: Parallel) -> "Replicas | None":
        has_several = parallel.zero_stage == 3 and parallel.sharing_ranks(world.size) < world.size
        return cls(world, parallel) if has_several else None

    def as_model_parallel_unit(self) -> Any:
        """Returns the process groups as a Megatron-style `mpu` object, which is how DeepSpeed accepts them."""
        group = self.sharing_group
        return SimpleNamespace(
            get_data_parallel_group=lambda: group,
            get_data_parallel_world_size=group.size,
            get_data_parallel_rank=group.rank,
            get_sequence_parallel_group=lambda: self._sequence_group,
            get_sequence_parallel_world_size=lambda: self._sequence_ranks,
            get_model_parallel_group=lambda: None,
            get_model_parallel_world_size=lambda: 1,
            get_model_parallel_rank=lambda: 0,
        )

    def join(self, engine: Any, dtype: torch.dtype) -> BucketReducer:
        """Hooks into a DeepSpeed engine, so that its optimizer steps with the mean gradient of all replicas."""
        optimizer = engine.optimizer
        flat = optimizer.grad_partitions_flat_buffer
        sizes = [[weight.partition_numel() for weight in weights] for weights in optimizer.fp16_groups]
        starts = accumulate(map(sum, sizes), initial=0)
        buckets = [
            bucket
            for weights, of_group, start in zip(optimizer.fp16_groups, sizes, starts)
            for bucket in all_reduce_buckets(flat[start:], weights, of_group, len(flat), self._same_shard_group, dtype)
        ]
        reducer = BucketReducer(buckets, model_order=list(engine.module.parameters()), device=flat.device)
        partition_grads, step = optimizer.partition_grads, optimizer.step

        def partition_and_mark(weights: list[Tensor], shards: list[Tensor]) -> Any:
            result = partition_grads(weights, shards)
            for weight in weights:
                reducer.mark_ready(weight)
            return result

        def step_with_mean() -> None:
            reducer.finish()
            step()
            flat.zero_()  # Otherwise a weight that gets no gradient in the next step would keep this one.

        optimizer.partition_grads = partition_and_mark
        optimizer.step = step_with_mean
        return reducer
