"""The steps of the fused sublayers on Triton and cuBLAS. `reference.py` has the same functions, and explains them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..backend import on_device_of
from ..baselines import rotary_triton
from ..gpu import HOPPER_SHARED_BYTES, gpu_of, next_power_of_2, padded, tile_count
from ..lightning import launcher as lightning
from ..lightning.passes import split_qkv
from ..relaunch import ALIGNMENT
from ..short_conv import norm_conv_triton
from ..short_conv.reference import Conv
from . import reference
from .low_rank_gate_triton import low_rank_gate_backward_kernel, low_rank_gate_kernel
from .matmuls_triton import (
    add_matmul_kernel,
    exp_matmul_kernel,
    glu_backward_matmul_kernel,
    glu_matmul_kernel,
    logits_matmul_kernel,
    silu_matmul_kernel,
)
from .matrix import LEAST_SCALE, Matrix
from .rows_triton import gated_norm_backward_kernel, log_total_kernel, norm_backward_kernel, normalise_kernel
from .softmax_triton import subtract_target_kernel, target_logit_kernel
from .tiles_triton import cast_kernel, measured_scale_kernel, rescale_kernel, softmax_gradient_kernel, transpose_kernel


class Tiling(NamedTuple):
    """The launch settings of a matmul. A tile has `rows` tokens and `columns` in each half. `depth` is in bytes."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# These are timed on Hopper. A kernel has a fourth stage where its epilogue leaves shared memory for one.
ADD_TILING = Tiling(rows=128, columns=128, depth=128, warps=8, stages=3)
LOGITS_TILING = Tiling(rows=128, columns=128, depth=128, warps=8, stages=4)
SILU_TILING = Tiling(rows=256, columns=64, depth=128, warps=8, stages=3)
GLU_TILING = Tiling(rows=128, columns=128, depth=128, warps=8, stages=4)
GLU_BACKWARD_TILING = Tiling(rows=128, columns=128, depth=128, warps=8, stages=3)
# With 8 warps, Triton fails to compile an epilogue's row sums from tensor memory.
TENSOR_MEMORY_TILING = Tiling(rows=128, columns=64, depth=128, warps=4, stages=4)
SMALL_TILING = Tiling(rows=128, columns=64, depth=64, warps=8, stages=3)  # for all, on a GPU with less shared memory
CACHED_BYTES = 2**24  # The L2 cache keeps an operand of this size while the others stream through it.
CAST_TILE = {"BM": 64, "BK": 128, "num_warps": 4}
GATE_TILE = {"BM": 64, "BN": 64, "STAGES": 3, "num_warps": 4}
MAX_GATE_RANK = 128
PEAK_VALUES = 8192  # in a program that looks for the largest
NORM_VALUES = 2048  # in a program of a norm
VALUES_PER_WARP = 512


def measured_scale(x: Tensor) -> Tensor:
    scale = x.new_full((), LEAST_SCALE, dtype=torch.float32)
    with on_device_of(x):
        measured_scale_kernel[(tile_count(x.numel(), PEAK_VALUES),)](
            X=x.contiguous(), SCALE_BITS=scale.view(torch.int32), size=x.numel(), BLOCK=PEAK_VALUES, num_warps=8
        )
    return scale


def cast(
    x: Tensor,
    out: Matrix,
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
            total=total, padded=_padded(out), width=K, **CAST_TILE,
        )  # fmt: skip


def transpose(x: Matrix, saturated: Tensor | None = None) -> None:
    total, K = x.rows.shape
    with on_device_of(x.rows):
        transpose_kernel[_cast_grid(x.rows)](
            ROWS=x.rows.view(torch.uint8), rows_stride=x.rows.stride(0), COLUMNS=x.columns.view(torch.uint8),
            SATURATED=saturated, total=total, padded=_padded(x), width=K, **CAST_TILE,
        )  # fmt: skip


def rescale(x: Tensor, *, row_factors: Tensor | None = None, column_factors: Tensor | None = None) -> Tensor:
    total, K = x.shape
    with on_device_of(x):
        rescale_kernel[_cast_grid(x)](
            X=x, ROW_FACTORS=row_factors, COLUMN_FACTORS=column_factors, total=total, width=K, **CAST_TILE
        )
    return x


def normalise(x: Tensor, eps: float | None, out: Matrix, gate: Tensor | None = None) -> Tensor | None:
    inverse_rms = None if eps is None else x.new_empty(len(x), dtype=torch.float32)
    _launch_norm(
        normalise_kernel, x, X=x.contiguous(), GATE=gate, gate_stride=0 if gate is None else gate.stride(0),
        eps=eps or 0.0, SCALE=out.scale, OUT=out.rows, INVERSE_RMS=inverse_rms,
    )  # fmt: skip
    return inverse_rms


