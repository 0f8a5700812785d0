"""The parts that all token mixers and blocks are made of."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .architecture import Architecture


class Constant(nn.Module):
    """Values that follow a model to its device, but never to its dtype: they are stored as the bits of fp64."""

    bits: Tensor

    def __init__(self, values: Sequence[float]) -> None:
        super().__init__()
        self.values = tuple(values)
        self.register_buffer("bits", torch.empty(len(values), dtype=torch.int64), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.bits.copy_(torch.tensor(self.values, dtype=torch.float64, device="cpu").view(torch.int64))

    def forward(self) -> Tensor:
        return self.bits.view(torch.float64)


class Matrices(nn.Module):
    """A weight `[..., outputs, inputs]` that starts as a linear layer's does, for a layer that multiplies it itself.

    It is no `nn.Linear`, so that no library wraps it in an adapter which the layer would bypass. `stacked` has the
    rows of the maps in each matrix, as in `stacked_linear`.
    """

    def __init__(self, *shape: int, stacked: Sequence[int] | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        if stacked:
            self.stacked = tuple(stacked)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def stacked_linear(inputs: int, outputs: Sequence[int]) -> nn.Linear:
    """Builds several linear maps of one input as one matmul. Muon treats each as a matrix of its own."""
    layer: Any = linear(inputs, sum(outputs))
    layer.stacked = tuple(outputs)
    return layer


def linear_flops(module: nn.Module) -> int:
    """Returns the FLOPs of passing one token through every linear layer in a module."""
    return sum(2 * layer.in_features * layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear))


def start_with_std(layer: Any, std: float | None) -> None:
    """Makes a linear layer or an embedding start from `std` instead of `initializer_range`, unless it is None."""
    if layer is not None and std is not None:
        layer.initial_std = std


def norm(architecture: Architecture) -> nn.RMSNorm:
    """Builds the norm that precedes each sublayer and the head."""
    return nn.RMSNorm(architecture.hidden_size, architecture.norm_eps, elementwise_affine=architecture.norm == "rms")


def widened(x: Tensor) -> Tensor:
    """Returns x in fp32, unless it is in fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def cos_sin(positions: Tensor, frequencies: Tensor) -> Tensor:
    """Returns the cosine and the sine of each angle, `[N, ..., 2, F]`, for frequencies `[..., F]` in turns per token.

    Whole turns are subtracted in fp64, because in fp32 an angle would be off by 0.06 radians at position 1e6.
    """
    quarter = 0.25 - 0.25 * torch.arange(2, device=positions.device)[:, None]  # a cosine leads its sine by as much
    turns = positions.view(-1, *[1] * (frequencies.ndim + 1)) * frequencies.unsqueeze(-2) + quarter
    return ((turns - turns.floor()).float() * math.tau).sin()
