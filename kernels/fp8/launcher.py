"""The steps of the FP8 sublayers on Triton and cuBLAS. `reference.py` has the same functions, and says what they do."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..backend import on_device_of
from ..gpu import HOPPER_SHARED_BYTES, gpu_of, next_power_of_2, tile_count
from ..short_conv import norm_conv_triton
from ..short_conv.reference import Conv
from . import reference
from .matmuls_triton import add_matmul_kernel, glu_backward_matmul_kernel, glu_matmul_kernel, silu_matmul_kernel
from .matrix import Fp8
from .rows_triton import gated_norm_backward_kernel, log_total_kernel, norm_backward_kernel, normalise_kernel
from .tiles_triton import cast_kernel, rescale_kernel, softmax_gradient_kernel, transpose_kernel


class Tiling(NamedTuple):
    """The launch settings of a matmul. A tile has `rows` tokens, and `columns` in each half."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Timed on an H200. The GLU's kernels write bytes, which leaves shared memory for a fourth stage.
ADD_TILING = Tiling(rows=128, columns=128, depth=128, warps=8, stages=3)
SILU_TILING = Tiling(rows=256, columns=64, depth=128, warps=8, stages=3)
GLU_TILING = Tiling(rows=128, columns=128, depth=128, warps=8, stages=4)
# With 8 warps, Triton fails to compile the row sums of the GLU's backward kernel from tensor memory.
TENSOR_MEMORY_GLU_TILING = Tiling(rows=128, columns=64, depth=128, warps=4, stages=4)
SMALL_TILING = Tiling(rows=128, columns=64, depth=64, warps=8, stages=3)  # for all, on a GPU with less shared memory
CAST_TILE = {"BM": 64, "BK": 128, "num_warps": 4}
NORM_VALUES = 2048  # in a program of a norm
VALUES_PER_WARP = 512
LOGITS_BLOCK = 8192
LOGITS_WARPS = 8


def cast(
    x: Tensor,
    out: Fp8,
    *,
    slope: Tensor | None = None,
    row_factors: Tensor | None = None,
    column_factors: Tensor | None = None,
    saturated: Tensor | None = None,
) -> None:
    x = _dense_rows(x)
    total, K = x.shape
    with on_device_of(x):
        cast_kernel[_cast_grid(x)](
            X=x, x_stride=x.stride(0), SLOPE=slope, ROW_FACTORS=row_factors, COLUMN_FACTORS=column_factors,
            SCALE=out.scale, ROWS=out.rows, rows_stride=out.rows.stride(0), COLUMNS=out.columns, SATURATED=saturated,
            total=total, padded=out.columns.shape[1], width=K, **CAST_TILE,
        )  # fmt: skip


def transpose(rows: Tensor, columns: Tensor) -> None:
    total, K = rows.shape
    with on_device_of(rows):
        transpose_kernel[_cast_grid(rows)](
            ROWS=rows.view(torch.uint8), COLUMNS=columns.view(torch.uint8),
            total=total, padded=columns.shape[1], width=K, **CAST_TILE,
        )  # fmt: skip


def rescale(x: Tensor, *, row_factors: Tensor | None = None, column_factors: Tensor | None = None) -> Tensor:
    total, K = x.shape
    with on_device_of(x):
        rescale_kernel[_cast_grid(x)](
            X=x, ROW_FACTORS=row_factors, COLUMN_FACTORS=column_factors, total=total, width=K, **CAST_TILE
        )
    return x


def normalise(x: Tensor, gate: Tensor | None, eps: float, out: Fp8) -> Tensor:
    gate = None if gate is None else _dense_rows(gate)
    inverse_rms = out.scale.new_empty(len(x))
    _launch_norm(
        normalise_kernel, x, X=x.contiguous(), GATE=gate, gate_stride=0 if gate is None else gate.stride(0),
        eps=eps, SCALE=out.scale, OUT=out.rows, INVERSE_RMS=inverse_rms,
    )  # fmt: skip
    return inverse_rms


