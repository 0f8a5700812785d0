"""The parts that all token mixers and blocks are made of."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architecture import Architecture
from .layout import Layout

State = tuple[Tensor, ...]  # what a mixer hands on. The first axis of each tensor is the document.


class Mixer(nn.Module):
    """The part of a block that moves information between tokens. Built as `Mixer(architecture, layer)`."""

    def forward(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        """Mixes `[N, d]` causally within each document, going on from `state`. Returns the next state if wanted."""
        raise NotImplementedError

    def flops_per_token(self, context: float) -> float:
        """Forward FLOPs outside its linear layers, when a token has `context` tokens before it on average."""
        raise NotImplementedError

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        raise NotImplementedError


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


class GatedFeedForward(nn.Module):
    """`(f(x W1) * (x W2)) W3`. SGLU has no activation f; LLaMA's SwiGLU has SiLU."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.silu = architecture.glu_activation == "silu"
        self.up = linear(architecture.hidden_size, 2 * architecture.intermediate_size)
        self.down = linear(architecture.intermediate_size, architecture.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.up(x).chunk(2, -1)
        return self.down((F.silu(a) if self.silu else a) * b)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def norm(architecture: Architecture) -> nn.RMSNorm:
    return nn.RMSNorm(architecture.hidden_size, architecture.norm_eps, elementwise_affine=architecture.norm == "rms")


def cos_sin(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """`[N, F]`, for F frequencies in turns per token. Whole turns come off in fp64: fp32 is 0.06 radians out at 1e6."""
    turns = positions[:, None] * frequencies
    angles = (turns - turns.floor()).float() * math.tau
    return angles.cos(), angles.sin()
