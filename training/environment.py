"""Describes the hardware and software that a run or a measurement used."""

import platform
from importlib import metadata
from typing import Any

import torch

from .hardware import device_name

PACKAGES = (
    "torch", "triton", "deepspeed", "transformers", "tokenizers", "datasets", "numpy", "safetensors", "hydra-core",
    "flash-attn", "fla-core",
)  # fmt: skip


def describe_environment(device: torch.device) -> dict[str, Any]:
    """Returns the device's name, and the version of each of `PACKAGES` that is installed."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        for distribution in metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    if device.type == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        if torch.distributed.is_nccl_available():
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return {"device": device_name(device), "versions": versions}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
