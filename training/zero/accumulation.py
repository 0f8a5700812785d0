"""Gradient accumulation and reduction for ZeRO-1 in bf16, where `BF16_Optimizer` keeps full fp32 gradient buffers."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..sharded.buckets import BucketReducer
from ..sharded.reductions import ReduceScatter


class GradientAccumulator:
    """Replaces DeepSpeed's accumulation into its fp32 gradient buffers, and reduce-scatters them once per step.

    DeepSpeed's hook records in Python which gradients exist. A CUDA graph's replay skips it, so the norm would be 0,
    which silently disables clipping and the skipping of non-finite steps. DeepSpeed would also all-reduce all gradients
    in fp32, with no overlap with the backward pass.
    """

    def __init__(self, engine: Any, data_ranks: int, dtype: torch.dtype) -> None:
        self._optimizer = optimizer = engine.optimizer
        self._ranks = optimizer.dp_process_group
        self._data_ranks = data_ranks
        self._shards = optimizer.fp32_groups_gradient_flat_partition
        self.reducer: BucketReducer | None = None
        self._scattered: list[ReduceScatter] = []
        if self._ranks.size() > 1:
            flats = optimizer.fp32_groups_gradients_flat
            self._scattered = [
                ReduceScatter(flat, weights, total=sum(map(len, flats)), ranks=ranks, dtype=dtype)
                for flat, weights, ranks in zip(flats, optimizer.bf16_groups, optimizer.real_dp_process_group)
                if ranks.size() > 1  # A rank may be the only one that holds its experts.
            ]
            buckets = [bucket for scattered in self._scattered for bucket in scattered.buckets]
            self.reducer = BucketReducer(buckets, model_order=list(engine.module.parameters()), device=flats[0].device)

        self._hooks = [
            weight.register_post_accumulate_grad_hook(functools.partial(self._add, total.view(weight.shape)))
            for weights, totals in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients)
            for weight, total in zip(weights, totals)
        ]
        self.norm = 0.0  # This is the gradient norm of the last step that was not skipped.
        self._hooks.append(optimizer.optimizer.register_step_pre_hook(self._read_norm))
        engine.buffered_allreduce_fallback = self._reduce
        optimizer.get_grads_for_norm = self._gradients
        optimizer.has_moe_layers = False  # `_gradients` includes the experts' in its norm.
        optimizer.zero_grad = lambda: None  # The step has cleared the buffers before the engine calls this.

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _add(self, total: Tensor, weight: Any) -> None:
        total.add_(weight.grad)
        weight.grad = None
        if self.reducer:
            self.reducer.mark_ready(weight)

    def _reduce(self, **_: Any) -> None:
        """Leaves the gradient in this rank's shards, summed over sequence ranks and averaged over data ranks."""
        if self.reducer:
            self.reducer.finish()
            for scattered in self._scattered:
                scattered.collect()
            torch._foreach_div_(self._shards, self._data_ranks)

    def _gradients(self, for_clipping: bool = False) -> Any:
        """Returns the tensors for the optimizer to clip, or else tensors whose joint norm is the gradient's."""
        if for_clipping:  # The GPU is idle after the wait for the norm, so a few large tensors clip faster.
            return self._shards
        if not self.reducer and self._shards[0].is_cuda:  # There, a norm for each weight would take too many launches.
            return self._shards, {}
        if not self.reducer:  # The buffer of a weight without a gradient is zero.
            return [total for totals in self._optimizer.fp32_groups_gradients for total in totals], {}
        squares = torch.stack([torch.linalg.vector_norm(shard) for shard in self._shards]).square().sum()
        dist.all_reduce(squares, group=self._ranks)
        return [squares.sqrt()], {}

    def _read_norm(self, *_: Any) -> None:
        """Reads the norm before the update is queued, so that the CPU need not wait for the update to log it."""
        self.norm = float(self._optimizer._global_grad_norm)
