"""Muon, which orthogonalises the update of each of the blocks' matrices and leaves the other weights to AdamW."""

import math
from typing import Any

import torch
from torch import Tensor

from ...configs import schema
from ...kernels.backend import resolve_backend
from ...kernels.graphs import Graphs
from .adamw import AdamW

ADAM_RMS = 0.2  # AdamW's update has about this RMS at a learning rate of 1.
FEW_VALUES = 2**24  # On a GPU, a batch of up to this many values takes longer to launch than to compute.
NEWTON_SCHULZ_STEPS = 5
A, B, C = 3.4445, -4.7750, 2.0315  # Five steps of this published polynomial move most singular values to 0.7-1.2.
EPSILON = 1e-7


class Muon(AdamW):
    """Its momentum is sharded like the weights, and only the orthogonalisation works on whole matrices."""

    separates_matrices = True
    orthogonalises = True

    def __init__(self, groups: list[dict[str, Any]], settings: schema.Optimizer) -> None:
        super().__init__(groups, settings)
        self._graphs: Graphs | None = None
        self._batches: dict[torch.Size, Tensor] = {}  # The CUDA graphs read and write these.

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._step_elementwise()
        for group in self.param_groups:
            if group["is_matrices"] and group["params"]:
                self._step_matrices(group)

    def _step_matrices(self, group: dict[str, Any]) -> None:
        weights, momentum = group["params"], self.settings.momentum
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, momenta, momentum)  # This is Nesterov's look-ahead.
        dtype = torch.bfloat16 if weights[0].is_cuda else torch.float32
        for weight, update in zip(weights, self.transform_matrices(group, gradients, self._updates, dtype)):
            weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"])

    def _updates(self, directions: Tensor) -> Tensor:
        """Orthogonalises a batch, and scales it to AdamW's RMS so that one learning rate suits both optimizers.

        A small batch on a GPU replays a CUDA graph, and the next call may overwrite its result.
        """
        scale = ADAM_RMS * math.sqrt(max(directions.shape[1:]))
        if not directions.is_cuda or directions.numel() > FEW_VALUES:
            return orthogonalise(directions, scale, self.backend)
        self._graphs = self._graphs or Graphs(directions.device)
        batch = self._batches.setdefault(directions.shape, directions).copy_(directions)
        self._graphs.run(batch.shape, lambda: batch.copy_(orthogonalise(batch, scale, self.backend)))
        return batch


def orthogonalise(x: Tensor, scale: float, backend: str = "auto") -> Tensor:
    """Maps each matrix `U S V^T` in `[n, rows, columns]` to about `scale U V^T`, by Newton-Schulz iteration.

    After a division by the norm, each step is `X <- A X + (B G + C G G) X` with the Gram matrix `G = X X^T`.
    A tall X takes the transposed steps, whose Gram matrix is the smaller one.
    """
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + EPSILON)
    iterate = _iterate_on_triton if resolve_backend(backend, x.device, x.dtype) == "triton" else _iterate
    for step in range(1, NEWTON_SCHULZ_STEPS + 1):
        x = iterate(x, is_tall=x.shape[1] > x.shape[2], factor=scale if step == NEWTON_SCHULZ_STEPS else 1.0)
    return x


def _iterate(x: Tensor, is_tall: bool, factor: float) -> Tensor:
    gram = torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)
    polynomial = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    left, right = (x, polynomial.mT) if is_tall else (polynomial, x)
    return torch.baddbmm(x, left, right, beta=factor * A, alpha=factor)


def _iterate_on_triton(x: Tensor, is_tall: bool, factor: float) -> Tensor:
    """Computes half of each symmetric product, and adds A to the polynomial's diagonal, which saves passes over x."""
    from ...kernels.dense import gram_triton

    polynomial = gram_triton.polynomial(gram_triton.gram(x.mT if is_tall else x), factor * C, factor * B, factor * A)
    return torch.bmm(x, polynomial) if is_tall else torch.bmm(polynomial, x)
