"""Splits a fused projection into grouped q, k and v, and gives q and k their norm and their rotation in one pass."""

from typing import Any

import torch
from torch import Tensor

from ..backend import resolve_backend
from ..derivatives import define_op, refuse_gradient


def split_heads(
    qkv: Tensor, heads: int, waves: Tensor, gains: Tensor | None, eps: float, backend: str = "auto"
) -> list[Tensor]:
    """Splits `[N, H + 2 G, D]`, where H is `heads`. Each head x of q and k becomes `rotate(gain * x / rms(x))`.

    Args:
        waves: `[N, 2, R / 2]`, the cosines and the sines. The first R channels are rotated, as
            `[a, b] -> [a cos - b sin, b cos + a sin]`. It gets no gradient.
        gains: `[2, D]`, for q and for k. With None there is no norm.
    """
    if gains is not None:
        gains = gains.to(torch.promote_types(qkv.dtype, torch.float32))
    return _split(qkv, waves, gains, heads, eps, resolve_backend(backend, qkv.device, qkv.dtype))


def _parts(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    key_heads = (qkv.shape[1] - heads) // 2
    return qkv.split([heads, key_heads, key_heads], 1)


def _empty_parts(qkv: Tensor, waves: Tensor, gains: Tensor | None, heads: int, *_: Any) -> list[Tensor]:
    return [qkv.new_empty(part.shape) for part in _parts(qkv, heads)]


@define_op("split_heads", fake=_empty_parts)
def _split(qkv: Tensor, waves: Tensor, gains: Tensor | None, heads: int, eps: float, backend: str) -> list[Tensor]:
    fill = _forward
    if backend == "triton":
        from .heads_triton import forward as fill
    sources = _parts(qkv.contiguous(), heads)
    targets = _empty_parts(qkv, waves, gains, heads)
    for part in (0, 1):
        gain = None if gains is None else gains[part].contiguous()
        fill(sources[part], targets[part], waves.contiguous(), gain, eps)
    targets[2].copy_(sources[2])
    return targets


def _empty_gradients(d_parts: list[Tensor], qkv: Tensor | None, waves: Tensor, gains: Any, *_: Any) -> list[Tensor]:
    N, _H, D = d_parts[0].shape
    d_qkv = d_parts[0].new_empty(N, sum(part.shape[1] for part in d_parts), D)
    return [d_qkv] if gains is None else [d_qkv, gains.new_empty(gains.shape)]


@define_op("split_heads_backward", fake=_empty_gradients)
def _gradients(
    d_parts: list[Tensor], qkv: Tensor | None, waves: Tensor, gains: Tensor | None, eps: float, backend: str
) -> list[Tensor]:
    """Returns the gradient of qkv and, if there is a norm, that of the gains. Only a norm needs `qkv`."""
    fill = _backward_into
    if backend == "triton":
        from .heads_triton import backward as fill
    heads = d_parts[0].shape[1]
    results = _empty_gradients(d_parts, qkv, waves, gains)
    targets = _parts(results[0], heads)
    waves = waves.contiguous()
    for part in (0, 1):
        if qkv is None or gains is None:
            fill(d_parts[part], None, targets[part], waves, None, eps)
        else:
            x = _parts(qkv.contiguous(), heads)[part]
            results[1][part] = fill(d_parts[part], x, targets[part], waves, gains[part].contiguous(), eps)
    targets[2].copy_(d_parts[2])
    return results


def _forward(x: Tensor, y: Tensor, waves: Tensor, gain: Tensor | None, eps: float) -> None:
    """Fills y from x, both `[N, heads, D]`."""
    if gain is not None:
        x = x * _inverse_rms(x.to(gain.dtype), eps) * gain
    y.copy_(_turned(x, waves, sign=1))


def _backward_into(dy: Tensor, x: Tensor | None, dx: Tensor, waves: Tensor, gain: Tensor | None, eps: float) -> Any:
    """Fills dx, and returns the gain's gradient if there is one."""
    dz = _turned(dy, waves, sign=-1)
    if x is None or gain is None:
        dx.copy_(dz)
        return None
    inverse_rms = _inverse_rms(x.to(gain.dtype), eps)
    n = x * inverse_rms
    dn = dz * gain
    dx.copy_((dn - n * (n * dn).mean(-1, keepdim=True)) * inverse_rms)
    return (dz * n).sum((0, 1))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _turned(x: Tensor, waves: Tensor, sign: int) -> Tensor:
    half = waves.shape[2]
    a, b, still = x.split([half, half, x.shape[2] - 2 * half], -1)
    cos = waves[:, :1]
    sin = sign * waves[:, 1:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, still], -1)


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    qkv, waves, gains, _, ctx.eps, ctx.backend = inputs
    refuse_gradient("waves", waves)
    ctx.save_for_backward(None if gains is None else qkv, waves, gains)


def _backward(ctx: Any, d_parts: list[Tensor]) -> tuple:
    d_qkv, *d_gains = _gradients(d_parts, *ctx.saved_tensors, ctx.eps, ctx.backend)
    return d_qkv, None, d_gains[0] if d_gains else None, None, None, None


_split.register_autograd(_backward, setup_context=_save)
