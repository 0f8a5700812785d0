"""The device's peak FLOP/s and memory, and how much of that memory a run has used."""

import functools
import os
import re
import resource
import sys
import time

import torch

MATMUL_SIZE = 8192  # A square matmul of this size measures the peak of a GPU that is not listed below.
GIB = 2**30
# The weights' dtype for each train.precision.
DTYPES = {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp32": torch.float32}
# The dense bf16 TFLOP/s of a whole GPU, from the datasheets.
PEAK_BF16 = {
    "A100": 312,
    "A100 PCIe": 312,
    "H100": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H200": 989,
    "H200 NVL": 835,
    "B200": 2250,
    "B300": 2250,
    "GB200": 2500,
    "GB300": 2500,
}
IGNORED_WORDS = re.compile(r"NVIDIA|SXM\d*|AC|HBM\w*|\d+GB")  # These parts of a GPU's name do not affect its peak.


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def mfu_peak(device: torch.device, precision: str) -> float | None:
    """Returns the denominator of a run's MFU. A GPU with FP8 multiplies twice as fast in it as in bf16."""
    peak = peak_flops(device, DTYPES[precision])
    return peak and peak * (2 if precision == "fp8" and has_fp8(device) else 1)


def describe_mfu_peak(device: torch.device, precision: str) -> str | None:
    if (peak := mfu_peak(device, precision)) is None:
        return None
    if precision == "fp32" or not _datasheet_tflops(device_name(device)):
        return "twice a measured bf16 matmul" if precision == "fp8" and has_fp8(device) else "a measured matmul"
    return f"the datasheet's {peak / 1e12:,.0f} TFLOP/s in {precision}"


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Returns a GPU's peak FLOP/s, from its datasheet or else from a large matmul.

    A CPU has none, because a measurement there would only reflect the machine's load at that moment.
    """
    if device.type != "cuda":
        return None
    listed = _datasheet_tflops(device_name(device)) if dtype == torch.bfloat16 else None
    return listed * 1e12 if listed else _measured_flops(device, dtype)


def _datasheet_tflops(name: str) -> float | None:
    """Looks a GPU up by its name. Any extra word makes it another device, such as a MIG slice or a virtual GPU."""
    model = " ".join(word for word in re.split("[ -]", name) if not IGNORED_WORDS.fullmatch(word))
    return next((peak for listed, peak in PEAK_BF16.items() if listed.lower() == model.lower()), None)


def _measured_flops(device: torch.device, dtype: torch.dtype) -> float:
    x = torch.randn(MATMUL_SIZE, MATMUL_SIZE, device=device, dtype=dtype, generator=torch.Generator(device))
    return 2 * MATMUL_SIZE**3 / min(_seconds_to_square(x) for _ in range(6))


def _seconds_to_square(x: torch.Tensor) -> float:
    start = time.perf_counter()
    (x @ x)[0, 0].item()
    return time.perf_counter() - start


def memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory / GIB
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB


def configure_allocator(device: torch.device, limit_gib: float | None) -> None:
    """Limits the CUDA allocator's memory, and turns on expandable segments unless the user has configured it.

    Fragmentation would otherwise cost several GiB at long sequence lengths. PyTorch may have read its environment
    variables already, and has only a private function to change the setting afterwards.
    """
    if device.type != "cuda":
        return
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"}:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    fraction = min(1.0, limit_gib / memory_gib(device)) if limit_gib else 1.0
    torch.cuda.set_per_process_memory_fraction(fraction, device)


def take_peak_memory_gib(device: torch.device) -> float:
    """Returns a GPU's peak allocated memory since the last call, or on a CPU the process's peak resident memory."""
    if device.type != "cuda":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak / GIB
