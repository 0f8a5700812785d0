# mypy: allow-untyped-defs
"""The Triton kernel of the Gram matrices in Muon's iteration. They are symmetric, so it computes half of each."""

import triton
import triton.language as tl
from torch import Tensor

from ..backend import dot_precision, on_device_of
from ..gpu import tile_count

TILE = {"B": 128, "num_warps": 4, "num_stages": 3}
DEPTH_BYTES = 128


@triton.jit
def _load(X, rows, k, x_row, x_column, N: tl.constexpr, K: tl.constexpr):
    inside = (rows < N)[:, None] & (k < K)[None, :]
    return tl.load(X + (rows[:, None] * x_row + k[None, :] * x_column), inside, other=0.0)


@triton.jit
def gram_kernel(
    X, OUT, x_batch, x_row, x_column, square, linear, constant,
    N: tl.constexpr, K: tl.constexpr, B: tl.constexpr, BK: tl.constexpr, POLYNOMIAL: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes a tile of `X X^T` on or below the diagonal, and its mirror image, for an X that is `[N, K]`.

    With POLYNOMIAL, X is symmetric itself, and the result is `square X X + linear X + constant I`.
    """
    i, j = tl.program_id(0), tl.program_id(1)
    if j > i:
        return
    batch = tl.program_id(2).to(tl.int64)
    X += batch * x_batch
    OUT += batch * N * N
    rows, columns = i * B + tl.arange(0, B), j * B + tl.arange(0, B)
    y = tl.zeros([B, B], tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left, right = _load(X, rows, k, x_row, x_column, N, K), _load(X, columns, k, x_row, x_column, N, K)
        y = tl.dot(left, right.T, y, input_precision=PRECISION)
    if POLYNOMIAL:
        y = square * y + linear * _load(X, rows, columns, x_row, x_column, N, N).to(tl.float32)
        y += tl.where(rows[:, None] == columns[None, :], constant, 0.0)
    y = y.to(OUT.dtype.element_ty)
    inside = (rows < N)[:, None] & (columns < N)[None, :]
    tl.store(OUT + (rows[:, None] * N + columns[None, :]), y, inside)
    if j < i:
        tl.store(OUT + (columns[:, None] * N + rows[None, :]), y.T, inside.T)


def gram(x: Tensor) -> Tensor:
    """Returns `x x^T` for a batch of matrices `[n, rows, columns]`, which may be a transposed view."""
    return _launch(x, 1.0, 0.0, 0.0, is_polynomial=False)


def polynomial(x: Tensor, square: float, linear: float, constant: float) -> Tensor:
    """Returns `square x x + linear x + constant I` for a batch of symmetric matrices."""
    return _launch(x, square, linear, constant, is_polynomial=True)


def _launch(x: Tensor, square: float, linear: float, constant: float, is_polynomial: bool) -> Tensor:
    count, N, K = x.shape
    out = x.new_empty(count, N, N)
    tiles = tile_count(N, TILE["B"])
    with on_device_of(x):
        gram_kernel[(tiles, tiles, count)](
            X=x, OUT=out, x_batch=x.stride(0), x_row=x.stride(1), x_column=x.stride(2),
            square=square, linear=linear, constant=constant, POLYNOMIAL=is_polynomial,
            N=N, K=K, BK=DEPTH_BYTES // x.itemsize, PRECISION=dot_precision(x.dtype), **TILE,
        )  # fmt: skip
    return out
