# mypy: allow-untyped-defs
"""The Triton kernel of Lightning Attention-1. Like FlashAttention, it reads every tile of keys before a query."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import addressable, dot_precision, on_device_of
from ..gpu import HOPPER_SHARED_BYTES, gpu_of, padded, tile_count
from ..tiles_triton import load_tile, log2_decay, store_tile


@triton.jit
def _tile(X, start, rows, token: tl.constexpr, real, columns, D: tl.constexpr):
    return load_tile(X + tl.cast(start, tl.int64) * token, rows, token, real, columns, D)


@triton.jit(do_not_specialize=["total"])
def left_product_kernel(
    Q, K, V, O, LOG_DECAY, FIRST, q_head, k_head, v_head, total,
    q_token: tl.constexpr, k_token: tl.constexpr, v_token: tl.constexpr, o_token: tl.constexpr,
    DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Computes `O = ((Q K^T) * M) V` for BM queries. FIRST[i] is the first key that query i sees.

    Time runs backward when the pointers are at the last token and the token strides are negative.
    """
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM  # the longest rows first
    h = tl.program_id(1).to(tl.int64)
    rm = tl.arange(0, BM)
    rn = tl.arange(0, BN)
    ck = tl.arange(0, BK)
    cv = tl.program_id(2) * BV + tl.arange(0, BV)
    K += h * k_head
    V += h * v_head
    i = start + rm
    g = log2_decay(LOG_DECAY, h)
    q = _tile(Q + h * q_head, start, rm, q_token, i < total, ck, DK)
    first = tl.load(FIRST + i, i < total, other=0)
    earliest = tl.load(FIRST + start)

    # Keys before the tile: a^(i - j) = a^(i - start + 1) a^(start - 1 - j), accumulated by Horner's rule.
    o = tl.zeros([BM, BV], tl.float32)
    to_end = tl.exp2(g * (BN - 1 - rn))
    decay_minus_1 = (tl.exp2(g.to(tl.float64) * BN) - 1).to(tl.float32)
    for j in range(start - tl.cdiv(start - earliest, BN) * BN, start, BN):
        k = _tile(K, j, rn, k_token, j + rn >= earliest, ck, DK)
        v = _tile(V, j, rn, v_token, j + rn >= earliest, cv, DV)
        A = tl.dot(q, tl.trans(k), input_precision=PRECISION) * to_end[None, :]
        o = tl.dot(A.to(v.dtype), v, o + o * decay_minus_1, input_precision=PRECISION)
    o = tl.where((first == earliest)[:, None], o * tl.exp2(g * (rm + 1))[:, None], 0.0)

    # Keys within the tile, under the causal mask.
    for j in tl.range(start, start + BM, BN, num_stages=1):
        k = _tile(K, j, rn, k_token, j + rn < total, ck, DK)
        v = _tile(V, j, rn, v_token, j + rn < total, cv, DV)
        gap = i[:, None] - (j + rn)[None, :]
        A = tl.dot(q, tl.trans(k), input_precision=PRECISION) * tl.exp2(g * tl.maximum(gap, 0))
        A = tl.where((gap >= 0) & ((j + rn)[None, :] >= first[:, None]), A, 0.0)
        o = tl.dot(A.to(v.dtype), v, o, input_precision=PRECISION)
    store_tile(O + start.to(tl.int64) * o_token + h * DV, rm, o_token, i < total, cv, DV, o)


class Setting(NamedTuple):
    queries: int
    keys: int
    value_tile: int
    warps: int
    stages: int


def choose_setting(K: int, V: int, dtype: torch.dtype, shared_bytes: int) -> Setting:
    if dtype != torch.bfloat16:
        return Setting(queries=32, keys=16, value_tile=min(padded(V), 32), warps=4, stages=1)
    if shared_bytes < HOPPER_SHARED_BYTES:
        return Setting(queries=64, keys=32, value_tile=min(padded(V), 128), warps=4, stages=2)
    return Setting(queries=128, keys=64, value_tile=min(padded(V), 128), warps=8, stages=3 if K > 128 else 4)


def launch(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, first: Tensor, reverse: bool) -> Tensor:
    """Returns the outputs `[N, H, V]`. `first` holds the first key that each query sees, in the direction of time."""
    total, H, K = q.shape
    V = v.shape[2]
    q, k, v = map(addressable, (q, k, v))
    o = v.new_empty(v.shape)
    setting = choose_setting(K, V, q.dtype, gpu_of(q.device).shared_bytes)
    step = -1 if reverse else 1

    def origin(x: Tensor) -> Tensor:
        return x[-1:] if reverse else x

    with on_device_of(q):
        left_product_kernel[(tile_count(total, setting.queries), H, tile_count(V, setting.value_tile))](
            Q=origin(q), q_token=step * q.stride(0), q_head=q.stride(1),
            K=origin(k), k_token=step * k.stride(0), k_head=k.stride(1),
            V=origin(v), v_token=step * v.stride(0), v_head=v.stride(1),
            O=origin(o), o_token=step * o.stride(0),
            LOG_DECAY=log_decay, FIRST=first, total=total, DK=K, DV=V,
            BK=padded(K), BV=setting.value_tile, BM=setting.queries, BN=setting.keys,
            PRECISION=dot_precision(q.dtype), num_warps=setting.warps, num_stages=setting.stages,
        )  # fmt: skip
    return o
