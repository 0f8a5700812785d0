# mypy: allow-untyped-defs
"""The Triton kernel that multiplies by a language model's head and reduces each tile of logits in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import dot_precision, on_device_of
from ..gpu import tile_count
from ..tiles_triton import LOG2E, SIZES

SPAN = 4096  # ids that a program goes through. It is fixed, so that a token's sums do not depend on the batch
TILE = {"BM": 128, "BN": 128, "BK": 64, "num_warps": 8, "num_stages": 3}
FP32_TILE = {"BM": 64, "BN": 64, "BK": 32, "num_warps": 4, "num_stages": 2}


@triton.jit(do_not_specialize=SIZES)
def target_scores_kernel(
    X, W, TARGETS, PEAKS, MASSES, BEST, CHOSEN, total,
    V: tl.constexpr, K: tl.constexpr, SPAN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Reduces the logits `z = x W^T` of BM tokens and SPAN ids.

    For each token and span it writes `peak = max z`, `mass = sum exp(z - peak)` and the first id at the peak. The
    span that holds a token's target writes that logit to CHOSEN.
    """
    SPANS: tl.constexpr = (V + SPAN - 1) // SPAN
    rows = (tl.program_id(0) // SPANS).to(tl.int64) * BM + tl.arange(0, BM)
    span = tl.program_id(0) % SPANS
    real = rows < total
    targets = tl.load(TARGETS + rows, real, -1).to(tl.int32)
    X += tl.minimum(rows, total - 1)[:, None] * K
    peak = tl.full((BM,), -float("inf"), tl.float32)
    mass, chosen, best = tl.zeros((BM,), tl.float32), tl.zeros((BM,), tl.float32), tl.zeros((BM,), tl.int32)
    for first in range(span * SPAN, tl.minimum((span + 1) * SPAN, V), BN):
        ids = first + tl.arange(0, BN)
        ROWS_OF_W = W + tl.minimum(ids, V - 1).to(tl.int64)[:, None] * K
        z = tl.zeros((BM, BN), tl.float32)
        for start in range(0, K, BK):
            at = start + tl.arange(0, BK)[None, :]
            x, w = tl.load(X + at, at < K, 0.0), tl.load(ROWS_OF_W + at, at < K, 0.0)
            z = tl.dot(x, tl.trans(w), z, input_precision=PRECISION)
        if V % BN != 0:
            z = tl.where(ids[None, :] < V, z, -float("inf"))
        higher = tl.maximum(peak, tl.max(z, 1))
        best = tl.where(higher > peak, tl.min(tl.where(z == higher[:, None], ids[None, :], V), 1), best)
        mass = mass * tl.exp2((peak - higher) * LOG2E) + tl.sum(tl.exp2((z - higher[:, None]) * LOG2E), 1)
        chosen += tl.sum(tl.where(ids[None, :] == targets[:, None], z, 0.0), 1)
        peak = higher
    tl.store(PEAKS + rows * SPANS + span, peak, real)
    tl.store(MASSES + rows * SPANS + span, mass, real)
    tl.store(BEST + rows * SPANS + span, best, real)
    tl.store(CHOSEN + rows, chosen, (targets >= span * SPAN) & (targets < tl.minimum((span + 1) * SPAN, V)))


def launch(x: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each target's log-probability, which is NaN if it is no id, and whether it is the argmax."""
    (V, K), spans = weight.shape, tile_count(len(weight), SPAN)
    peaks, masses = (x.new_empty(len(x), spans, dtype=torch.float32) for _ in range(2))
    best, chosen = x.new_empty(len(x), spans, dtype=torch.int32), peaks.new_full((len(x),), torch.nan)
    tile = FP32_TILE if x.dtype == torch.float32 else TILE
    with on_device_of(x):
        target_scores_kernel[(tile_count(len(x), tile["BM"]) * spans,)](
            X=x, W=weight, TARGETS=targets, PEAKS=peaks, MASSES=masses, BEST=best, CHOSEN=chosen, total=len(x),
            V=V, K=K, SPAN=SPAN, PRECISION=dot_precision(x.dtype), **tile,
        )  # fmt: skip
    peak, span = peaks.max(1, keepdim=True)
    mass = (masses.double() * (peaks - peak).exp()).sum(1)  # In fp64, the order of this sum does not show.
    return chosen - peak[:, 0] - mass.log().float(), best.gather(1, span)[:, 0] == targets
