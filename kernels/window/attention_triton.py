# mypy: allow-untyped-defs
"""Windowed softmax attention in Triton. `attention.py` has the shapes.

With `s_ij = scale q_i k_j` over the keys that query i sees, and `p_ij = exp(s_ij - lse_i)`:

    o_i   = sum_j p_ij v_j
    ds_ij = p_ij (do_i v_j - delta_i),  where delta_i = do_i o_i - dlse_i
    dq_i  = scale sum_j ds_ij k_j,  dk_j = scale sum_i ds_ij q_i,  dv_j = sum_i p_ij do_i

A token is paired with the tokens from its `START` to its `STOP` on the other side. Both bounds never decrease, and they
express the window, causality and the documents at once, so tiles lie on the flat token axis and may span documents.
One kernel computes dq, and another dk and dv. Neither uses atomics, so the gradients are the same bits in every run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..backend import dot_precision, on_device_of
from ..gpu import HOPPER_SHARED_BYTES, gpu_of, padded, tile_count
from ..relaunch import relaunched
from ..tiles_triton import LOG2E


class Tiles(NamedTuple):
    """A program keeps `OWN` tokens of one side, and loops over those of the other side `OTHER` at a time."""

    OWN: int
    OTHER: int
    num_warps: int
    num_stages: int


# The tiles of the forward pass, of dq, and of dk and dv, by the largest head in bytes that they fit.
HOPPER_TILES = {
    256: (Tiles(128, 64, 4, 2), Tiles(128, 64, 8, 3), Tiles(64, 64, 4, 2)),  # the fastest of 21 on an H200
    512: (Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 2), Tiles(64, 32, 8, 2)),
}
SMALL_TILES = {256: Tiles(64, 32, 4, 2), 512: Tiles(32, 16, 4, 2), 1024: Tiles(16, 16, 4, 1)}


@triton.jit
def _spans(START, STOP, own, total, OTHER: tl.constexpr):
    """Returns the bounds of the `own` tokens, and how tiles cover the other side's tokens that any of them pairs with.

    From the token `low` on there are `before` tiles that need a mask, `inner` ones that do not, and `after` that do.
    """
    start, stop = tl.load(START + tl.minimum(own, total - 1)), tl.load(STOP + tl.minimum(own, total - 1))
    low = tl.min(start)
    before = tl.cdiv(tl.max(start) - low, OTHER)
    inner = tl.maximum((tl.min(stop) - low) // OTHER - before, 0)
    after = tl.maximum(tl.cdiv(tl.max(stop) - low, OTHER) - before - inner, 0)
    return start, stop, low, before, inner, after


@triton.jit
def _tile_start(number, low, before, inner, OTHER: tl.constexpr, MASKED: tl.constexpr):
    """Returns the first token of the tile with this number among those with a mask, or among those without."""
    return low + OTHER * (number + (tl.where(number < before, 0, inner) if MASKED else before))


@triton.jit
def _masked(s, first, start, stop):
    other = first + tl.arange(0, s.shape[1])[None, :]
    return tl.where((other >= start[:, None]) & (other < stop[:, None]), s, -float("inf"))


@relaunched
@triton.jit(do_not_specialize=["total"])
def forward_kernel(
    Q, K, V, O, LSE, START, STOP, total, scale,
    D: tl.constexpr, GROUP: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    i0, h = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN, tl.program_id(1)  # Late queries may see the most keys.
    i = i0 + tl.arange(0, OWN)
    start, stop, low, before, inner, after = _spans(START, STOP, i, total, OTHER)
    q = Q.load([i0, h * D])
    o = tl.zeros(q.shape, tl.float32)
    top = tl.full([OWN], -1e30, tl.float32)  # The running maximum is finite, since a tile may hide a whole row.
    mass = tl.zeros([OWN], tl.float32)
    for MASKED in tl.static_range(2):
        for number in range(before + after if MASKED else inner):
            j0 = _tile_start(number, low, before, inner, OTHER, MASKED)
            s = tl.dot(q, K.load([j0, h // GROUP * D]).T, input_precision=PRECISION)
            if MASKED:
                s = _masked(s, j0, start, stop)
            new_top = tl.maximum(top, tl.max(s, 1) * (scale * LOG2E))
            p = tl.exp2(s * (scale * LOG2E) - new_top[:, None])
            rescale = tl.exp2(top - new_top)
            top, mass = new_top, mass * rescale + tl.sum(p, 1)
            o = tl.dot(p.to(q.dtype), V.load([j0, h // GROUP * D]), o * rescale[:, None], input_precision=PRECISION)
    O.store([i0, h * D], (o / mass[:, None]).to(O.dtype))
    tl.store(LSE + h.to(tl.int64) * total + i, (top + tl.log2(mass)) / LOG2E, i < total)


@relaunched
@triton.jit(do_not_specialize=["total"])
def query_gradient_kernel(
    Q, K, V, O, DO, DQ, LSE, DLSE, DELTA, START, STOP, total, scale,
    D: tl.constexpr, GROUP: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes dq, and leaves delta for `key_gradient_kernel`."""
    i0, h = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN, tl.program_id(1)
    i = i0 + tl.arange(0, OWN)
    start, stop, low, before, inner, after = _spans(START, STOP, i, total, OTHER)
    q, do = Q.load([i0, h * D]), DO.load([i0, h * D])
    at = h.to(tl.int64) * total + i
    lse = tl.load(LSE + at, i < total, other=0.0) * LOG2E
    delta = tl.sum(do.to(tl.float32) * O.load([i0, h * D]).to(tl.float32), 1)
    if DLSE is not None:
        delta -= tl.load(DLSE + at, i < total, other=0.0)
    tl.store(DELTA + at, delta, i < total)
    dq = tl.zeros(q.shape, tl.float32)
    for MASKED in tl.static_range(2):
        for number in range(before + after if MASKED else inner):
            j0 = _tile_start(number, low, before, inner, OTHER, MASKED)
            k, v = K.load([j0, h // GROUP * D]), V.load([j0, h // GROUP * D])
            s = tl.dot(q, k.T, input_precision=PRECISION)
            dp = tl.dot(do, v.T, input_precision=PRECISION)
            if MASKED:
                s = _masked(s, j0, start, stop)
            ds = tl.exp2(s * (scale * LOG2E) - lse[:, None]) * (dp - delta[:, None])
            dq = tl.dot(ds.to(q.dtype), k, dq, input_precision=PRECISION)
    DQ.store([i0, h * D], (dq * scale).to(DQ.dtype))


@relaunched
@triton.jit(do_not_specialize=["total", "queries"])
def key_gradient_kernel(
    Q, K, V, DO, DK, DV, LSE, DELTA, START, STOP, total, queries, scale,
    D: tl.constexpr, GROUP: tl.constexpr, OWN: tl.constexpr, OTHER: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes dk and dv, summed over the query heads of a group. Its s and p are transposed: a row is a key."""
    j0, g = tl.program_id(0) * OWN, tl.program_id(1)
    start, stop, low, before, inner, after = _spans(START, STOP, j0 + tl.arange(0, OWN), total, OTHER)
    k, v = K.load([j0, g * D]), V.load([j0, g * D])
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for MASKED in tl.static_range(2):
        for step in range(GROUP * (before + after if MASKED else inner)):
            i0, h = _tile_start(step // GROUP, low, before, inner, OTHER, MASKED), g * GROUP + step % GROUP
            q, do = Q.load([i0, h * D]), DO.load([i0, h * D])
            at = h.to(tl.int64) * queries + tl.minimum(i0 + tl.arange(0, OTHER), queries - 1)
            lse, delta = tl.load(LSE + at), tl.load(DELTA + at)
            s = tl.dot(k, q.T, input_precision=PRECISION)
            dp = tl.dot(v, do.T, input_precision=PRECISION)
            if MASKED:
                s = _masked(s, i0, start, stop)
            p = tl.exp2(s * (scale * LOG2E) - (lse * LOG2E)[None, :])
            dv = tl.dot(p.to(k.dtype), do, dv, input_precision=PRECISION)
            dk = tl.dot((p * (dp - delta[None, :])).to(k.dtype), q, dk, input_precision=PRECISION)
    DK.store([j0, g * D], (dk * scale).to(DK.dtype))
    DV.store([j0, g * D], dv.to(DV.dtype))


def forward(q: Tensor, k: Tensor, v: Tensor, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the log-sum-exp. Query i sees the keys from `start[i]` up to `stop[i]`."""
    size = q.shape[2]
    q, k, v = map(_with_padded_heads, (q, k, v))
    o, lse = q.new_empty(q.shape), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    _launch(forward_kernel, _tiles(q)[0], size, {"Q": q, "O": o}, {"K": k, "V": v}, LSE=lse, START=start, STOP=stop)
    return o[..., :size].contiguous(), lse


def backward(
    do: Tensor, d_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, *bounds: Tensor
) -> list[Tensor]:
    """Returns the gradients of q, k and v, and delta. `bounds` are the `start` and `stop` of `forward`."""
    size, (start, stop) = q.shape[2], bounds
    do, q, k, v, o = map(_with_padded_heads, (do, q, k, v, o))
    dq, dk, dv, delta = (x.new_empty(x.shape) for x in (q, k, v, lse))
    _, for_queries, for_keys = _tiles(q)
    _launch(
        query_gradient_kernel, for_queries, size, {"Q": q, "O": o, "DO": do, "DQ": dq}, {"K": k, "V": v},
        LSE=lse, DLSE=None if d_lse is None else d_lse.contiguous(), DELTA=delta, START=start, STOP=stop,
    )  # fmt: skip
    # A key is seen from the first query that stops after it, up to the first query that starts after it.
    keys = torch.arange(len(k), dtype=torch.int32, device=k.device)
    start, stop = (torch.searchsorted(x, keys, right=True, out_int32=True) for x in (stop, start))
    _launch(
        key_gradient_kernel, for_keys, size, {"K": k, "V": v, "DK": dk, "DV": dv}, {"Q": q, "DO": do},
        LSE=lse, DELTA=delta, START=start, STOP=stop, queries=len(q),
    )  # fmt: skip
    return [*(x[..., :size].contiguous() for x in (dq, dk, dv)), delta]


def _tiles(q: Tensor) -> tuple[Tiles, ...]:
    gpu, head_bytes = gpu_of(q.device), max(256, q.shape[2] * q.itemsize)
    if gpu.shared_bytes >= HOPPER_SHARED_BYTES and not gpu.has_tensor_memory and q.itemsize == 2:
        return HOPPER_TILES[head_bytes]
    return (SMALL_TILES[head_bytes],) * 3


def _launch(kernel, tiles: Tiles, size: int, own: dict[str, Tensor], other: dict[str, Tensor], **arguments) -> None:
    """Launches one program for each head and tile of the `own` tensors. `size` is that of a head before padding."""
    q, k = ((own | other)[name] for name in "QK")
    total, heads, D = next(iter(own.values())).shape
    for tensors, rows in ((own, tiles.OWN), (other, tiles.OTHER)):
        for name, x in tensors.items():  # A descriptor reads zeros past the last token, and writes nothing there.
            arguments[name] = TensorDescriptor(x, [len(x), x.shape[1] * D], [x.stride(0), 1], [rows, D])
    with on_device_of(q):
        kernel[tile_count(total, tiles.OWN), heads](
            **arguments, **tiles._asdict(), total=total, scale=size**-0.5, D=D, GROUP=q.shape[1] // k.shape[1],
            PRECISION=dot_precision(q.dtype),
        )  # fmt: skip


def _with_padded_heads(x: Tensor) -> Tensor:
    """Returns `[tokens, heads, D]` as a descriptor needs it: aligned, with dense rows, and with D a power of 2."""
    _, heads, size = x.shape
    is_dense = x.stride()[1:] == (size, 1) and x.stride(0) >= heads * size
    if size == padded(size) and is_dense and x.data_ptr() % 16 == 0 and x.stride(0) * x.itemsize % 16 == 0:
        return x
    copy = x.new_zeros(len(x), heads, padded(size))
    copy[..., :size] = x
    return copy
