"""Gradients under ZeRO-1 in 16 bits, where DeepSpeed's `BF16_Optimizer` holds an fp32 sum of each on every rank."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..sharded.buckets import BucketReducer
from ..sharded.reductions import ReduceScatter


class GradientAccumulator:
    """Adds to those sums in DeepSpeed's place, and adds them up between the ranks once a step.

    DeepSpeed's own hook notes in Python which gradients exist. Replayed past that as a CUDA graph, the norm would be 0,
    and both clipping and the skip of a non-finite step would stop without a word. Its own reduction would send every
    sum to every rank, in fp32, after the backward pass.
    """

    def __init__(self, engine: Any, data_ranks: int, dtype: torch.dtype) -> None:
        self._optimizer = optimizer = engine.optimizer
        self._ranks = optimizer.dp_process_group
        self._data_ranks = data_ranks
        self._shares = optimizer.fp32_groups_gradient_flat_partition
        self.reducer: BucketReducer | None = None
        self._scattered: list[ReduceScatter] = []
        if self._ranks.size() > 1:
            flats = optimizer.fp32_groups_gradients_flat
            self._scattered = [
                ReduceScatter(flat, weights, total=sum(map(len, flats)), ranks=self._ranks, dtype=dtype)
                for flat, weights in zip(flats, optimizer.bf16_groups)
            ]
            buckets = [bucket for scattered in self._scattered for bucket in scattered.buckets]
            self.reducer = BucketReducer(buckets, model_order=list(engine.module.parameters()), device=flats[0].device)

        self._hooks = [
            weight.register_post_accumulate_grad_hook(functools.partial(self._add, total.view(weight.shape)))
            for weights, totals in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients)
            for weight, total in zip(weights, totals)
        ]
        self.norm = 0.0  # of the last gradient that led to a step
        self._hooks.append(optimizer.optimizer.register_step_pre_hook(self._read_norm))
        engine.buffered_allreduce_fallback = self._reduce
        optimizer.get_grads_for_norm = self._gradients
        optimizer.zero_grad = lambda: None  # the engine calls this after the step, which has cleared the sums

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _add(self, total: Tensor, weight: Any) -> None:
        total.add_(weight.grad)
        weight.grad = None
        if self.reducer:
            self.reducer.mark_ready(weight)

    def _reduce(self, **_: Any) -> None:
        """Leaves the mean gradient in this rank's shares. Ranks that share a sequence each hold a part of one."""
        if self.reducer:
            self.reducer.finish()
            for scattered in self._scattered:
                scattered.collect()
            torch._foreach_div_(self._shares, self._data_ranks)

    def _gradients(self, for_clipping: bool = False) -> Any:
        """What the optimizer clips, or else tensors that together have the gradient's norm."""
        if for_clipping:  # the host has just waited for the norm, so the GPU now waits for each launch
            return self._shares
        if not self.reducer:  # a sum that no pass reached is 0
            return [total for totals in self._optimizer.fp32_groups_gradients for total in totals], {}
        squares = torch.stack([torch.linalg.vector_norm(share) for share in self._shares]).square().sum()
        dist.all_reduce(squares, group=self._ranks)
        return [squares.sqrt()], {}

    def _read_norm(self, *_: Any) -> None:
        """Reads it before the update is queued, so that the host can log and start the next step during that."""
        self.norm = float(self._optimizer._global_grad_norm)
