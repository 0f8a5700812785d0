"""Rotary embeddings for a fused projection. Compiled from PyTorch, their backward pass is four times slower."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op, refuse_gradient


def rotate_qkv(qkv: Tensor, waves: Tensor, backend: str = "auto") -> list[Tensor]:
    """Splits `[N, 3 H, D]`, and rotates the halves of q and k: `[a, b] -> [a cos - b sin, b cos + a sin]`.

    `waves` is `[N, 2, D / 2]`: the cosines and the sines. It gets no gradient.
    """
    return _split(qkv, waves, resolve_backend(backend, qkv.device, qkv.dtype))


def _empty_parts(qkv: Tensor, *_: Any) -> list[Tensor]:
    return [qkv.new_empty(part.shape) for part in qkv.chunk(3, 1)]


@define_op("rotate_qkv", fake=_empty_parts)
def _split(qkv: Tensor, waves: Tensor, backend: str) -> list[Tensor]:
    parts = _empty_parts(qkv)
    _turn_qkv(sources=qkv.chunk(3, 1), targets=parts, waves=waves, sign=1, backend=backend)
    return parts


def _empty_whole(parts: list[Tensor], *_: Any) -> Tensor:
    N, H, D = parts[0].shape
    return parts[0].new_empty(N, 3 * H, D)


@define_op("rotate_qkv_backward", fake=_empty_whole)
def _join(gradients: list[Tensor], waves: Tensor, backend: str) -> Tensor:
    whole = _empty_whole(gradients)
    _turn_qkv(sources=gradients, targets=whole.chunk(3, 1), waves=waves, sign=-1, backend=backend)
    return whole


def _turn_qkv(sources: Sequence[Tensor], targets: Sequence[Tensor], waves: Tensor, sign: int, backend: str) -> None:
    """Fills the three targets with q and k, rotated by `sign` times the angles, and with v as it is."""
    q, k, v = sources
    q_target, k_target, v_target = targets
    v_target.copy_(v)
    turn(q, q_target, waves, sign, backend)
    turn(k, k_target, waves, sign, backend)


def turn(source: Tensor, target: Tensor, waves: Tensor, sign: int, backend: str) -> None:
    """Fills `target`, which may be `source` itself, with the heads `[N, H, D]` rotated by `sign` times the angles."""
    if backend == "triton":
        from .rotary_triton import launch

        launch(source, target, waves.contiguous(), sign)
    else:
        a, b = source.chunk(2, -1)
        cos = waves[:, :1]
        sin = sign * waves[:, 1:]
        target.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], -1))


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    _, waves, backend = inputs
    refuse_gradient("waves", waves)
    ctx.save_for_backward(waves)
    ctx.backend = backend


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor, None, None]:
    (waves,) = ctx.saved_tensors
    return _join(gradients, waves, ctx.backend), None, None


_split.register_autograd(_backward, setup_context=_save)
