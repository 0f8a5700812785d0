"""What all ops share: the choice between Triton and PyTorch, and the conventions of a launch."""

import contextlib
import importlib.util
import os
import re

import torch
from torch import Tensor

BACKENDS = ("auto", "triton", "torch")
BACKEND_NAMES = {"triton": "Triton", "torch": "PyTorch"}
HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# An exported model carries its own copy of these ops, and a second op of the same name would replace the first.
# Its package is named after its folder, and an op's name is ASCII.
NAMESPACE = re.sub(r"\W", "_", __name__.rpartition(".")[0].encode("unicode_escape").decode())


def resolve_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Returns `"triton"` or `"torch"`. `"auto"` is Triton wherever that runs compiled, and it never fails."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    if backend == "torch":
        return backend
    obstacle = triton_obstacle(device, dtype)
    if backend == "auto":
        return "torch" if obstacle or device.type != "cuda" else "triton"
    if obstacle:
        raise ValueError(f"The Triton kernels cannot run: {obstacle}. Use backend='torch'.")
    return backend


def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why the Triton kernels cannot run on such tensors, or None if they can."""
    if device.type == "meta":  # an op computes only its shapes there
        return None
    if not HAS_TRITON:
        return "triton is not installed"
    if dtype == torch.float64:
        return "they do not compute in float64"
    if INTERPRETED:
        return "Triton's interpreter computes bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda" or torch.version.hip:
        return "they need an NVIDIA GPU"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "they need an Ampere GPU or a newer one"
    return None


def on_device_of(x: Tensor) -> contextlib.AbstractContextManager:
    """Makes x's device the current one, because Triton launches there wherever its arguments are."""
    return torch.cuda.device(x.device.index if x.is_cuda else -1)


def dot_precision(dtype: torch.dtype) -> str:
    """Returns Triton's matmul precision: true fp32 for fp32 inputs, unless the user has allowed TF32 in PyTorch."""
    return "ieee" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"


def addressable(x: Tensor) -> Tensor:
    """Returns `[N, H, D]` with dense rows and 32-bit offsets inside a tile. Ordinary views pass without a copy."""
    return x if x.stride(2) == 1 and x.stride(0) < 2**23 else x.clone(memory_format=torch.contiguous_format)
