"""The base class of optimizers. docs/guides/plugins.md shows how to write one."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...common.options import options_of
from ...configs import schema
from .matrices import ShardedMatrices


class Optimizer(torch.optim.Optimizer):
    """A PyTorch optimizer that works under ZeRO. A subclass implements `step`.

    A group's `params` are fp32 tensors whose gradients are already averaged and clipped. From ZeRO stage 1 on they are
    flat shards that cut through the weights, so a step must be elementwise, except in `transform_matrices`. Each entry
    of `self.state[tensor]` must be a scalar or have the tensor's shape, so that checkpoints can shard it too.

    Before each step, every group gets its `lr` and `weight_decay`, and `is_matrices`. A nested dataclass `Options`
    declares config keys `optimizer.options.NAME`, whose values are in `self.options`.
    """

    # If this is set, the blocks' matrices get groups of their own, which have `is_matrices=True`.
    separates_matrices: ClassVar[bool] = False
    # If this is set too, `model.base_width` scales those groups' learning rate as for Muon, and otherwise as for AdamW.
    orthogonalises: ClassVar[bool] = False

    def __init__(self, groups: list[dict[str, Any]], settings: schema.Optimizer) -> None:
        super().__init__(groups, defaults={})
        self.settings = settings
        self.options = options_of(type(self), settings.options)
        self.backend = "auto"  # The trainer sets this to `model.backend`.
        self.matrices: dict[Tensor, ShardedMatrices] = {}  # The trainer fills this, by each group's first tensor.

    def transform_matrices(
        self, group: dict[str, Any], values: list[Tensor], function: Callable[[Tensor], Tensor], dtype: torch.dtype
    ) -> list[Tensor]:
        """Applies a function to whole matrices, although each rank holds only a shard of them. All ranks call it.

        Args:
            group: one that has `is_matrices=True`.
            values: one tensor for each of the group's `params`, in its shape.
            function: maps a batch of matrices `[n, rows, columns]` to one of the same shape.
            dtype: in which the values are communicated, transformed and returned.
        """
        sizes = [x.numel() for x in values]
        shard = values[0].new_empty(sum(sizes), dtype=dtype)
        results = [part.view_as(x) for part, x in zip(shard.split(sizes), values)]
        torch._foreach_copy_(results, values)
        if self.matrices:  # DeepSpeed may take a step without gradients before the trainer has located the matrices.
            self.matrices[group["params"][0]].apply(function, shard)
        return results
