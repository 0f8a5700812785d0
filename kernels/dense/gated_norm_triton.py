# mypy: allow-untyped-defs
"""The Triton kernels of the gated norm. `gated_norm.py` defines what they compute.

A *row* is the SIZE channels that are normalised together, and a token has GROUPS of them. A tile is `[BR, BS]`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..handover import Slot
from ..relaunch import relaunched
from ..tiles_triton import sigmoid


class Setting(NamedTuple):
    values: int  # in a tile, unless one row is longer
    values_per_warp: int
    tiles: int = 1  # in a program


FORWARD = Setting(values=2048, values_per_warp=512)
BACKWARD = Setting(values=2048, values_per_warp=256, tiles=16)
MOST_WARPS = 16


@triton.jit
def _tile(tile, total, GROUPS: tl.constexpr, SIZE: tl.constexpr, BR: tl.constexpr, BS: tl.constexpr):
    """Returns a tile's rows, its offsets in a contiguous tensor, and which rows and which offsets exist."""
    row = tile.to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    c = tl.arange(0, BS)[None, :]
    is_row = row < tl.cast(total, tl.int64) * GROUPS
    return row, row * SIZE + c, is_row, is_row & (c < SIZE)


@triton.jit
def _load(X, at, real):
    return tl.load(X + at, real, other=0.0).to(tl.float32)


@triton.jit
def _inputs(O, SHORTCUT, GATE, at, gate_at, real):
    """Returns o with its shortcut, the gate, and the gate's sigmoid."""
    o = _load(O, at, real)
    if SHORTCUT is not None:
        o += _load(SHORTCUT, at, real)
    gate = _load(GATE, gate_at, real)
    return o, gate, sigmoid(gate) if GATE.dtype.element_ty == tl.bfloat16 else tl.sigmoid(gate)


@triton.jit
def _mean(x, SIZE: tl.constexpr):
    return tl.sum(x, 1, keep_dims=True) * (1 / SIZE)


