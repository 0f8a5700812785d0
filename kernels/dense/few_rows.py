"""Describes the input of a matmul in decoding, with the norm and gate before it. It is the kernels' reference."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Rows(NamedTuple):
    """`norm(x) * weight * activation(gate)` for `[B, K]`, not yet computed. Whatever is None is left out."""

    x: Tensor
    eps: float | None = None  # of the RMS norm
    weight: Tensor | None = None  # [K]
    gate: Tensor | None = None
    activation: str = "none"  # or "sigmoid" or "silu"

    def computed(self) -> Tensor:
        y = self.x if self.eps is None else F.rms_norm(self.x, self.x.shape[1:], eps=self.eps)
        if self.weight is not None:
            y = y * self.weight
        if self.gate is None:
            return y
        if self.activation == "none":
            return y * self.gate
        return y * (F.silu(self.gate) if self.activation == "silu" else self.gate.sigmoid())
