"""Defines KDA's forget gate, which turns a logit for each token and key channel into that channel's log decay."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import check_tensor


class ForgetGate(NamedTuple):
    """The parameters of the gate. For a logit x, let `z = x + bias` and `rate = exp(log_rate)`.

    With a floor, the log decay is `floor sigmoid(rate z)`, as in Ling 3.0. Without one it is `-rate softplus(z)`, as
    in Kimi Linear. A logit that is NaN makes the outputs NaN.
    """

    log_rate: Tensor  # [H]
    bias: Tensor  # [H, K]
    floor: float | None = None

    def log_decay(self, logits: Tensor) -> Tensor:
        """Returns the log decays for logits `[..., H, K]`, in the wider of their dtype and that of the bias."""
        rate, z = self.log_rate.exp()[:, None], logits + self.bias
        return -rate * F.softplus(z, threshold=40) if self.floor is None else self.floor * torch.sigmoid(rate * z)

    def gradients(self, logits: Tensor, d_log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of the logits `[N, H, K]`, of `log_rate` and of the bias."""
        rate, z = self.log_rate.exp()[:, None], logits + self.bias
        if self.floor is None:
            dz = -rate * z.sigmoid() * d_log_decay
            d_log_rate = self.log_decay(logits) * d_log_decay
        else:
            dz = self.floor * rate * (rate * z).sigmoid() * (-rate * z).sigmoid() * d_log_decay
            d_log_rate = dz * z
        return dz.to(logits.dtype), d_log_rate.sum((0, 2)), dz.sum(0)

    def to(self, dtype: torch.dtype) -> "ForgetGate":
        return ForgetGate(self.log_rate.to(dtype), self.bias.to(dtype), self.floor and float(self.floor))


def gate_of(log_rate: Tensor | None, bias: Tensor | None, floor: float | None) -> ForgetGate | None:
    """Puts together the gate, if there is one, whose fields an op has taken as separate arguments."""
    return None if log_rate is None or bias is None else ForgetGate(log_rate, bias, floor)


def check_log_decay(log_decay: Tensor, gate: ForgetGate | None, shape: tuple[int, int, int, int], q: Tensor) -> None:
    """Checks the shapes of a decay and of its gate, for a call whose sizes are `shape = (B, T, H, K)`."""
    _, _, H, K = shape
    if gate is None:
        check_tensor("log_decay", log_decay, shapes=[(H,), shape[:3], shape], device=q.device)
        return
    check_tensor("With a gate, log_decay holds its logits and", log_decay, shapes=[shape], device=q.device)
    check_tensor("gate.log_rate", gate.log_rate, shapes=[(H,)], device=q.device)
    check_tensor("gate.bias", gate.bias, shapes=[(H, K)], device=q.device)
    if gate.floor is not None and not -math.inf < gate.floor < 0:
        raise ValueError(f"gate.floor is the lowest log decay, so it must be negative and finite, not {gate.floor}")
