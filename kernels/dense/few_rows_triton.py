# mypy: allow-untyped-defs
"""Matmuls of a few rows, fused with the norm and the gate before them and the residual sum after them.

Launch overhead dominates the time of such a step. Up to `MOST_ROWS`, one launch does all of that for three
matrices. With more rows tensor cores pay off: up to `ROW_TILE`, one launch does the norm and three matmuls on them.
Otherwise one launch prepares the rows, and cuBLAS multiplies them.

The launches overlap, as `overlap_triton.py` describes. No kernel that is still running may write the matrices.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import HOPPER_SHARED_BYTES, gpu_of, next_power_of_2, tile_count
from ..overlap_triton import overlapped, prefetch, start_next, wait_for_earlier
from ..tiles_triton import load_tile, store_tile
from .few_rows import Rows

MOST_ROWS = 4
MATRICES = 3  # in a launch
PROGRAM_WEIGHTS = 4096
ROW_WARPS = 2
INPUT_TILE = 1024
ROW_TILE = 64
DOT_TILE = {"BN": 64, "BK": 128, "num_warps": 8, "num_stages": 4}


@triton.jit
def load_gated(X, WEIGHT, GATE, at, K: tl.constexpr, ACTIVATION: tl.constexpr):
    """Computes `x * weight * activation(gate)` at those channels, and `x^2`."""
    x = tl.load(X + at, at < K, 0.0).to(tl.float32)
    squares = x * x
    if WEIGHT is not None:
        x *= tl.load(WEIGHT + at, at < K, 0.0).to(tl.float32)
    if GATE is not None:
        gate = tl.load(GATE + at, at < K, 0.0).to(tl.float32)
        if ACTIVATION == "sigmoid":
            gate = tl.sigmoid(gate)
        elif ACTIVATION == "silu":
            gate *= tl.sigmoid(gate)
        x *= gate
    return x, squares


@triton.jit
def prepare_rows_kernel(
    X, WEIGHT, GATE, Y, x_row, gate_row,
    K: tl.constexpr, BK: tl.constexpr, EPS: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes `y = x * weight * activation(gate) / rms(x)` for one row."""
    start_next(OVERLAP)
    wait_for_earlier(OVERLAP)
    row = tl.program_id(0)
    at = tl.arange(0, BK)
    if GATE is not None:
        GATE += row * gate_row
    y, squares = load_gated(X + row * x_row, WEIGHT, GATE, at, K, ACTIVATION)
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + EPS)
    tl.store(Y + row * K + at, y.to(Y.dtype.element_ty), at < K)


@triton.jit
def locate(tile, W0, W1, W2, Y0, Y1, Y2, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, BN: tl.constexpr):
    """Returns a tile's matrix `[N, K]`, its result, N, and its outputs. The matrices' tiles follow each other."""
    second = (N0 + BN - 1) // BN
    third = second + (N1 + BN - 1) // BN
    W, Y, N, first = W0, Y0, tl.full((), N0, tl.int32), tile * BN
    if tile >= third:
        W, Y, N, first = W2, Y2, tl.full((), N2, tl.int32), (tile - third) * BN
    elif tile >= second:
        W, Y, N, first = W1, Y1, tl.full((), N1, tl.int32), (tile - second) * BN
    return W, Y, N, first + tl.arange(0, BN)


@triton.jit
def row_matmuls_kernel(
    X, WEIGHT, GATE, W0, W1, W2, Y0, Y1, Y2, x_row, gate_row,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    EPS: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes BN values of `y = (x * weight * activation(gate)) W^T / rms(x)` for one row. ADD adds them to y.

    It loads its weights while earlier kernels run. A tile's rows are neighbours, so that L2 serves all but one.
    """
    start_next(OVERLAP)
    row = tl.program_id(0)
    tile = tl.program_id(1) + tl.program_id(2) * tl.num_programs(1)
    W, Y, N, outputs = locate(tile, W0, W1, W2, Y0, Y1, Y2, N0, N1, N2, BN)
    X, Y = X + row * x_row, Y + row * N + outputs
    if GATE is not None:
        GATE += row * gate_row
    channels = tl.arange(0, BK)[None, :]
    W += outputs[:, None].to(tl.int64) * K
    weights = ()  # type: tuple
    for start in tl.static_range(0, K, BK):
        w = tl.load(W + start + channels, (outputs[:, None] < N) & (start + channels < K), 0.0)
        weights = weights + (w,)  # noqa: RUF005  (Triton cannot unpack a tuple)
        if WEIGHT is not None:
            prefetch(WEIGHT + tl.minimum(start + tl.arange(0, (BK + 15) // 16) * 16, K - 1), OVERLAP)

    wait_for_earlier(OVERLAP)
    before = tl.load(Y, outputs < N, 0.0).to(tl.float32) if ADD else 0.0
    x, all_squares = load_gated(X, WEIGHT, GATE, channels, K, ACTIVATION)
    sums = weights[0].to(tl.float32) * x
    for start in tl.static_range(BK, K, BK):
        x, squares = load_gated(X, WEIGHT, GATE, start + channels, K, ACTIVATION)
        sums += weights[start // BK].to(tl.float32) * x
        all_squares += squares
    y = tl.sum(sums, 1)
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(all_squares, 1) / K + EPS)
    tl.store(Y, (before + y).to(Y.dtype.element_ty), outputs < N)


@triton.jit(do_not_specialize=["count"])
def tile_matmuls_kernel(
    X, WEIGHT, W0, W1, W2, Y0, Y1, Y2, x_row, count,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes BN columns of `y = (x * weight) W^T / rms(x)` for all `count` rows, which are at most BM."""
    start_next(OVERLAP)
    W, Y, N, outputs = locate(tl.program_id(0), W0, W1, W2, Y0, Y1, Y2, N0, N1, N2, BN)
    wait_for_earlier(OVERLAP)
    rows = tl.arange(0, BM)
    minus_y = tl.zeros((BM, BN), tl.float32)
    squares = tl.zeros((BM, BK), tl.float32)
    for start in range(0, K, BK):
        at = start + tl.arange(0, BK)
        x = load_tile(X, rows, x_row, rows < count, at, K)
        w = load_tile(W, outputs.to(tl.int64), K, outputs < N, at, K)
        if EPS is not None:
            squares += x.to(tl.float32) * x.to(tl.float32)
        if WEIGHT is not None:
            x *= tl.load(WEIGHT + at, at < K, 0.0).to(x.dtype)[None, :]
        # Subtracting ends the matmul here. Left in flight, it could find x overwritten by a later iteration's load.
        minus_y -= tl.dot(x.to(w.dtype), tl.trans(w))
    y = -minus_y
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(squares, 1) / K + EPS)[:, None]
    store_tile(Y, rows, N, rows < count, outputs, N, y)


