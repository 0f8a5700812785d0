"""Runs causal softmax attention on third-party kernels, for the baselines. It never falls back to another kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from ..derivatives import refuse_forward_mode

try:
    import flash_attn
except ImportError:
    flash_attn = None


def softmax_kernel_name(kernel: str, device: torch.device) -> str:
    if device.type != "cuda":
        return "PyTorch's CPU attention"
    if kernel == "cudnn":
        return "cuDNN attention"
    return "FlashAttention-2 (PyTorch)" if flash_attn is None else "FlashAttention-2 (flash-attn)"


def softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, equal: bool, kernel: str
) -> Tensor:
    """Attends causally on `[N, H, D]`. No document is longer than `longest`; with `equal`, each has that length.

    With `equal`, k and v may have fewer heads, each for a group of queries.
    """
    if equal:
        return _attend_to_rows(q, k, v, length=longest, kernel=kernel)
    if not q.is_cuda:
        lengths = [n for n in cu_seqlens.diff().tolist() if n]
        documents = zip(q.split(lengths), k.split(lengths), v.split(lengths), lengths)
        return torch.cat([_attend_to_rows(q, k, v, length, kernel) for q, k, v, length in documents])
    if kernel == "cudnn":
        raise ValueError("cuDNN attention takes no packed documents or padding: use softmax_kernel='flash'")
    refuse_forward_mode("softmax_attention")  # these kernels are custom ops too
    packing = (cu_seqlens, cu_seqlens, longest, longest)  # of the queries and of the keys
    if flash_attn is not None:
        return flash_attn.flash_attn_varlen_func(q, k, v, *packing, causal=True)
    packed = varlen_attn(q, k, v, *packing, window_size=(-1, 0))
    assert isinstance(packed, Tensor)
    return packed


def _attend_to_rows(q: Tensor, k: Tensor, v: Tensor, length: int, kernel: str) -> Tensor:
    """Attends within documents that all have one length."""
    q, k, v = (x.unflatten(0, (-1, length)) for x in (q, k, v))
    if q.is_cuda and kernel == "flash" and flash_attn is not None:
        return flash_attn.flash_attn_func(q, k, v, causal=True).flatten(0, 1)
    backend = SDPBackend.CUDNN_ATTENTION if q.is_cuda and kernel == "cudnn" else SDPBackend.FLASH_ATTENTION
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        if q.shape[1] == k.shape[1]:
            o = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            o = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return o.transpose(1, 2).flatten(0, 1)