@relaunched
@triton.jit(do_not_specialize=["total"])
def gated_norm_kernel(
    O, SHORTCUT, GATE, WEIGHT, Y, PEAKS, total, eps, gate_gap: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, BR: tl.constexpr, BS: tl.constexpr,
    GATE_FIRST: tl.constexpr, SIGMOID: tl.constexpr,
):  # fmt: skip
    """Computes one tile of Y, and each row's largest magnitude. `gate_gap` values lie between the gate's tokens."""
    row, at, is_row, real = _tile(tl.program_id(0), total, GROUPS, SIZE, BR, BS)
    o, gate, opening = _inputs(O, SHORTCUT, GATE, at, at + row // GROUPS * gate_gap, real)
    y = o * opening if SIGMOID else o * gate * opening
    x = y if GATE_FIRST else o
    c = tl.broadcast_to(tl.arange(0, BS)[None, :], [BR, BS])  # A single row would load in another layout.
    y *= tl.rsqrt(_mean(x * x, SIZE) + eps) * _load(WEIGHT, c, c < SIZE)
    tl.store(Y + at, y.to(Y.dtype.element_ty), real)
    tl.store(PEAKS + row, tl.max(tl.abs(y), 1, keep_dims=True).to(PEAKS.dtype.element_ty), is_row)


@relaunched
@triton.jit(do_not_specialize=["total"])
def gated_norm_backward_kernel(
    O, SHORTCUT, GATE, WEIGHT, DY, DO, D_GATE, SCALE, SUMS, total, eps,
    gate_gap: tl.constexpr, d_gate_gap: tl.constexpr, TILES: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, BR: tl.constexpr, BS: tl.constexpr,
    GATE_FIRST: tl.constexpr, SIGMOID: tl.constexpr,
):  # fmt: skip
    """Computes the gradients of o and the gate for TILES tiles. SUMS gets their share of the weight's gradient.

    The gate's gradient is divided by SCALE, unless that is None.
    """
    c = tl.arange(0, BS)[None, :]
    weight = _load(WEIGHT, c, c < SIZE)
    d_weight = tl.zeros([BR, BS], tl.float32)
    unit = 1.0 if SCALE is None else 1 / tl.load(SCALE)
    for step in range(TILES):
        row, at, is_row, real = _tile(tl.program_id(0) * TILES + step, total, GROUPS, SIZE, BR, BS)
        o, gate, opening = _inputs(O, SHORTCUT, GATE, at, at + row // GROUPS * gate_gap, real)
        dy = _load(DY, at, real)
        factor = opening if SIGMOID else gate * opening
        gated = o * factor
        x = gated if GATE_FIRST else o
        inverse_rms = tl.where(is_row, tl.rsqrt(_mean(x * x, SIZE) + eps), 0.0)
        d_weight += dy * inverse_rms * gated
        d_gated = dy * inverse_rms * weight  # This leaves out the norm's own term, which the next line computes.
        through_norm = x * (_mean(d_gated * gated, SIZE) * inverse_rms * inverse_rms)
        if GATE_FIRST:
            d_gated -= through_norm
        do = d_gated * factor if GATE_FIRST else d_gated * factor - through_norm
        d_gate = d_gated * o * (factor - factor * opening if SIGMOID else opening + factor - factor * opening)
        tl.store(DO + at, do.to(DO.dtype.element_ty), real)
        tl.store(D_GATE + at + row // GROUPS * d_gate_gap, (d_gate * unit).to(D_GATE.dtype.element_ty), real)
    tl.store(SUMS + tl.program_id(0).to(tl.int64) * SIZE + c, tl.sum(d_weight, 0, keep_dims=True), c < SIZE)


def forward(
    o: Tensor,
    shortcut: Tensor | None,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    gate_first: bool,
    is_sigmoid: bool,
    y: Tensor,
    peaks: Tensor,
) -> None:
    """Fills y and `peaks`."""
    programs, shared = _arguments(o, shortcut, gate, weight, FORWARD)
    with on_device_of(o):
        gated_norm_kernel[(programs,)](**shared, Y=y, PEAKS=peaks, eps=eps, GATE_FIRST=gate_first, SIGMOID=is_sigmoid)


def backward(
    dy: Tensor,
    o: Tensor,
    shortcut: Tensor | None,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    gate_first: bool,
    is_sigmoid: bool,
    d_gate: Slot,
) -> list[Tensor]:
    """Fills `d_gate`, and returns the gradients of o and the weight."""
    do = o.new_empty(o.shape)
    programs, shared = _arguments(o, shortcut, gate, weight, BACKWARD)
    # Each program writes its own sum, so that their total does not depend on the order in which programs run.
    sums = o.new_empty((programs, len(weight)), dtype=torch.float32)
    with on_device_of(o):
        gated_norm_backward_kernel[(programs,)](
            **shared, DY=dy.contiguous(), DO=do, D_GATE=d_gate.rows, d_gate_gap=_gap(d_gate.rows), SCALE=d_gate.scale,
            SUMS=sums, eps=eps, GATE_FIRST=gate_first, SIGMOID=is_sigmoid, TILES=BACKWARD.tiles,
        )  # fmt: skip
    return [do, sums.sum(0).to(weight.dtype)]


def _arguments(
    o: Tensor, shortcut: Tensor | None, gate: Tensor, weight: Tensor, setting: Setting
) -> tuple[int, dict[str, Any]]:
    """Returns the number of programs, and the arguments that both kernels take."""
    total, width = o.shape
    size = len(weight)
    columns = next_power_of_2(size)
    rows = max(1, setting.values // columns)
    shortcut = None if shortcut is None else shortcut.contiguous()
    gate = gate if gate.stride(1) == 1 else gate.contiguous()
    return tile_count(total * (width // size), rows * setting.tiles), {
        "O": o.contiguous(), "SHORTCUT": shortcut, "GATE": gate, "gate_gap": _gap(gate),
        "WEIGHT": weight.contiguous(), "total": total, "GROUPS": width // size, "SIZE": size, "BR": rows, "BS": columns,
        "num_warps": min(rows * columns // setting.values_per_warp, MOST_WARPS),
    }  # fmt: skip


def _gap(x: Tensor) -> int:
    """Returns how many values lie between two rows of a view."""
    return x.stride(0) - x.shape[1]
