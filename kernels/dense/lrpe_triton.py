# mypy: allow-untyped-defs
"""The Triton kernels of LRPE. QKV is [total, 3 H, D], and Q and K are [total, H, 2 D]. A program takes one head."""

import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..tiles_triton import SIZES

ROWS = 16


@triton.jit
def _waves(POSITIONS, FREQUENCIES, total, H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, ROWS: tl.constexpr):
    """Returns this program's offsets in QKV and in Q, which of them exist, and their cosines and sines."""
    t = (tl.program_id(0) // H).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    h = tl.program_id(0) % H
    c = tl.arange(0, BD)[None, :]
    turns = tl.load(POSITIONS + t, t < total, other=0).to(tl.float64) * tl.load(FREQUENCIES + h * D + c, c < D, other=0)
    angle = (turns - tl.floor(turns)).to(tl.float32) * 6.283185307179586  # Whole turns are subtracted in fp64.
    return (t * 3 * H + h) * D + c, (t * H + h) * 2 * D + c, (t < total) & (c < D), tl.cos(angle), tl.sin(angle)


@triton.jit(do_not_specialize=SIZES)
def lrpe_kernel(
    QKV, POSITIONS, FREQUENCIES, Q, K, total, H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, ROWS: tl.constexpr
):
    """Computes `Q, K = [x cos, x sin]` for the first two thirds of QKV."""
    at, doubled, inside, cos, sin = _waves(POSITIONS, FREQUENCIES, total, H, D, BD, ROWS)
    for part in tl.static_range(2):
        OUT = Q if part == 0 else K
        x = tl.load(QKV + at + part * H * D, inside).to(tl.float32)
        tl.store(OUT + doubled, (x * cos).to(OUT.dtype.element_ty), inside)
        tl.store(OUT + doubled + D, (x * sin).to(OUT.dtype.element_ty), inside)


@triton.jit(do_not_specialize=SIZES)
def lrpe_backward_kernel(
    D_QKV, POSITIONS, FREQUENCIES, DQ, DK, total, H: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, ROWS: tl.constexpr
):
    """Computes `dx = d_first cos + d_second sin` for the first two thirds of D_QKV."""
    at, doubled, inside, cos, sin = _waves(POSITIONS, FREQUENCIES, total, H, D, BD, ROWS)
    for part in tl.static_range(2):
        IN = DQ if part == 0 else DK
        dx = tl.load(IN + doubled, inside) * cos + tl.load(IN + doubled + D, inside) * sin
        tl.store(D_QKV + at + part * H * D, dx.to(D_QKV.dtype.element_ty), inside)


def forward(qkv: Tensor, positions: Tensor, frequencies: Tensor, q: Tensor, k: Tensor) -> None:
    """Fills q and k."""
    B, T, heads, D = qkv.shape
    H = heads // 3
    with on_device_of(qkv):
        lrpe_kernel[(tile_count(B * T, ROWS) * H,)](
            QKV=qkv, POSITIONS=positions, FREQUENCIES=frequencies, Q=q, K=k,
            total=B * T, H=H, D=D, BD=next_power_of_2(D), ROWS=ROWS, num_warps=8,
        )  # fmt: skip


def backward(dq: Tensor, dk: Tensor, dv: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    B, T, H, D = dv.shape
    d_qkv = dv.new_empty(B, T, 3 * H, D)
    d_qkv[:, :, 2 * H :] = dv
    with on_device_of(dv):
        lrpe_backward_kernel[(tile_count(B * T, ROWS) * H,)](
            D_QKV=d_qkv, POSITIONS=positions, FREQUENCIES=frequencies, DQ=dq, DK=dk,
            total=B * T, H=H, D=D, BD=next_power_of_2(D), ROWS=ROWS, num_warps=8,
        )  # fmt: skip
    return d_qkv
