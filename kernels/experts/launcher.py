"""The steps of the experts' passes on Triton. `reference.py` has the same methods, and explains them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..backend import dot_precision, on_device_of
from ..gpu import HOPPER_SHARED_BYTES, gpu_of, next_power_of_2, tile_count
from ..relaunch import ALIGNMENT
from ..sublayers.matrix import Matrix
from .matmuls_triton import (
    grouped_glu_backward_kernel,
    grouped_glu_kernel,
    grouped_matmul_kernel,
    weight_gradient_kernel,
)
from .plan import TILES, Plan
from .rows_triton import cast_weights_kernel, combine_kernel, count_kernel, gather_kernel, place_kernel

TILE = TILES["triton"]


class Tiling(NamedTuple):
    """The launch settings of a matmul, whose tiles have TILE rows. `depth` is in bytes."""

    columns: int  # in each half, except in a weight's gradient
    depth: int
    stages: int
    warps: int = 8


# For Hopper, by the bytes of an operand's value. In FP8, the GLU's results leave shared memory for a fourth stage.
TILINGS = {
    1: {
        "plain": Tiling(columns=128, depth=128, stages=3),
        "glu": Tiling(columns=128, depth=128, stages=4),
        "glu_backward": Tiling(columns=128, depth=128, stages=3),
        "weights": Tiling(columns=128, depth=128, stages=4),
    },
    2: {
        "plain": Tiling(columns=128, depth=128, stages=3),
        "glu": Tiling(columns=128, depth=128, stages=3),
        "glu_backward": Tiling(columns=128, depth=128, stages=3),
        "weights": Tiling(columns=256, depth=128, stages=4),
    },
}
SMALL_TILING = Tiling(columns=64, depth=64, stages=3)  # for all, on a GPU with less shared memory
FP32_TILING = Tiling(columns=32, depth=64, stages=2)
# With 8 warps, Triton fails to compile the row sums of the GLU's backward kernel from tensor memory.
TENSOR_MEMORY_GLU_TILING = Tiling(columns=64, depth=128, stages=3, warps=4)
FAST_RUN = 2048  # An FP8 weight gradient leaves the tensor cores' short accumulator after this many rows.
PLACING_VALUES = 4096  # in the one-hot tile of a program that places choices
GATHER_BYTES = 128  # of each row, in a program
COMBINE_WIDTH = 1024
CAST_TILE = {"BM": 64, "BK": 128}


class TritonSteps:
    def arrange(self, chosen: Tensor, plan: Plan) -> None:
        experts, total = len(plan.bounds) - 1, chosen.numel()
        width = next_power_of_2(max(experts, 16))
        sizes = {"total": total, "E": experts, "BE": width, "BC": max(PLACING_VALUES // width, 16)}
        blocks = tile_count(total, sizes["BC"])
        chosen, counts = chosen.contiguous(), plan.bounds.new_empty((experts, blocks))
        with on_device_of(chosen):
            count_kernel[(blocks,)](CHOSEN=chosen, COUNTS=counts, **sizes)
            place_kernel[(blocks,)](
                CHOSEN=chosen, SUMS=counts.cumsum(1, dtype=torch.int32), SLOTS=plan.slots,
                CHOICES=plan.choices.fill_(-1), TILE_EXPERTS=plan.tile_experts, BOUNDS=plan.bounds,
                TILE=len(plan.choices) // len(plan.tile_experts), **sizes,
            )  # fmt: skip

    def gather(self, x: Tensor, plan: Plan, out: Matrix) -> None:
        source, rows, columns = (_as_bytes_if_fp8(y) for y in (x.contiguous(), out.rows, out.columns))
        padded, d, width = len(plan.choices), x.shape[1], GATHER_BYTES // x.itemsize
        with on_device_of(x):
            gather_kernel[(padded // TILE * tile_count(d, width),)](
                X=source, CHOICES=plan.choices, ROWS=rows, COLUMNS=columns, padded=padded, D=d,
                TOP=plan.slots.shape[1], BM=TILE, BK=width,
            )  # fmt: skip

    def combine(self, y: Tensor, slots: Tensor, weights: Tensor | None, base: Tensor | None) -> Tensor:
        (tokens, top), d = slots.shape, y.shape[1]
        out, width = y.new_empty((tokens, d)), min(next_power_of_2(d), COMBINE_WIDTH)
        weights, base = (None if x is None else x.contiguous() for x in (weights, base))
        with on_device_of(y):
            combine_kernel[(tokens, tile_count(d, width))](
                Y=y.contiguous(), SLOTS=slots, WEIGHTS=weights, BASE=base, OUT=out, D=d, TOP=top, BD=width
            )
        return out

    def cast_weights(self, w: Tensor, out: Matrix, row_factors: Tensor | None, column_factors: Tensor | None) -> None:
        experts, M, N = w.shape
        with on_device_of(w):
            cast_weights_kernel[(tile_count(M, CAST_TILE["BM"]) * tile_count(N, CAST_TILE["BK"]), experts)](
                W=w.contiguous(), ROW_FACTORS=row_factors, COLUMN_FACTORS=column_factors, SCALE=out.scale,
                ROWS=out.rows, COLUMNS=out.columns, M=M, N=N, **CAST_TILE,
            )  # fmt: skip

    def matmul(self, a: Matrix, w: Matrix, plan: Plan, dtype: torch.dtype) -> Tensor:
        out = a.rows.new_empty((len(a.rows), w.rows.shape[1]), dtype=dtype)
        launch = _Matmul(a, w, plan, "plain")
        launch(grouped_matmul_kernel, OUT=launch.by_rows(out))
        return out

    def glu_matmul(
        self, n: Matrix, up: Matrix, plan: Plan, silu: bool, lengths: Tensor | None, factors: Matrix, hidden: Matrix
    ) -> None:
        launch = _Matmul(n, up, plan, "glu")
        launch(
            grouped_glu_kernel, SILU=silu, LENGTHS=lengths, FACTORS=launch.by_rows(factors.rows),
            HIDDEN=launch.by_rows(hidden.rows), HIDDEN_SCALE=hidden.scale,
        )  # fmt: skip

    def glu_backward_matmul(
        self,
        dy: Matrix,
        down: Matrix,
        plan: Plan,
        silu: bool,
        lengths: Tensor | None,
        weights: Tensor,
        factors: Matrix,
        hidden: Matrix,
        out: Matrix,
        saturated: Tensor | None,
    ) -> Tensor:
        launch = _Matmul(dy, down, plan, "glu_backward")
        parts = weights.new_empty((len(weights) // TILE, launch.tiles_across, TILE))
        launch(
            grouped_glu_backward_kernel, SILU=silu, LENGTHS=lengths, WEIGHTS=weights, D_WEIGHTS=parts,
            FACTORS=launch.by_rows(factors.rows), FACTOR_SCALE=factors.scale, HIDDEN_SCALE=hidden.scale,
            HIDDEN=launch.by_rows(hidden.rows) or launch.by_columns(hidden.columns),
            ROWS=launch.by_rows(out.rows), COLUMNS=launch.by_columns(out.columns), OUT_SCALE=out.scale,
            SATURATED=saturated,
        )  # fmt: skip
        return parts.sum(1).flatten()

    def weight_gradient(
        self,
        a: Matrix,
        b: Matrix,
        plan: Plan,
        dtype: torch.dtype,
        row_factors: Tensor | None,
        column_factors: Tensor | None,
    ) -> Tensor:
        left, right = a.T.rows, b.T.rows
        experts, M, N = len(plan.bounds) - 1, len(left), len(right)
        tiling = _tiling("weights", left)
        depth = tiling.depth // left.itemsize
        tiles = experts * tile_count(M, TILE) * tile_count(N, tiling.columns)
        splits = max(1, 2 * gpu_of(left.device).multiprocessors // tiles)  # One expert alone would not fill the GPU.
        out = left.new_empty((experts, splits, M, N), dtype=dtype if splits == 1 else torch.float32)

        def described(x: Matrix, width: int) -> TensorDescriptor:
            if x.scale is None:
                return TensorDescriptor.from_tensor(x.rows, [depth, width])
            return TensorDescriptor.from_tensor(x.columns, [width, depth])

        with on_device_of(left):
            weight_gradient_kernel[(tiles * splits,)](
                A=described(a, TILE), B=described(b, tiling.columns), A_SCALE=a.scale, B_SCALE=b.scale,
                BOUNDS=plan.bounds, ROW_FACTORS=row_factors, COLUMN_FACTORS=column_factors, OUT=out, M=M, N=N,
                SPLITS=splits, RUN=FAST_RUN, BM=TILE, BN=tiling.columns, BK=depth, DOT=dot_precision(left.dtype),
                num_warps=tiling.warps, num_stages=tiling.stages,
            )  # fmt: skip
        return out.view(experts, M, N) if splits == 1 else out.sum(1).to(dtype)


class _Matmul:
    """Describes the matrices of one `a w[expert]^T` in the parts that `matmuls_triton.py` takes, and launches it."""

    def __init__(self, a: Matrix, w: Matrix, plan: Plan, kind: str) -> None:
        self._a, self._w, self._plan = a, w, plan
        self._width = w.rows.shape[1] // 2
        self._tiling = _tiling(kind, a.rows)
        self.tiles_across = tile_count(self._width, self._tiling.columns)

    def by_rows(self, x: Tensor | None) -> TensorDescriptor | None:
        """Describes `[rows, parts * width]` as `[parts, rows, width]`."""
        if x is None:
            return None
        parts = x.unflatten(1, (-1, self._width)).transpose(0, 1)
        return TensorDescriptor(x, list(parts.shape), [self._width, x.shape[1], 1], [1, TILE, self._tiling.columns])

    def by_columns(self, x: Tensor | None) -> TensorDescriptor | None:
        """Describes `[parts * width, rows]` as `[parts, width, rows]`."""
        return None if x is None else self._in_parts(x, block=[1, self._tiling.columns, TILE])

    def __call__(self, kernel: Any, **finish: Any) -> None:
        a, w, tiling = self._a, self._w.rows, self._tiling
        depth = tiling.depth // a.rows.itemsize
        programs = gpu_of(w.device).multiprocessors
        if not w.is_contiguous() or w.data_ptr() % ALIGNMENT:  # ZeRO concatenates the weights, which can misalign them.
            w = w.clone(memory_format=torch.contiguous_format)
        with on_device_of(w):
            kernel[(programs,)](
                A=TensorDescriptor.from_tensor(a.rows, [TILE, depth]), A_SCALE=a.scale,
                B=self._in_parts(w, [2, tiling.columns, depth]), B_SCALE=self._w.scale,
                EXPERTS=self._plan.tile_experts, END=self._plan.bounds[-1:], K=w.shape[2], WIDTH=self._width,
                BM=TILE, BN=tiling.columns, BK=depth, DOT=dot_precision(w.dtype), PROGRAMS=programs,
                num_warps=tiling.warps, num_stages=tiling.stages, **finish,
            )  # fmt: skip

    def _in_parts(self, x: Tensor, block: list[int]) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(x.view(-1, self._width, x.shape[-1]), block)


def _tiling(kind: str, operand: Tensor) -> Tiling:
    gpu = gpu_of(operand.device)
    if operand.itemsize not in TILINGS:
        return FP32_TILING._replace(warps=4) if gpu.has_tensor_memory else FP32_TILING
    if gpu.has_tensor_memory and kind == "glu_backward":
        return TENSOR_MEMORY_GLU_TILING
    return TILINGS[operand.itemsize][kind] if gpu.shared_bytes >= HOPPER_SHARED_BYTES else SMALL_TILING


def _as_bytes_if_fp8(x: Tensor | None) -> Tensor | None:
    return x.view(torch.uint8) if x is not None and x.itemsize == 1 else x
