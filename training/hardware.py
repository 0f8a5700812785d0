"""The device's peak FLOP/s and memory, and how much of that memory a run has used."""

import functools
import os
import re
import resource
import sys
import time

import torch

MATMUL_SIZE = 8192  # of the square matmul that measures an unlisted GPU's peak
GIB = 2**30
DTYPES = {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp32": torch.float32}  # of the weights, by train.precision
# Dense bf16 rates from the datasheets, in TFLOP/s. Each is for the whole GPU.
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
SAME_RATE = re.compile(r"NVIDIA|SXM\d*|AC|HBM\w*|\d+GB")  # the words of a GPU's name that do not change its rate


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

    A CPU has none: a measurement there shows what other processes left of it at that moment.
    """
    if device.type != "cuda":
        return None
    listed = _datasheet_tflops(device_name(device)) if dtype == torch.bfloat16 else None
    return listed * 1e12 if listed else _measured_flops(device, dtype)


def _datasheet_tflops(name: str) -> float | None:
    """Looks a GPU up by its name. Any extra word makes it another device, such as a MIG slice or a virtual GPU."""
    model = " ".join(word for word in re.split("[ -]", name) if not SAME_RATE.fullmatch(word))
    return next((rate for listed, rate in PEAK_BF16.items() if listed.lower() == model.lower()), None)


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


def limit_memory(device: torch.device, gib: float | None) -> None:
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, gib / memory_gib(device)) if gib else 1.0, device)


def take_peak_memory_gib(device: torch.device) -> float:
    """On a GPU, the most that tensors took since the last call. On a CPU, the most that the process ever held."""
    if device.type != "cuda":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak / GIB
