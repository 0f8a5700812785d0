"""Muon for the matrices and AdamW for the rest, as one optimizer that works on a rank's share of the weights."""

import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.graphs import Graphs
from .matrices import SharedMatrices
from .newton_schulz import orthogonalise

ADAM_RMS = 0.2  # about that of AdamW's update at a rate of 1
FEW_VALUES = 2**24  # on a GPU, a batch of up to this many takes longer to launch than to compute
MOMENTUM = "momentum_buffer"  # its name in checkpoints


class Muon(torch.optim.Optimizer):
    """Takes each group with `muon=True`, and leaves the others to AdamW.

    ZeRO hands it the gradient once that is summed and clipped. The momentum is sharded like the weights, so it moves to
    another number of ranks as they do.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self._adam = torch.optim.AdamW(groups, fused=True)
        super().__init__(self._adam.param_groups, self._adam.defaults)
        self._matrices: dict[Tensor, SharedMatrices] = {}
        self._updates = _Updates()

    def describe(self, first: Tensor, matrices: SharedMatrices) -> None:
        """Says which matrices are in a group whose tensors start with `first`. Until then, a step leaves it alone."""
        self._matrices[first] = matrices

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # ZeRO shows it one group at a time, and a checkpoint replaces both the groups and the state.
        self._adam.param_groups = [group for group in self.param_groups if not group["muon"]]
        self._adam.state = self.state
        if self._adam.param_groups:
            self._adam.step()
        for group in self.param_groups:
            if group["muon"] and group["params"] and group["params"][0] in self._matrices:
                self._step_matrices(group["params"], group["lr"], group["weight_decay"], group["momentum"])

    def _step_matrices(self, weights: list[Tensor], lr: float, decay: float, momentum: float) -> None:
        for weight in weights:
            if MOMENTUM not in self.state[weight]:
                self.state[weight][MOMENTUM] = torch.zeros_like(weight)
        momenta = [self.state[weight][MOMENTUM] for weight in weights]
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, momenta, momentum)  # Nesterov's look ahead

        dtype = torch.bfloat16 if weights[0].is_cuda else torch.float32  # of the products, and of what travels
        sizes = [weight.numel() for weight in weights]
        share = weights[0].new_empty(sum(sizes), dtype=dtype)
        updates = [part.view_as(weight) for part, weight in zip(share.split(sizes), weights)]
        torch._foreach_copy_(updates, gradients)
        self._matrices[weights[0]].apply(self._updates, share)

        for weight, update in zip(weights, updates):
            weight.mul_(1 - lr * decay).add_(update, alpha=-lr)


class _Updates:
    """`_as_large_as_adams`, which for small batches on a GPU it replays as a CUDA graph of each shape."""

    def __init__(self) -> None:
        self._graphs: Graphs | None = None
        self._batches: dict[torch.Size, Tensor] = {}  # which the graphs read and write

    def __call__(self, directions: Tensor) -> Tensor:
        """The next call may overwrite the result."""
        if not directions.is_cuda or directions.numel() > FEW_VALUES:
            return _as_large_as_adams(directions)
        self._graphs = self._graphs or Graphs(directions.device)
        batch = self._batches.setdefault(directions.shape, directions).copy_(directions)
        self._graphs.run(batch.shape, lambda: batch.copy_(_as_large_as_adams(batch)))
        return batch


def _as_large_as_adams(directions: Tensor) -> Tensor:
    """Orthogonal updates with AdamW's RMS, so that one rate and one weight decay suit both."""
    return orthogonalise(directions, scale=ADAM_RMS * math.sqrt(max(directions.shape[1:])))
