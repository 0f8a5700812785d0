"""The Triton kernel of the linear scan. A run of steps is the pair (keep, own) of the map `h -> keep h + own`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention_settings import card
from .backend import on_device_of
from .tiles_triton import SIZES

STEPS, CHANNELS = 64, 32  # of a tile


@triton.jit
def _compose(keep_first, own_first, keep, own):
    return keep * keep_first, keep * own_first + own


@triton.jit(do_not_specialize=SIZES)
def scan_kernel(
    A, B, START, OUT, KEEP, H, H0, DA, total, span, spans,
    D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Scans one span of one row for BD channels, from START, a tile at a time.

    With KEEP, it writes only the span's pair, to KEEP and OUT. With REVERSE it is the backward pass: time runs
    backward, step t takes `a_{t+1}`, and DA gets the result times `h_{t-1}`.
    """
    TILES: tl.constexpr = (D + BD - 1) // BD
    slot, c = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES * BD + tl.arange(0, BD)
    row, lo, r = slot // spans, slot % spans * span, tl.arange(0, BT)
    hi = tl.minimum(lo + span, total)
    h, keep = tl.zeros([BD], tl.float32), tl.full([BD], 1.0, tl.float32)
    if KEEP is None:
        h += tl.load(START + slot * D + c, c < D, other=0.0)
    for first in tl.range(lo, hi, BT, num_stages=3):
        t = total - 1 - (first + r) if REVERSE else first + r
        at, real = (row * total + t)[:, None] * D + c[None, :], (first + r < hi)[:, None] & (c < D)[None, :]
        a = tl.load(A + at + D, real & (t + 1 < total)[:, None], other=1.0) if REVERSE else tl.load(A + at, real, 1.0)
        b = tl.load(B + at, real, other=0.0)
        keeps, owns = tl.associative_scan((a.to(tl.float32), b.to(tl.float32)), 0, _compose)
        tile, last = keeps * h[None, :] + owns, (r == BT - 1)[:, None]
        h = tl.sum(tl.where(last, tile, 0.0), 0)
        if KEEP is not None:
            keep *= tl.sum(tl.where(last, keeps, 0.0), 0)
        else:
            tl.store(OUT + at, tile.to(OUT.dtype.element_ty), real)
        if DA is not None:
            earlier = tl.load(H + at - D, real & (t > 0)[:, None], other=0.0).to(tl.float32)
            earlier = tl.where((t > 0)[:, None], earlier, tl.load(H0 + row * D + c, c < D).to(tl.float32)[None, :])
            tl.store(DA + at, (tile * earlier).to(DA.dtype.element_ty), real)
    if KEEP is not None:
        tl.store(KEEP + slot * D + c, keep, c < D)
        tl.store(OUT + slot * D + c, h, c < D)


def forward(a: Tensor, b: Tensor, h0: Tensor) -> Tensor:
    return _scan(a, b, h0, (None, None, None))


def backward(a: Tensor, h: Tensor, h0: Tensor, dh: Tensor) -> tuple[Tensor, Tensor]:
    da = torch.empty_like(a)
    return da, _scan(a, dh, torch.zeros_like(h0), (h, h0, da))


def _scan(a: Tensor, b: Tensor, start: Tensor, gradient: tuple) -> Tensor:
    """If the rows and channels leave most of the card idle, time is cut into spans, whose pairs are scanned first."""
    (rows, total, D), out, reverse = b.shape, torch.empty_like(b), gradient[0] is not None
    programs, slots = rows * triton.cdiv(D, CHANNELS), card(b.device).multiprocessors
    wanted = 1 if not 0 < programs < slots or total <= 4 * STEPS else min(4 * slots // programs, 4 * STEPS)
    span = max(1, triton.cdiv(total, wanted * STEPS)) * STEPS
    spans = triton.cdiv(total, span)
    shared = (total, span, spans, D, STEPS, CHANNELS, reverse)
    with on_device_of(b):
        if spans > 1:
            keep, own = (b.new_empty((rows, spans, D), dtype=torch.float32) for _ in range(2))
            scan_kernel[(programs * spans,)](a, b, None, own, keep, None, None, None, *shared)
            start = torch.cat([start[:, None].float(), forward(keep, own, start)[:, :-1]], 1)
        scan_kernel[(programs * spans,)](a, b, start, out, None, *gradient, *shared)
    return out
