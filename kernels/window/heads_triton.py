# mypy: allow-untyped-defs
"""The Triton kernels of the norm and the rotation of q or k. `heads.py` defines them.

A program takes SPAN tokens in turn, and all H heads of each as a tile [BH, BD]. The heads of a token lie side by side.
A head is `[a, b, rest]`, where a and b have HALF channels each, and are rotated.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..relaunch import relaunched

FORWARD_SPAN = 1
BACKWARD_SPAN = 8  # longer, because each program writes its own sum for the gain
VALUES_PER_WARP = 512
MAX_WARPS = 8


@triton.jit
def _tile_indices(BH: tl.constexpr, BD: tl.constexpr):
    """Returns each value's head and channel. Waves loaded as one row would have to pass through shared memory."""
    return tl.broadcast(tl.arange(0, BH)[:, None], tl.arange(0, BD)[None, :])


@triton.jit
def _load(X, mask):
    return tl.load(X, mask, other=0.0).to(tl.float32)


@triton.jit
def _partners(X, c, inside, HALF: tl.constexpr, SIGN: tl.constexpr):
    """Loads `[SIGN b, a, 0]` from pointers X to the channels c. Two shifted loads stay wide, unlike a gather."""
    return SIGN * _load(X + HALF, inside & (c < HALF)) + _load(X - HALF, inside & (c >= HALF) & (c < 2 * HALF))


@triton.jit
def _waves(WAVES, c, exists, HALF: tl.constexpr):
    """Returns `[cos, cos, 1]` and `[sin, sin, 0]`, from one token's `[cos, sin]`."""
    of_a = exists & (c < HALF)
    of_b = exists & (c >= HALF) & (c < 2 * HALF)
    cos = _load(WAVES + c, of_a) + _load(WAVES + c - HALF, of_b)
    sin = _load(WAVES + c + HALF, of_a) + _load(WAVES + c, of_b)
    return tl.where(c < 2 * HALF, cos, 1.0), sin


@triton.jit
def _inverse_rms(x, eps, D: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1 / D) + eps)


@relaunched
@triton.jit(do_not_specialize=["total"])
def heads_kernel(
    X, Y, WAVES, GAIN, total, x_token, eps,
    H: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Computes `Y = rotate(gain x / rms(x))`, or `rotate(x)` if GAIN is None."""
    h, c = _tile_indices(BH, BD)
    for step in range(SPAN):
        t = tl.program_id(0).to(tl.int64) * SPAN + step
        inside = (t < total) & (h < H) & (c < D)
        at = X + t * x_token + (h * D + c)
        x = _load(at, inside)
        partners = _partners(at, c, inside, HALF, -1)
        cos, sin = _waves(WAVES + t * (2 * HALF), c, t < total, HALF)
        if GAIN is not None:
            cos *= _load(GAIN + c, c < D)
            sin *= _partners(GAIN + c, c, c < D, HALF, 1)
        y = x * cos + partners * sin
        if GAIN is not None:
            y *= _inverse_rms(x, eps, D)
        tl.store(Y + t * (H * D) + (h * D + c), y.to(Y.dtype.element_ty), inside)


@relaunched
@triton.jit(do_not_specialize=["total"])
def heads_backward_kernel(
    DY, X, DX, WAVES, GAIN, D_GAIN, total, x_token, eps,
    H: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Rotates dy back and, unless GAIN is None, backpropagates through the norm. D_GAIN gets a partial sum."""
    h, c = _tile_indices(BH, BD)
    d_gain = tl.zeros([BH, BD], tl.float32)
    for step in range(SPAN):
        t = tl.program_id(0).to(tl.int64) * SPAN + step
        inside = (t < total) & (h < H) & (c < D)
        at = DY + t * (H * D) + (h * D + c)
        cos, sin = _waves(WAVES + t * (2 * HALF), c, t < total, HALF)
        dx = _load(at, inside) * cos - _partners(at, c, inside, HALF, -1) * sin
        if GAIN is not None:
            x = _load(X + t * x_token + (h * D + c), inside)
            inverse_rms = _inverse_rms(x, eps, D)
            n = x * inverse_rms
            d_gain += dx * n
            dn = dx * _load(GAIN + c, c < D)
            dx = (dn - n * (tl.sum(n * dn, 1, keep_dims=True) * (1 / D))) * inverse_rms
        tl.store(DX + t * x_token + (h * D + c), dx.to(DX.dtype.element_ty), inside)
    if GAIN is not None:
        channels = tl.arange(0, BD)
        tl.store(D_GAIN + tl.program_id(0).to(tl.int64) * D + channels, tl.sum(d_gain, 0), channels < D)


def forward(x: Tensor, y: Tensor, waves: Tensor, gain: Tensor | None, eps: float) -> None:
    """Fills a contiguous y from x, which is some heads of a contiguous tensor."""
    with on_device_of(x):
        heads_kernel[(tile_count(len(x), FORWARD_SPAN),)](
            X=x, Y=y, WAVES=waves, GAIN=gain, total=len(x), x_token=x.stride(0), eps=eps,
            SPAN=FORWARD_SPAN, **_tile(x, waves),
        )  # fmt: skip


def backward(dy: Tensor, x: Tensor | None, dx: Tensor, waves: Tensor, gain: Tensor | None, eps: float) -> Any:
    """Fills dx, which lies in its tensor as x does, and returns the gain's gradient if there is one."""
    programs = tile_count(len(dy), BACKWARD_SPAN)
    d_gain = None if gain is None else gain.new_empty(programs, len(gain))
    with on_device_of(dy):
        heads_backward_kernel[(programs,)](
            DY=dy.contiguous(), X=x, DX=dx, WAVES=waves, GAIN=gain, D_GAIN=d_gain, total=len(dy),
            x_token=dx.stride(0), eps=eps, SPAN=BACKWARD_SPAN, **_tile(dy, waves),
        )  # fmt: skip
    return None if d_gain is None else d_gain.sum(0)


def _tile(x: Tensor, waves: Tensor) -> dict[str, int]:
    _, H, D = x.shape
    rows = next_power_of_2(H)
    columns = next_power_of_2(D)
    warps = min(max(1, rows * columns // VALUES_PER_WARP), MAX_WARPS)
    return {"H": H, "D": D, "HALF": waves.shape[2], "BH": rows, "BD": columns, "num_warps": warps}
