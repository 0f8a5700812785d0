"""The linear scan `h_t = a_t h_{t-1} + b_t`. It never divides by a product of the `a`, so `a = 0` is a reset."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import resolve_backend
from .derivatives import define_op


def linear_scan(a: Tensor, b: Tensor, h0: Tensor | None = None, backend: str = "auto") -> Tensor:
    """Returns all `h`, `[B, T, D]` like `a` and `b`, from `h0` `[B, D]` or from zero. It computes in fp32 at least."""
    if a.ndim != 3 or a.shape != b.shape or not a.is_floating_point() or not b.is_floating_point():
        raise ValueError(
            f"a and b must be floats [B, T, D], but are {a.dtype} {list(a.shape)} and {b.dtype} {list(b.shape)}"
        )
    if h0 is not None and h0.shape != a.shape[::2]:
        raise ValueError(f"h0 must be [B, D] = {list(a.shape[::2])}, but is {list(h0.shape)}")
    if any(x is not None and x.device != b.device for x in (a, h0)):
        raise ValueError(f"a and h0 must be on {b.device}, where b is")
    start = b.new_zeros(b.shape[::2]) if h0 is None else h0
    return scan(a, b, start, resolve_backend(backend, b.device, torch.promote_types(a.dtype, b.dtype)))


def _empty_states(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return b.new_empty(b.shape)


@define_op("scan", fake=_empty_states)
def scan(a: Tensor, b: Tensor, h0: Tensor, backend: str) -> Tensor:
    """Computes `linear_scan` as a custom op."""
    if backend == "triton":
        from .recurrence.scan_triton import forward

        return forward(a.contiguous(), b.contiguous(), h0.contiguous())
    return _doubling(a, b, h0).to(b.dtype).contiguous()


def _empty_gradients(a: Tensor, h: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.shape), h.new_empty(h.shape)


@define_op("scan_backward", fake=_empty_gradients)
def scan_backward(a: Tensor, h: Tensor, h0: Tensor, dh: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Computes the reverse scan `db_t = a_{t+1} db_{t+1} + dh_t`, and `da_t = db_t h_{t-1}`."""
    if backend == "triton":
        from .recurrence.scan_triton import backward

        return backward(a.contiguous(), h, h0.contiguous(), dh.contiguous())
    next_a = F.pad(a, (0, 0, 0, 1))[:, 1:]
    db = _doubling(next_a.flip(1), dh.flip(1), torch.zeros_like(h0)).flip(1)
    previous_h = torch.cat([h0[:, None], h], 1)[:, :-1]
    da = db * previous_h
    return da.to(a.dtype).contiguous(), db.to(h.dtype).contiguous()


def _doubling(a: Tensor, b: Tensor, h0: Tensor) -> Tensor:
    """Scans in log2 T rounds. After each, a position holds the map of twice as many steps that end there."""
    wide = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    a = a.to(wide, copy=True)
    b = b.to(wide, copy=True)
    b[:, :1] += a[:, :1] * h0[:, None]
    reach = 1
    while reach < b.shape[1]:
        b[:, reach:] = torch.addcmul(b[:, reach:], a[:, reach:], b[:, :-reach])
        a[:, reach:] = a[:, reach:] * a[:, :-reach]
        reach *= 2
    return b


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, _, h0, backend = inputs
    ctx.save_for_backward(a, output, h0)
    ctx.backend = backend


def _backward(ctx: Any, dh: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
    a, h, h0 = ctx.saved_tensors
    da, db = scan_backward(a, h, h0, dh, ctx.backend)
    dh0 = (a[:, :1] * db[:, :1]).sum(1).to(h0.dtype)
    return da, db, dh0, None


scan.register_autograd(_backward, setup_context=_save)