def norm_backward(
    dn: Tensor, n: Matrix, inverse_rms: Tensor, d_residual: Tensor, rounded: Matrix | None, saturated: Tensor | None
) -> Tensor:
    dx = torch.empty_like(dn)
    copy = rounded or Matrix(None)
    _launch_norm(
        norm_backward_kernel, dn, DN=dn, N=n.rows, SCALE=n.scale, INVERSE_RMS=inverse_rms,
        D_RESIDUAL=d_residual.contiguous(), DX=dx, ROUNDED=copy.rows, DX_SCALE=copy.scale,
    )  # fmt: skip
    if rounded is not None:
        transpose(rounded, saturated)
    return dx


def normalise_conv(x: Tensor, conv: Conv, eps: float, unmixed: Tensor | None, out: Matrix) -> Tensor:
    return norm_conv_triton.forward(x, conv, eps, out.rows, n=unmixed, scale=out.scale)


def norm_conv_backward(
    dy: Tensor,
    unmixed: Matrix,
    inverse_rms: Tensor,
    conv: Conv,
    d_residual: Tensor,
    rounded: Matrix | None,
    saturated: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows, _, scale = rounded or Matrix(None)
    gradients = norm_conv_triton.backward(
        dy, unmixed.rows, inverse_rms, conv, scale=unmixed.scale, d_residual=d_residual, rounded=rows, dx_scale=scale
    )
    if rounded is not None:
        transpose(rounded, saturated)
    return gradients


def gated_norm(x: Tensor, gate: Tensor, gate_up: Tensor | None, eps: float | None, out: Matrix) -> Tensor | None:
    if gate_up is None or eps is None or gate.shape[1] > MAX_GATE_RANK:
        return normalise(x, eps, out, gate=_whole_gate(gate, gate_up))
    inverse_rms = x.new_empty(len(x), dtype=torch.float32)
    _launch_gate(low_rank_gate_kernel, x, gate, gate_up, SCALE=out.scale, Y=out.rows, INVERSE_RMS=inverse_rms, eps=eps)
    return inverse_rms


def gated_norm_backward(
    dy: Tensor, x: Tensor, gate: Tensor, gate_up: Tensor | None, inverse_rms: Tensor | None, y: Matrix
) -> tuple[Tensor, Tensor, Tensor | None]:
    dx, d_wide = x.new_empty(x.shape), gate.new_empty(x.shape)
    if gate_up is not None and inverse_rms is not None and gate.shape[1] <= MAX_GATE_RANK:
        d_gate = gate.new_empty(gate.shape)
        _launch_gate(
            low_rank_gate_backward_kernel, x, gate, gate_up, DY=dy, INVERSE_RMS=inverse_rms, DX=dx,
            D_WIDE=d_wide, D_GATE=d_gate, Y_ROWS=y.rows, Y_COLUMNS=y.columns, SCALE=y.scale, padded=_padded(y),
        )  # fmt: skip
        return dx, d_gate, d_wide.T @ gate
    wide = _whole_gate(gate, gate_up)
    y = y if y.scale is None else y._replace(rows=y.columns.new_empty(x.shape))
    _launch_norm(
        gated_norm_backward_kernel, x, DY=dy, X=x.contiguous(), GATE=wide, gate_stride=wide.stride(0),
        INVERSE_RMS=inverse_rms, DX=dx, D_GATE=d_wide, Y=y.rows, SCALE=y.scale,
    )  # fmt: skip
    if y.scale is not None:
        transpose(y)
    return (dx, d_wide, None) if gate_up is None else (dx, d_wide @ gate_up, d_wide.T @ gate)


def matmul(a: Matrix, b: Matrix, dtype: torch.dtype, *, long_sum: bool = False, out: Tensor | None = None) -> Tensor:
    if not a.rows.is_cuda:  # under Triton's interpreter
        return reference.matmul(a, b, dtype, out=out)
    if a.scale is None:
        return torch.mm(a.rows, b.rows.T, out=out)
    return torch._scaled_mm(a.rows, b.rows.T, a.scale, b.scale, out_dtype=dtype, use_fast_accum=not long_sum, out=out)


def add_matmul(a: Matrix, b: Matrix, residual: Tensor) -> Tensor:
    residual = _aligned(residual)
    out = torch.empty_like(residual)
    launch = _Matmul(a, b, ADD_TILING)
    launch(add_matmul_kernel, RESIDUAL=launch.by_rows(residual), OUT=launch.by_rows(out))
    return out


def silu_matmul(a: Matrix, b: Matrix, dtype: torch.dtype, want_slope: bool) -> tuple[Tensor, Tensor | None]:
    out = a.rows.new_empty((len(a.rows), len(b.rows)), dtype=dtype)
    slope = torch.empty_like(out, dtype=torch.uint8) if want_slope else None
    launch = _Matmul(a, b, SILU_TILING)
    launch(silu_matmul_kernel, OUT=launch.by_rows(out), SLOPE=launch.by_rows(slope))
    return out, slope


def glu_matmul(
    n: Matrix, up: Matrix, silu: bool, lengths: Tensor | None, factors: Matrix | None, hidden: Matrix | None
) -> None:
    factors, hidden = factors or Matrix(None), hidden or Matrix(None)
    launch = _Matmul(n, up, GLU_TILING)
    launch(
        glu_matmul_kernel, SILU=silu, LENGTHS=lengths, FACTORS=launch.by_rows(factors.rows),
        HIDDEN=launch.by_rows(hidden.rows), HIDDEN_SCALE=hidden.scale,
    )  # fmt: skip


def glu_backward_matmul(
    dy: Matrix,
    down: Matrix,
    silu: bool,
    lengths: Tensor | None,
    factors: Matrix,
    hidden: Matrix,
    out: Matrix,
    saturated: Tensor | None,
) -> None:
    tiling = TENSOR_MEMORY_TILING if gpu_of(dy.rows.device).has_tensor_memory else GLU_BACKWARD_TILING
    launch = _Matmul(dy, down, tiling)
    launch(
        glu_backward_matmul_kernel, SILU=silu, LENGTHS=lengths,
        FACTORS=launch.by_rows(factors.rows), FACTOR_SCALE=factors.scale,
        HIDDEN=launch.by_rows(hidden.rows) or launch.by_columns(hidden.columns), HIDDEN_SCALE=hidden.scale,
        ROWS=launch.by_rows(out.rows), COLUMNS=launch.by_columns(out.columns), OUT_SCALE=out.scale, SATURATED=saturated,
    )  # fmt: skip


def attention_backward(
    qkv: Tensor,
    log_decay: Tensor,
    cu_seqlens: Tensor,
    carry: Tensor,
    do: Tensor,
    slope: Tensor,
    out: Matrix,
    saturated: Tensor | None,
) -> None:
    gradients, slopes = (split_qkv([x.unflatten(1, qkv.shape[1:])]) for x in (out.rows, slope))
    lightning.backward(
        split_qkv([qkv]), gradients, log_decay.contiguous(), None, cu_seqlens.contiguous(), 1.0, carry, do, None,
        silu=False, slopes=slopes, gradient_scale=out.scale,
    )  # fmt: skip
    if out.scale is not None:
        transpose(out, saturated)


def rotation_backward(dq: Tensor, dk: Tensor, waves: Tensor, out: Matrix, saturated: Tensor | None) -> None:
    for source, target in zip((dq, dk), out.rows.unflatten(1, (2, *dq.shape[1:])).unbind(1)):
        rotary_triton.launch(source, target, waves.contiguous(), -1, out.scale)
    if out.scale is not None:
        transpose(out, saturated)


def softmax_gradient(
    x: Matrix, w: Matrix, dtype: torch.dtype, vocabulary: int, targets: Tensor, ignore: int, out: Matrix, z_loss: float
) -> Tensor:
    total, K = out.rows.shape
    launch = _Matmul(x, w, TENSOR_MEMORY_TILING if gpu_of(x.rows.device).has_tensor_memory else LOGITS_TILING)
    tiles = tile_count(K, 2 * launch.tiling.columns)
    logits, log_sums = out.scale.new_empty((total, K), dtype=dtype), out.scale.new_empty((total, tiles))
    losses, log_totals = out.scale.new_empty(total), out.scale.new_empty(total)
    launch(logits_matmul_kernel, OUT=launch.by_rows(logits), LOG_SUMS=log_sums, VOCAB=vocabulary)
    with on_device_of(logits):
        log_total_kernel[(total,)](
            LOG_SUMS=log_sums, LOGITS=logits, stride=K, TARGETS=targets, IGNORE=ignore, LOG_TOTALS=log_totals,
            LOSSES=losses, TILES=tiles, VOCAB=vocabulary, BLOCK=next_power_of_2(tiles), num_warps=1,
        )  # fmt: skip
        softmax_gradient_kernel[_cast_grid(logits)](
            LOGITS=logits, TARGETS=targets, IGNORE=ignore, LOG_TOTALS=log_totals, vocabulary=vocabulary,
            SCALE=out.scale, ROWS=out.rows, COLUMNS=out.columns, total=total, padded=_padded(out), width=K,
            columns_stride=out.columns.stride(0), Z_LOSS=z_loss, **CAST_TILE,
        )  # fmt: skip
    return losses


def factored_softmax_gradient(
    x: Tensor, w: Tensor, vocabulary: int, targets: Tensor, ignore: int, z_loss: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, w = _aligned(x), _aligned(w)
    total, D = x.shape
    tiling = TENSOR_MEMORY_TILING if gpu_of(x.device).has_tensor_memory else LOGITS_TILING
    launch = _Matmul(Matrix(x), Matrix(w), tiling)
    tiles = tile_count(len(w), 2 * launch.tiling.columns)
    out, sums = x.new_empty((total, len(w))), x.new_empty((total, tiles), dtype=torch.float32)
    target_logits, factors, losses = (sums.new_empty(total) for _ in range(3))
    of_rows = {"X": x, "W": w, "TARGETS": targets, "VOCAB": vocabulary, "D": D, "num_warps": 1}
    with on_device_of(x):
        target_logit_kernel[(total,)](**of_rows, OUT=target_logits, BD=1024)
        launch(exp_matmul_kernel, TARGET_LOGITS=target_logits, OUT=launch.by_rows(out), SUMS=sums, VOCAB=vocabulary)
        subtract_target_kernel[(total,)](
            **of_rows, EXPONENTIALS=out, stride=len(w), SUMS=sums, TILES=tiles, BLOCK=next_power_of_2(tiles),
            TARGET_LOGITS=target_logits, FACTORS=factors, LOSSES=losses, IGNORE=ignore, Z_LOSS=z_loss, BV=16, BD=64,
        )  # fmt: skip
    return out, factors, losses


class _Matmul:
    """Describes the matrices of one `a b^T` in the parts that `matmuls_triton.py` takes, and launches it."""

    def __init__(self, a: Matrix, b: Matrix, tiling: Tiling) -> None:
        self._a = a
        self._b = b
        self._width = len(b.rows) // 2
        self._gpu = gpu_of(a.rows.device)
        self.tiling = tiling if self._gpu.shared_bytes >= HOPPER_SHARED_BYTES else SMALL_TILING

    def by_rows(self, x: Tensor | None) -> TensorDescriptor | None:
        """Describes `[total, parts * width]` as `[parts, total, width]`."""
        if x is None:
            return None
        total, columns = x.shape
        shape = [columns // self._width, total, self._width]
        return TensorDescriptor(x, shape, [self._width, columns, 1], [1, self.tiling.rows, self.tiling.columns])

    def by_columns(self, x: Tensor | None) -> TensorDescriptor | None:
        """Describes `[parts * width, padded]` as `[parts, width, padded]`."""
        return None if x is None else self._in_parts(x, block=[1, self.tiling.columns, self.tiling.rows])

    def __call__(self, kernel: Any, **finish: Any) -> None:
        a, b, tiling = self._a, self._b, self.tiling
        total, K = a.rows.shape
        depth = tiling.depth // a.rows.itemsize
        programs = self._gpu.multiprocessors
        # If the cache cannot keep b, it keeps a group of a's rows instead, and b is read once for each group.
        group = 1 if b.rows.nbytes <= CACHED_BYTES else max(1, CACHED_BYTES // 2 // (tiling.rows * K * a.rows.itemsize))
        with on_device_of(a.rows):
            kernel[(programs,)](
                A=TensorDescriptor(_aligned(a.rows), [total, K], [K, 1], [tiling.rows, depth]), A_SCALE=a.scale,
                B=self._in_parts(_aligned(b.rows), [2, tiling.columns, depth]), B_SCALE=b.scale,
                total=total, K=K, WIDTH=self._width, BM=tiling.rows, BN=tiling.columns, BK=depth,
                PROGRAMS=programs, GROUP=group, num_warps=tiling.warps, num_stages=tiling.stages, **finish,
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


def _launch_gate(kernel: Any, x: Tensor, gate: Tensor, up: Tensor, **tensors: Any) -> None:
    total, D = x.shape
    rank = gate.shape[1]
    gate = _dense_rows(gate)
    with on_device_of(x):
        kernel[(tile_count(total, GATE_TILE["BM"]),)](
            X=x.contiguous(), GATE=gate, gate_stride=gate.stride(0), UP=_aligned(up),
            total=total, D=D, R=rank, BR=padded(rank), **GATE_TILE, **tensors,
        )  # fmt: skip


def _whole_gate(gate: Tensor, gate_up: Tensor | None) -> Tensor:
    return _dense_rows(gate) if gate_up is None else gate @ gate_up.T


def _padded(x: Matrix) -> int:
    """Returns the length of a matrix's columns, or 0 if it is not stored by columns."""
    return 0 if x.columns is None else x.columns.shape[1]


def _aligned(x: Tensor) -> Tensor:
    """Returns x in the form that a descriptor needs. ZeRO concatenates the weights, which can misalign them."""
    is_ready = x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0
    return x if is_ready else x.clone(memory_format=torch.contiguous_format)


def _cast_grid(x: Tensor) -> tuple[int]:
    return (tile_count(x.shape[0], CAST_TILE["BM"]) * tile_count(x.shape[1], CAST_TILE["BK"]),)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()
