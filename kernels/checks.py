"""Checks the arguments that the linear attention ops share. Two of these read a tensor's values, and say so."""

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.ndim != 4 or v.ndim != 4 or q.shape != k.shape or q.shape[:3] != v.shape[:3]:
        shapes = f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        raise ValueError(f"q and k must be [B, T, H, K] and v [B, T, H, V], but they are {shapes}")
    _check_sizes_and_kinds(q, k, v)


def check_grouped_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Checks q, k and v for an op in which several value heads may share a head of q and k."""
    if q.ndim != 4 or v.ndim != 4 or q.shape != k.shape or q.shape[:2] != v.shape[:2]:
        shapes = f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        raise ValueError(f"q and k must be [B, T, G, K] and v [B, T, H, V], but they are {shapes}")
    _check_sizes_and_kinds(q, k, v)
    if v.shape[2] % k.shape[2]:
        raise ValueError(f"The {v.shape[2]} heads of v must be a multiple of the {k.shape[2]} heads of q and k")


def _check_sizes_and_kinds(q: Tensor, k: Tensor, v: Tensor) -> None:
    if k.shape[2] * v.shape[2] * k.shape[3] * v.shape[3] == 0:
        raise ValueError(f"H, K and V must be positive, but k is {list(k.shape)} and v is {list(v.shape)}")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in DTYPES:
        raise ValueError(f"q, k and v must share one of {DTYPES}, but are {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, but are on {q.device}, {k.device} and {v.device}")


def check_decay(log_decay: Tensor, q: Tensor) -> None:
    if log_decay.shape != {1: q.shape[2:3], 3: q.shape[:3]}.get(log_decay.ndim, q.shape):
        shapes = f"[H] = {list(q.shape[2:3])}, [B, T, H] = {list(q.shape[:3])} or [B, T, H, K] = {list(q.shape)}"
        raise ValueError(f"log_decay must be {shapes}, but is {list(log_decay.shape)}")
    if log_decay.device != q.device:
        raise ValueError(f"log_decay is on {log_decay.device}: move it to {q.device}, where q is")


def check_initial_state(initial: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if initial.shape != shape or initial.device != device:
        found = f"{list(initial.shape)} on {initial.device}"
        raise ValueError(f"initial_state must be [N, H, K, V] = {list(shape)} on {device}, but is {found}")


def check_tensor(name: str, x: Tensor, shapes: list[tuple[int, ...]], device: torch.device) -> None:
    if x.shape not in shapes or x.device != device:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must be {wanted} on {device}, but is {list(x.shape)} on {x.device}")


def check_bounds(cu_seqlens: Tensor, total: int) -> None:
    """Checks the values of `cu_seqlens`. On a GPU, this synchronises with the CPU."""
    if cu_seqlens[0] != 0 or cu_seqlens[-1] != total or (cu_seqlens.diff() < 0).any():
        raise ValueError(f"cu_seqlens must rise from 0 to the number of tokens, {total}, but is {cu_seqlens}")


def check_values(log_decay: Tensor | None, cu_seqlens: Tensor, total: int) -> None:
    """Checks a tensor's values. On a GPU this is a device-side assertion, so the CPU does not wait."""
    decays = log_decay.amax() <= 0 if log_decay is not None and log_decay.numel() else None  # NaN fails too
    if cu_seqlens.is_cuda:
        rises = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == total) & (cu_seqlens.diff() >= 0).all()
        message = "log_decay must be at most 0, and cu_seqlens rise from 0 to the number of tokens"
        torch._assert_async(rises if decays is None else rises & decays, message)
        return
    if decays is not None and not decays:
        raise ValueError("log_decay must be at most 0 and not NaN. For a slope s, pass -s.")
    check_bounds(cu_seqlens, total)


def document_bounds(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Returns int32 `cu_seqlens` over the flattened tokens of `[B, T, ...]`. By default each row is a document."""
    B, T = x.shape[:2]
    if B == 0 or B * T >= 2**30:
        raise ValueError(f"A call takes at least one row and fewer than 2^30 tokens, but B = {B} and T = {T}")
    if cu_seqlens is None:
        if T == 0:
            return torch.zeros(B + 1, dtype=torch.int32, device=x.device)
        return torch.arange(0, (B + 1) * T, T, dtype=torch.int32, device=x.device)
    if B != 1:
        raise ValueError(f"cu_seqlens needs B = 1, but B = {B}: join the rows into one")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2 or cu_seqlens.dtype not in (torch.int32, torch.int64):
        found = f"{cu_seqlens.dtype} {list(cu_seqlens.shape)}"
        raise ValueError(f"cu_seqlens must be int32 or int64 [documents + 1], but is {found}")
    if cu_seqlens.device != x.device:
        raise ValueError(f"cu_seqlens is on {cu_seqlens.device}: move it to {x.device}, where q is")
    return cu_seqlens.int()
