"""Lightning Attention, simple GLA and GLA. Each is `S_t = exp(g_t) S_{t-1} + k_t^T v_t` with its own kind of g."""

import torch
from torch import Tensor

from ..attention import lightning_attention
from ..lightning.step import attention_step
from .calls import Call, Results, no_decay, refuse, shaped


def chunk_lightning_attn(
    q: Tensor, k: Tensor, v: Tensor, layer_idx: int, num_layers: int, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, cu_seqlens: Tensor | None = None,
    *, chunk_size: int | None = None,
) -> Results:  # fmt: skip
    """Attends with the fixed decay `g = -8 (h / H) (1 - layer_idx / num_layers)` in head h."""
    call = Call(scale, initial_state, output_final_state, False, cu_seqlens)
    return call.run(lightning_attention, None, [q, k, v, _layer_decay(q, layer_idx, num_layers)])


def fused_recurrent_lightning_attn(
    q: Tensor, k: Tensor, v: Tensor, layer_idx: int, num_layers: int, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, reverse: bool = False,
    cu_seqlens: Tensor | None = None, out: Tensor | None = None,
) -> Results:  # fmt: skip
    """Computes `chunk_lightning_attn`, and is faster for one token."""
    refuse(reverse=reverse, out=out)
    call = Call(scale, initial_state, output_final_state, False, cu_seqlens)
    return call.run(lightning_attention, _step, [q, k, v, _layer_decay(q, layer_idx, num_layers)])


def chunk_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, g_gamma: Tensor | None = None,
    scale: float | None = None, initial_state: Tensor | None = None, output_final_state: bool = False,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None, cu_seqlens_cpu: Tensor | None = None,
    *, chunk_size: int | None = None,
) -> Results:  # fmt: skip
    """Attends with the log decay `g` `[B, T, H]` or `g_gamma` `[H]`, or with no decay."""
    call = Call(scale, initial_state, output_final_state, state_v_first, cu_seqlens)
    return call.run(lightning_attention, None, [q, k, v, _head_decay(q, g, g_gamma)])


def fused_recurrent_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, g_gamma: Tensor | None = None,
    scale: float | None = None, initial_state: Tensor | None = None, output_final_state: bool = False,
    reverse: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None, out: Tensor | None = None,
) -> Results:  # fmt: skip
    """Computes `chunk_simple_gla`, and is faster for one token."""
    refuse(reverse=reverse, out=out)
    call = Call(scale, initial_state, output_final_state, state_v_first, cu_seqlens)
    return call.run(lightning_attention, _step, [q, k, v, _head_decay(q, g, g_gamma)])


def chunk_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, scale: float | None = None, initial_state: Tensor | None = None,
    output_final_state: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None, return_intermediate_states: bool = False,
) -> Results:  # fmt: skip
    """Attends with the log decay `g` `[B, T, H, K]`, which has a value for each channel of the keys."""
    refuse(return_intermediate_states=return_intermediate_states)
    call = Call(scale, initial_state, output_final_state, state_v_first, cu_seqlens)
    return call.run(lightning_attention, None, [q, k, v, shaped("g", g, q.shape, like=q)])


def fused_recurrent_gla(
    q: Tensor, k: Tensor, v: Tensor, gk: Tensor | None = None, gv: Tensor | None = None, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, reverse: bool = False,
    state_v_first: bool = False, cu_seqlens: Tensor | None = None, out: Tensor | None = None,
) -> Results:  # fmt: skip
    """Computes `chunk_gla` with `g = gk`, or with no decay, and is faster for one token."""
    refuse(gv=gv, reverse=reverse, out=out)
    log_decay = no_decay(q) if gk is None else shaped("gk", gk, q.shape, like=q)
    call = Call(scale, initial_state, output_final_state, state_v_first, cu_seqlens)
    return call.run(lightning_attention, _step, [q, k, v, log_decay])


def _layer_decay(q: Tensor, layer: int, layers: int) -> Tensor:
    if not 0 <= layer <= layers or layers < 1:
        raise ValueError(f"layer_idx must be from 0 to num_layers, but they are {layer} and {layers}")
    heads = q.shape[2]
    return torch.arange(heads, dtype=torch.float32, device=q.device) * (-8 / heads * (1 - layer / layers))


def _head_decay(q: Tensor, g: Tensor | None, g_gamma: Tensor | None) -> Tensor:
    if g is None:
        return no_decay(q) if g_gamma is None else shaped("g_gamma", g_gamma, q.shape[2:3], like=q)
    if g_gamma is not None:
        raise ValueError("Pass either g or g_gamma. To have both decays, pass their sum as g.")
    return shaped("g", g, q.shape[:3], like=q)


def _step(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, state: Tensor, scale: float) -> Results:
    return attention_step(q * scale, k, v, log_decay, state)