def norm_backward(dn: Tensor, n: Fp8, inverse_rms: Tensor, d_residual: Tensor) -> Tensor:
    dx = torch.empty_like(dn)
    _launch_norm(
        norm_backward_kernel, dn, DN=dn, N=n.rows, SCALE=n.scale, INVERSE_RMS=inverse_rms,
        D_RESIDUAL=d_residual.contiguous(), DX=dx,
    )  # fmt: skip
    return dx


def normalise_conv(x: Tensor, conv: Conv, eps: float, n: Fp8, out: Fp8) -> Tensor:
    return norm_conv_triton.forward(x, conv, eps, out.rows, n=n.rows, scale=out.scale)


def norm_conv_backward(
    dy: Tensor, n: Fp8, inverse_rms: Tensor, conv: Conv, d_residual: Tensor
) -> tuple[Tensor, Tensor]:
    return norm_conv_triton.backward(dy, n.rows, inverse_rms, conv, scale=n.scale, d_residual=d_residual)


def gated_norm_backward(dy: Tensor, x: Tensor, gate: Tensor, inverse_rms: Tensor) -> tuple[Tensor, Tensor]:
    gate = _dense_rows(gate)
    dx = x.new_empty(x.shape)
    d_gate = gate.new_empty(gate.shape)
    _launch_norm(
        gated_norm_backward_kernel, x, DY=dy, X=x.contiguous(), GATE=gate, gate_stride=gate.stride(0),
        INVERSE_RMS=inverse_rms, DX=dx, D_GATE=d_gate,
    )  # fmt: skip
    return dx, d_gate


def matmul(a: Fp8, b: Fp8, dtype: torch.dtype, *, long_sum: bool = False) -> Tensor:
    if not a.rows.is_cuda:  # under Triton's interpreter
        return reference.matmul(a, b, dtype)
    return torch._scaled_mm(a.rows, b.rows.T, a.scale, b.scale, out_dtype=dtype, use_fast_accum=not long_sum)


def add_matmul(a: Fp8, b: Fp8, residual: Tensor) -> Tensor:
    out = residual.new_empty(residual.shape)
    launch = _Matmul(a, b, ADD_TILING)
    launch(add_matmul_kernel, RESIDUAL=launch.by_rows(residual.contiguous()), OUT=launch.by_rows(out))
    return out


