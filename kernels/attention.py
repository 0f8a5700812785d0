"""Lightning Attention-2: causal linear attention with decay, in time and memory linear in the length.

The functions here check their arguments and hand them to `lightning/direct.py`. `lightning/passes.py` has both passes.
A decay for each channel goes to `gla/`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import resolve_backend
from .checks import check_decay, check_initial_state, check_qkv, document_bounds
from .derivatives import refuse_gradient
from .gla.op import channel_attention
from .lightning.direct import attend
from .lightning.settings import MAX_HEAD_SIZE, fuses_silu
from .lightning.split import Split, split_attention


def lightning_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    scale: float = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
    *,
    split: Split | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes `S_t = a_t S_{t-1} + k_t^T v_t` and `o_t = scale q_t S_t`, where `a = exp(log_decay)`.

    Gradients flow to q, k, v, the decay and the initial state, from the outputs and the final state.

    Args:
        q, k: `[B, T, H, K]`.
        v: `[B, T, H, V]`.
        log_decay: `[H]`, per token `[B, T, H]`, or for each row of the state `[B, T, H, K]`. At most 0; `-inf` resets.
        scale: the factor on q. To learn one, multiply q by it.
        initial_state: `[N, H, K, V]`, where N is B or the number of documents. Zero if absent.
        output_final_state: whether to compute the final states.
        cu_seqlens: `[N + 1]` integers that rise from 0 to T and cut one row (B = 1) into independent documents.
        backend: `"triton"`, `"torch"`, or `"auto"`: Triton on an NVIDIA GPU, else PyTorch.
        split: for sequence parallelism, how these tokens join those of other ranks.

    Returns:
        The outputs `[B, T, H, V]`, and the final states `[N, H, K, V]` in fp32, or None.
    """
    check_qkv(q, k, v)
    if isinstance(scale, Tensor) and torch.is_grad_enabled():
        refuse_gradient("scale", scale)
    return _run(
        [q, k, v],
        silu=False,
        log_decay=log_decay,
        scale=scale,
        initial=initial_state,
        want_final=output_final_state,
        cu_seqlens=cu_seqlens,
        backend=backend,
        split=split,
    )


def silu_lightning_attention(
    qkv: Tensor,
    log_decay: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
    *,
    split: Split | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes `lightning_attention(*silu(qkv).chunk(3, dim=2), ...)` for a fused projection `[B, T, 3 H, K]`.

    With a fixed decay and heads of 128, the kernels apply SiLU and its derivative on chip: neither reaches memory.
    """
    return fused_lightning_attention(
        qkv, log_decay, initial_state, output_final_state, cu_seqlens, backend, split=split, silu=True
    )


def fused_lightning_attention(
    qkv: Tensor,
    log_decay: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
    *,
    split: Split | None = None,
    silu: bool,
) -> tuple[Tensor, Tensor | None]:
    """Attends on a fused projection, with or without SiLU. Where it can, it writes the three gradients as one."""
    if qkv.ndim != 4 or qkv.shape[2] % 3:
        raise ValueError(f"qkv must be [B, T, 3 H, K], but is {list(qkv.shape)}")
    check_qkv(*qkv.chunk(3, 2))
    op_takes_it_whole = not _per_token(log_decay) and (not silu or fuses_silu(qkv.shape[3], qkv.dtype))
    inputs = [qkv] if op_takes_it_whole else [F.silu(x) if silu else x for x in qkv.chunk(3, 2)]
    return _run(
        inputs,
        silu=silu and op_takes_it_whole,
        log_decay=log_decay,
        scale=1.0,
        initial=initial_state,
        want_final=output_final_state,
        cu_seqlens=cu_seqlens,
        backend=backend,
        split=split,
    )


def _per_token(log_decay: Tensor) -> bool:
    """Returns whether to use the kernels for a per-token decay. A learned per-head one needs them for its gradient."""
    return log_decay.ndim != 1 or (log_decay.requires_grad and torch.is_grad_enabled())


def _run(
    inputs: list[Tensor],
    *,
    silu: bool,
    log_decay: Tensor,
    scale: float,
    initial: Tensor | None,
    want_final: bool,
    cu_seqlens: Tensor | None,
    backend: str,
    split: Split | None,
) -> tuple[Tensor, Tensor | None]:
    """Checks the arguments, and gives them the forms that the passes take. `inputs` is `[q, k, v]` or `[qkv]`."""
    q, _, v = inputs if len(inputs) == 3 else inputs[0].chunk(3, 2)
    B, T, H, K = q.shape
    V = v.shape[3]
    check_decay(log_decay, q)
    cu_seqlens = document_bounds(q, cu_seqlens)
    backend = resolve_backend(backend, q.device, q.dtype)
    if backend == "triton" and max(K, V) > MAX_HEAD_SIZE:
        raise ValueError(f"Triton takes K and V up to {MAX_HEAD_SIZE}, not {K} and {V}. Use backend='torch'.")

    state_dtype = torch.promote_types(q.dtype, torch.float32)
    if initial is not None:
        check_initial_state(initial, shape=(cu_seqlens.shape[0] - 1, H, K, V), device=q.device)
        initial = initial.to(state_dtype)
    if log_decay.ndim == 4:
        if split is not None:
            raise ValueError("Rows that are split between ranks take no decay per channel")
        tokens = [x.flatten(0, 1) for x in (*inputs, log_decay)]
        o, last, _ = channel_attention(*tokens, initial, cu_seqlens, float(scale), backend)
        return o.view(v.shape), last if want_final else None
    if _per_token(log_decay):
        log_decay = log_decay.to(state_dtype).expand(B, T, H).flatten(0, 1)
    else:
        log_decay = log_decay.to(state_dtype)

    if split is not None:
        if initial is not None or want_final:
            raise ValueError("Rows that are split between ranks take no initial state and give no final one")
        inputs = [x.flatten(0, 1) for x in inputs]
        o = split_attention(inputs, log_decay, cu_seqlens, float(scale), backend, split, silu)
        return o.view(v.shape), None
    o, final = attend(inputs, log_decay, initial, cu_seqlens, float(scale), want_final, backend, silu)
    return o, final if want_final else None
