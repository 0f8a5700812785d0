"""Lightning Attention-2: causal linear attention with a decay per head, in time and memory linear in the length."""

import torch
from torch import Tensor

from .attention_op import attention
from .attention_settings import MAX_HEAD_SIZE
from .backend import resolve_backend

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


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
) -> tuple[Tensor, Tensor | None]:
    """`S_t = a S_{t-1} + k_t^T v_t` and `o_t = scale q_t S_t`, where `a = exp(log_decay)`.

    Gradients flow to q, k, v and the initial state, from the outputs and the final state.

    Args:
        q, k: `[B, T, H, K]`.
        v: `[B, T, H, V]`.
        log_decay: `[H]`, at most 0.
        scale: the factor on q.
        initial_state: `[N, H, K, V]`, where N is B or the number of documents. Zero if absent.
        output_final_state: whether to compute the final states.
        cu_seqlens: `[N + 1]` integers that rise from 0 to T and cut one row (B = 1) into independent documents.
        backend: `"triton"`, `"torch"`, or `"auto"`: Triton on an NVIDIA GPU, else PyTorch.

    Returns:
        The outputs `[B, T, H, V]`, and the final states `[N, H, K, V]` in fp32, or None.
    """
    check_qkv(q, k, v)
    cu_seqlens = document_bounds(q, cu_seqlens)
    inputs = [x.flatten(0, 1) for x in (q, k, v)]
    o, state = _run(inputs, k.shape[2:], v.shape[3], log_decay, scale, initial_state, output_final_state, cu_seqlens, backend)
    return o.view(v.shape), state


def silu_lightning_attention(
    qkv: Tensor,
    log_decay: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """`lightning_attention(*silu(qkv).chunk(3, dim=2), ...)` for a fused projection `[B, T, 3 H, K]`.

    The kernels apply SiLU and its derivative on chip, so neither the activations nor their gradients reach memory.
    """
    if qkv.ndim != 4 or qkv.shape[2] % 3:
        raise ValueError(f"qkv must be [B, T, 3 H, K], but is {list(qkv.shape)}")
    B, T, H, K = qkv.shape[0], qkv.shape[1], qkv.shape[2] // 3, qkv.shape[3]
    cu_seqlens = document_bounds(qkv, cu_seqlens)
    o, state = _run([qkv.flatten(0, 1)], (H, K), K, log_decay, 1.0, initial_state, output_final_state, cu_seqlens, backend)
    return o.view(B, T, H, K), state


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.ndim != 4 or v.ndim != 4 or q.shape != k.shape or q.shape[:3] != v.shape[:3] or 0 in (*k.shape[2:], v.shape[3]):
        shapes = f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        raise ValueError(f"q and k must be [B, T, H, K] and v [B, T, H, V], but they are {shapes}")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in DTYPES:
        raise ValueError(f"q, k and v must share one of {DTYPES}, but are {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, but are on {q.device}, {k.device} and {v.device}")


def check_decay(log_decay: Tensor, H: int, device: torch.device) -> None:
    if log_decay.shape != (H,):
        raise ValueError(f"log_decay must be [H] = [{H}], one value per head, but is {list(log_decay.shape)}")
    if log_decay.device != device:
        raise ValueError(f"log_decay is on {log_decay.device}: move it to {device}, where q is")
    if log_decay.requires_grad and torch.is_grad_enabled():
        raise ValueError("log_decay gets no gradient: pass log_decay.detach()")


def document_bounds(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """int32 boundaries over the flattened tokens of `[B, T, ...]`. Without `cu_seqlens`, each row is a document."""
    B, T = x.shape[:2]
    if B == 0 or B * T >= 2**30:
        raise ValueError(f"A call takes at least one row and fewer than 2^30 tokens, but B = {B} and T = {T}")
    if cu_seqlens is None:
        return torch.arange(B + 1, dtype=torch.int32, device=x.device) * T
    if B != 1:
        raise ValueError(f"cu_seqlens needs B = 1, but B = {B}: join the rows into one")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        found = f"{cu_seqlens.dtype} {list(cu_seqlens.shape)}"
        raise ValueError(f"cu_seqlens must be int32 or int64 [documents + 1], but is {found}")
    if cu_seqlens.device != x.device:
        raise ValueError(f"cu_seqlens is on {cu_seqlens.device}: move it to {x.device}, where q is")
    return cu_seqlens.int()


def _run(
    inputs: list[Tensor],
    key_shape: tuple[int, ...],
    V: int,
    log_decay: Tensor,
    scale: float,
    initial: Tensor | None,
    want_final: bool,
    cu_seqlens: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor | None]:
    (H, K), device, dtype = key_shape, inputs[0].device, inputs[0].dtype
    check_decay(log_decay, H, device)
    backend = resolve_backend(backend, device, dtype)
    if backend == "triton" and max(K, V) > MAX_HEAD_SIZE:
        raise ValueError(f"The Triton kernels take K and V up to {MAX_HEAD_SIZE}, not {K} and {V}. Use backend='torch'.")
    wide = torch.promote_types(dtype, torch.float32)
    if initial is not None:
        shape = (cu_seqlens.shape[0] - 1, H, K, V)
        if initial.shape != shape or initial.device != device:
            found = f"{list(initial.shape)} on {initial.device}"
            raise ValueError(f"initial_state must be [N, H, K, V] = {list(shape)} on {device}, but is {found}")
        initial = initial.to(wide)
    o, final, _ = attention(inputs, log_decay.to(wide), initial, cu_seqlens, float(scale), want_final, backend)
    return o, final if want_final else None
