# mypy: allow-untyped-defs
"""The Triton kernel of rotary embeddings."""

import triton
import triton.language as tl
from torch import Tensor

from ..backend import addressable, on_device_of
from ..gpu import next_power_of_2
from ..tiles_triton import load_tile, store_tile

PAIRS_PER_WARP = 256
MAX_WARPS = 8


@triton.jit
def rotary_kernel(
    X, Y, WAVES, SCALE, x_token, x_head, y_token,
    H: tl.constexpr, HALF: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr, SIGN: tl.constexpr,
):  # fmt: skip
    """Computes `y = [a cos - b sin, b cos + a sin]` for one token's heads `x = [a, b]`. SIGN -1 rotates back.

    Unless SCALE is None, y is divided by it.
    """
    t = tl.program_id(0).to(tl.int64)
    h = tl.arange(0, BH)
    c = tl.arange(0, BD)
    X += t * x_token
    Y += t * y_token
    WAVES = WAVES + t * 2 * HALF + c
    cos = tl.load(WAVES, c < HALF)[None, :]
    sin = SIGN * tl.load(WAVES + HALF, c < HALF)[None, :]
    if SCALE is not None:
        cos /= tl.load(SCALE)
        sin /= tl.load(SCALE)
    a = load_tile(X, h.to(tl.int64), x_head, h < H, c, HALF)
    b = load_tile(X + HALF, h.to(tl.int64), x_head, h < H, c, HALF)
    store_tile(Y, h, 2 * HALF, h < H, c, HALF, a * cos - b * sin)
    store_tile(Y + HALF, h, 2 * HALF, h < H, c, HALF, b * cos + a * sin)


def launch(x: Tensor, y: Tensor, waves: Tensor, sign: int, scale: Tensor | None = None) -> None:
    """Fills y with x rotated by `sign` times the angles of `waves`, and divided by `scale`. Both are `[N, H, D]`."""
    x = addressable(x)
    total, H, D = x.shape
    head_tile = next_power_of_2(H)
    pair_tile = next_power_of_2(D // 2)
    warps = min(MAX_WARPS, max(1, head_tile * pair_tile // PAIRS_PER_WARP))
    with on_device_of(x):
        rotary_kernel[(total,)](
            X=x, x_token=x.stride(0), x_head=x.stride(1),
            Y=y, y_token=y.stride(0),
            WAVES=waves, SIGN=sign, SCALE=scale,
            H=H, HALF=D // 2, BH=head_tile, BD=pair_tile, num_warps=warps,
        )  # fmt: skip
