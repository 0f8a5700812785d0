# mypy: allow-untyped-defs
"""The Triton kernel of the delta rule's decoding step. It reads the state once and writes it once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import on_device_of
from ..gpu import next_power_of_2, tile_count
from ..lightning.step_triton import TILE, load_vector, overlapped_if_small
from ..overlap_triton import start_next, wait_for_earlier
from ..tiles_triton import expm1
from .forget_gate import ForgetGate
from .forget_gate_triton import gate_arguments, log_decay_of
from .prepare_triton import EPS


@triton.jit
def delta_step_kernel(
    Q, K, V, LOG_DECAY, LOG_RATE, BIAS, BETAS, STATE, O, NEXT, q_row, q_head, k_row, k_head, v_row, v_head, scale,
    H: tl.constexpr, G: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    PER_CHANNEL: tl.constexpr, FLOOR: tl.constexpr, NORMALIZE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes `S' = a S + beta k^T (v - k a S)` and `o = scale q S'`, for BV columns of one head's state."""
    start_next(OVERLAP)
    wait_for_earlier(OVERLAP)
    head = tl.program_id(0).to(tl.int64)
    b, h = head // H, head % H
    rows = tl.arange(0, BK)
    columns = tl.program_id(1) * BV + tl.arange(0, BV)
    q = load_vector(Q + b * q_row + h // (H // G) * q_head, rows, DK, SILU=False)
    k = load_vector(K + b * k_row + h // (H // G) * k_head, rows, DK, SILU=False)
    v = load_vector(V + b * v_row + h * v_head, columns, DV, SILU=False)
    if NORMALIZE:
        q *= tl.rsqrt(tl.sum(q * q) + EPS)
        k *= tl.rsqrt(tl.sum(k * k) + EPS)

    at = head * (DK * DV) + rows[:, None] * DV + columns[None, :]
    inside = (rows[:, None] < DK) & (columns[None, :] < DV)
    S = tl.load(STATE + at, inside, 0.0)
    if PER_CHANNEL:
        logits = load_vector(LOG_DECAY + head * DK, rows, DK, SILU=False)[:, None]
        S += expm1(log_decay_of(logits, LOG_RATE, BIAS, h, rows[:, None], DK, FLOOR)) * S
    else:
        S += expm1(tl.load(LOG_DECAY + head).to(tl.float32)) * S
    u = tl.load(BETAS + head).to(tl.float32) * (v - tl.sum(k[:, None] * S, 0))
    S += k[:, None] * u[None, :]
    tl.store(NEXT + at, S, inside)
    tl.store(O + head * DV + columns, (scale * tl.sum(q[:, None] * S, 0)).to(O.dtype.element_ty), columns < DV)


def launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    scale: float,
    normalize: bool,
    gate: ForgetGate | None = None,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the next states. `beta` is `[B, 1, H]`, and `log_decay` that or `[B, 1, H, K]`."""
    B, H, K, V = state.shape
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    state = state.contiguous()
    o = v.new_empty(v.shape)
    next_state = state if overwrite else torch.empty_like(state)
    key_tile = next_power_of_2(K)
    value_tile = min(next_power_of_2(V), max(8, TILE // key_tile))
    with on_device_of(q):
        delta_step_kernel[(B * H, tile_count(V, value_tile))](
            Q=q, q_row=q.stride(0), q_head=q.stride(2),
            K=k, k_row=k.stride(0), k_head=k.stride(2),
            V=v, v_row=v.stride(0), v_head=v.stride(2),
            LOG_DECAY=log_decay.contiguous(), PER_CHANNEL=log_decay.ndim == 4, **gate_arguments(gate),
            BETAS=beta.contiguous(), STATE=state, O=o, NEXT=next_state,
            scale=scale, H=H, G=k.shape[2], DK=K, DV=V, BK=key_tile, BV=value_tile, NORMALIZE=normalize,
            **overlapped_if_small(state),
        )  # fmt: skip
    return o, next_state
