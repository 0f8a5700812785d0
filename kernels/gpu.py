"""What the launch settings of all ops need to know about a GPU and its tiles."""

import functools
from typing import Any, NamedTuple

import torch

HOPPER_SHARED_BYTES = 232_448  # the most that one program can have
SMALLEST_TILE = 16  # Triton multiplies nothing narrower


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    has_tensor_memory: bool = False  # data-centre Blackwell keeps matmul accumulators there, in at most 512 columns


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """Returns the size of the GPU at `device`."""
    if device.type != "cuda":  # the interpreter: few programs, but enough to carry states between them
        return Gpu(multiprocessors=3, shared_bytes=HOPPER_SHARED_BYTES)
    properties: Any = torch.cuda.get_device_properties(device)  # PyTorch's stub lacks the opt-in size
    return Gpu(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major in (10, 11))


def padded(size: int) -> int:
    """Returns the width of the smallest tile that holds `size` values and can be multiplied."""
    return max(SMALLEST_TILE, next_power_of_2(size))


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def tile_count(size: int, tile: int) -> int:
    """Returns how many tiles cover `size` values."""
    return (size + tile - 1) // tile
