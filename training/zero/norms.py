"""Computes the norm of each weight and of its gradient from the ranks' partitions, during an optimizer step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .experts import share_of
from .partitions import Partition


@contextmanager
def squared_norms(optimizer: torch.optim.Optimizer, partitions: list[Partition]) -> Iterator[dict[Tensor, Tensor]]:
    """Wraps an optimizer step. Afterwards the result maps each weight to its squared norm and that of its gradient.

    The gradients exist only while the optimizer steps, which it may do group by group. They may be clipped by then.
    """
    squares = [torch.zeros(len(partition.weights), 2, device=partition.master.device) for partition in partitions]

    def of_parts(tensor: Tensor, partition: Partition) -> Tensor:
        flat = tensor.detach().flatten()
        norms = [torch.linalg.vector_norm(flat[place], dtype=torch.float32) for _, _, place in partition.parts()]
        return torch.stack(norms).square()

    def note_gradients(*_hook_arguments: Any) -> None:
        stepped = {tensor for group in optimizer.param_groups for tensor in group["params"]}
        for partition, table in zip(partitions, squares):
            if partition.master in stepped and partition.master.grad is not None:
                table[:, 1] = of_parts(partition.master.grad, partition)

    for partition, table in zip(partitions, squares):
        table[:, 0] = of_parts(partition.master, partition)
    with optimizer.register_step_pre_hook(note_gradients):
        yield {x: row for partition, table in zip(partitions, squares) for x, row in zip(partition.weights, table)}
    for partition, table in zip(partitions, squares):
        if share_of(partition.weights[0]):  # Each rank has another part of the experts.
            dist.all_reduce(table)
        elif partition.ranks is not None:
            dist.all_reduce(table, group=partition.ranks)
