"""The ops that can follow a projection's first matmul within `norm_project`.

A follower's backward kernels round as they write, straight into the operand of the projection's backward matmuls. That
saves the pass which would otherwise cast its gradient, or multiply it by SiLU's derivative.
"""

from typing import NamedTuple

from torch import Tensor

from ..baselines.rotary import turn
from ..lightning import passes
from ..lightning.op import attention
from .context import Context
from .matrix import Matrix


class Attention(NamedTuple):
    """Turns `[q, k, v]` after SiLU into their Lightning Attention `[N, d]`. Each document starts from a zero state."""

    log_decay: Tensor  # [H], which gets no gradient
    cu_seqlens: Tensor

    def forward(self, z: Tensor, context: Context) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the results, and what `backward` needs."""
        qkv = z.unflatten(1, (3 * len(self.log_decay), -1))
        run = attention if z.is_meta else passes.forward  # Only the custom op knows its results' shapes.
        o, _, carry = run([qkv], self.log_decay, None, self.cu_seqlens, 1.0, False, context.backend, False)
        return [o.flatten(1)], [qkv, carry]

    def backward(
        self, saved: list[Tensor], gradients: list[Tensor], slope: Tensor | None, out: Matrix, context: Context
    ) -> None:
        """Fills `out` with the gradient of z before SiLU, whose derivative is `slope`."""
        qkv, carry = saved
        do = gradients[0].unflatten(1, (len(self.log_decay), -1))
        context.steps.attention_backward(qkv, *self, carry, do, slope, out, context.saturated)


class Rotation(NamedTuple):
    """Splits `[q, k, v]` into three tensors `[N, H, D]`, and gives q and k their rotary embeddings."""

    waves: Tensor  # [N, 2, D / 2]: the cosines and the sines, which get no gradient

    def forward(self, z: Tensor, context: Context) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the results, which overwrite z, and what `backward` needs."""
        parts = z.unflatten(1, (3, -1, 2 * self.waves.shape[2])).unbind(1)
        for x in parts[:2]:
            turn(x, x, self.waves, 1, context.backend)
        return list(parts), []

    def backward(
        self, saved: list[Tensor], gradients: list[Tensor], slope: Tensor | None, out: Matrix, context: Context
    ) -> None:
        """Fills `out` with the gradient of z."""
        dq, dk, dv = gradients
        width = dv[0].numel()
        context.steps.rotation_backward(dq, dk, self.waves, out.of_columns(0, 2 * width), context.saturated)
        context.steps.cast(dv.flatten(1), out.of_columns(2 * width, 3 * width), saturated=context.saturated)


Follower = Attention | Rotation