def silu_matmul(a: Fp8, b: Fp8, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    out = a.rows.new_empty((len(a.rows), len(b.rows)), dtype=dtype)
    slope = torch.empty_like(out, dtype=torch.uint8)
    launch = _Matmul(a, b, SILU_TILING)
    launch(silu_matmul_kernel, OUT=launch.by_rows(out), SLOPE=launch.by_rows(slope))
    return out, slope


def glu_matmul(n: Fp8, up: Fp8, lengths: Tensor | None, factors: Fp8, hidden: Fp8) -> None:
    launch = _Matmul(n, up, GLU_TILING)
    launch(
        glu_matmul_kernel, LENGTHS=lengths, FACTORS=launch.by_rows(factors.rows), FACTOR_SCALE=factors.scale,
        HIDDEN=launch.by_rows(hidden.rows), HIDDEN_SCALE=hidden.scale,
    )  # fmt: skip


def glu_backward_matmul(dy: Fp8, down: Fp8, lengths: Tensor | None, factors: Fp8, out: Fp8, saturated: Tensor) -> None:
    launch = _Matmul(dy, down, TENSOR_MEMORY_GLU_TILING if gpu_of(dy.rows.device).has_tensor_memory else GLU_TILING)
    launch(
        glu_backward_matmul_kernel, LENGTHS=lengths, FACTORS=launch.by_rows(factors.rows), FACTOR_SCALE=factors.scale,
        ROWS=launch.by_rows(out.rows), COLUMNS=launch.by_columns(out.columns), OUT_SCALE=out.scale, SATURATED=saturated,
    )  # fmt: skip


def softmax_gradient(
    logits: Tensor, vocabulary: int, targets: Tensor, ignore: int, out: Fp8, z_loss: float = 0.0
) -> Tensor:
    total, K = logits.shape
    losses = out.scale.new_empty(total)
    log_totals = torch.empty_like(losses)
    with on_device_of(logits):
        log_total_kernel[(total,)](
            LOGITS=logits, stride=K, TARGETS=targets, IGNORE=ignore, LOG_TOTALS=log_totals, LOSSES=losses,
            VOCAB=vocabulary, BLOCK=min(next_power_of_2(vocabulary), LOGITS_BLOCK), num_warps=LOGITS_WARPS,
        )  # fmt: skip
        softmax_gradient_kernel[_cast_grid(logits)](
            LOGITS=logits, TARGETS=targets, IGNORE=ignore, LOG_TOTALS=log_totals, vocabulary=vocabulary,
            SCALE=out.scale, ROWS=out.rows, COLUMNS=out.columns, total=total, padded=out.columns.shape[1], width=K,
            Z_LOSS=z_loss, **CAST_TILE,
        )  # fmt: skip
    return losses


class _Matmul:
    """Describes the matrices of one `a b^T` in the parts that `matmuls_triton.py` takes, and launches it."""

    def __init__(self, a: Fp8, b: Fp8, tiling: Tiling) -> None:
        self._a = a
        self._b = b
        self._width = len(b.rows) // 2
        self._gpu = gpu_of(a.rows.device)
        self._tiling = tiling if self._gpu.shared_bytes >= HOPPER_SHARED_BYTES else SMALL_TILING

    def by_rows(self, x: Tensor) -> TensorDescriptor:
        """Describes `[total, parts * width]` as `[parts, total, width]`."""
        total, columns = x.shape
        shape = [columns // self._width, total, self._width]
        return TensorDescriptor(x, shape, [self._width, columns, 1], [1, self._tiling.rows, self._tiling.columns])

    def by_columns(self, x: Tensor) -> TensorDescriptor:
        """Describes `[parts * width, padded]` as `[parts, width, padded]`."""
        return self._in_parts(x, block=[1, self._tiling.columns, self._tiling.rows])

    def __call__(self, kernel: Any, **finish: Any) -> None:
        a, b, tiling = self._a, self._b, self._tiling
        total, K = a.rows.shape
        programs = self._gpu.multiprocessors
        with on_device_of(a.rows):
            kernel[(programs,)](
                A=TensorDescriptor(a.rows, [total, K], [K, 1], [tiling.rows, tiling.depth]), A_SCALE=a.scale,
                B=self._in_parts(b.rows, [2, tiling.columns, tiling.depth]), B_SCALE=b.scale,
                total=total, K=K, WIDTH=self._width, BM=tiling.rows, BN=tiling.columns, BK=tiling.depth,
                PROGRAMS=programs, num_warps=tiling.warps, num_stages=tiling.stages, **finish,
            )  # fmt: skip

    def _in_parts(self, x: Tensor, block: list[int]) -> TensorDescriptor:
        rows, columns = x.shape
        return TensorDescriptor(
            x, [rows // self._width, self._width, columns], [self._width * columns, columns, 1], block
        )


def _launch_norm(kernel: Any, like: Tensor, **tensors: Any) -> None:
    total, D = like.shape
    width = next_power_of_2(D)
    rows = max(1, NORM_VALUES // width)
    warps = min(rows * width // VALUES_PER_WARP, 16)
    with on_device_of(like):
        kernel[(tile_count(total, rows),)](total=total, D=D, BM=rows, BD=width, num_warps=warps, **tensors)


def _cast_grid(x: Tensor) -> tuple[int]:
    return (tile_count(x.shape[0], CAST_TILE["BM"]) * tile_count(x.shape[1], CAST_TILE["BK"]),)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()