def matmuls(rows: Rows, matrices: list[Tensor]) -> list[Tensor]:
    """Returns `rows W^T` for each contiguous matrix W."""
    if len(rows.x) > MOST_ROWS and not _fits_a_tile(rows):
        x = _prepared(rows, matrices[0].dtype)
        return [x @ matrix.T for matrix in matrices]
    results = [matrix.new_empty(len(rows.x), len(matrix)) for matrix in matrices]
    for first in range(0, len(matrices), MATRICES):
        some = slice(first, first + MATRICES)
        if len(rows.x) > MOST_ROWS:
            _multiply_tile(rows, matrices[some], results[some])
        else:
            _multiply(rows, matrices[some], results[some], add=False)
    return results


def add_matmul(rows: Rows, matrix: Tensor, total: Tensor) -> None:
    """Computes `total += rows W^T`, where both W and the total are contiguous."""
    if len(rows.x) > MOST_ROWS:
        total.addmm_(_prepared(rows, matrix.dtype), matrix.T)
    else:
        _multiply(rows, [matrix], [total], add=True)


def _fits_a_tile(rows: Rows) -> bool:
    """Returns whether `tile_matmuls_kernel` takes them. Its stages need Hopper's shared memory."""
    x = rows.x
    has_room = gpu_of(x.device).shared_bytes >= HOPPER_SHARED_BYTES
    return len(x) <= ROW_TILE and rows.gate is None and x.dtype == torch.bfloat16 and has_room


def _prepared(rows: Rows, dtype: torch.dtype) -> Tensor:
    if rows.eps is None and rows.weight is None and rows.gate is None:
        return rows.x.to(dtype)
    B, K = rows.x.shape
    y = rows.x.new_empty(B, K, dtype=dtype)
    tile = next_power_of_2(K)
    with on_device_of(y):
        warps = min(max(tile // 256, 1), 16)
        prepare_rows_kernel[(B,)](**_arguments(rows), Y=y, BK=tile, num_warps=warps, **overlapped())
    return y


def _multiply(rows: Rows, matrices: list[Tensor], results: list[Tensor], add: bool) -> None:
    arguments = _arguments(rows) | _matrix_arguments(matrices, results)
    setting = _row_setting(arguments["K"], sum(map(len, matrices)))
    tiles = sum(tile_count(len(matrix), setting["BN"]) for matrix in matrices)
    layers = tile_count(tiles, 2**16 - 1)  # a grid's second axis ends there, and a large vocabulary does not
    with on_device_of(rows.x):
        grid = (len(rows.x), tile_count(tiles, layers), layers)
        row_matmuls_kernel[grid](**arguments, **setting, ADD=add, **overlapped())


def _row_setting(K: int, N: int) -> dict[str, int]:
    """Returns the tile of `row_matmuls_kernel`, whose weights all fit in its registers."""
    width = next_power_of_2(K)
    if width <= 256:
        return {"BN": 4, "BK": width, "num_warps": 1}
    return {"BN": max(1, PROGRAM_WEIGHTS // width), "BK": min(width, INPUT_TILE), "num_warps": ROW_WARPS}


def _multiply_tile(rows: Rows, matrices: list[Tensor], results: list[Tensor]) -> None:
    x = rows.x.contiguous()
    tiles = sum(tile_count(len(matrix), DOT_TILE["BN"]) for matrix in matrices)
    with on_device_of(x):
        tile_matmuls_kernel[(tiles,)](
            X=x, x_row=x.stride(0), count=len(x), K=x.shape[1], WEIGHT=rows.weight, EPS=rows.eps,
            **_matrix_arguments(matrices, results), BM=ROW_TILE, **DOT_TILE, **overlapped(),
        )  # fmt: skip


def _matrix_arguments(matrices: list[Tensor], results: list[Tensor]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for index in range(MATRICES):
        is_used = index < len(matrices)
        arguments[f"W{index}"] = matrices[index if is_used else 0]
        arguments[f"Y{index}"] = results[index if is_used else 0]
        arguments[f"N{index}"] = len(matrices[index]) if is_used else 0
    return arguments


def _arguments(rows: Rows) -> dict[str, Any]:
    x, gate = (part if part is None or part.stride(1) == 1 else part.contiguous() for part in (rows.x, rows.gate))
    assert x is not None
    return {
        "X": x,
        "x_row": x.stride(0),
        "GATE": gate,
        "gate_row": 0 if gate is None else gate.stride(0),
        "WEIGHT": rows.weight,
        "K": x.shape[1],
        "EPS": rows.eps,
        "ACTIVATION": rows.activation,
    }
