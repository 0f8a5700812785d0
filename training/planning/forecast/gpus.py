"""The GPUs that a run can be planned for, with the figures of their datasheets."""

from typing import NamedTuple

from ...hardware import PEAK_BF16


class GpuSpec(NamedTuple):
    name: str
    memory_gib: float  # as CUDA reports it
    memory_tbyte: float  # the memory's bandwidth in TB/s
    inside_gbyte: float  # the bandwidth in GB/s to the other GPUs of its node
    has_fp8: bool
    is_hopper: bool = False

    @property
    def tflops(self) -> float:
        """The peak TFLOP/s in bf16."""
        return PEAK_BF16[self.name.split()[0]]


GPUS = {
    "a100-40": GpuSpec("A100 40GB", memory_gib=39.5, memory_tbyte=1.555, inside_gbyte=300, has_fp8=False),
    "a100": GpuSpec("A100 80GB", memory_gib=79.2, memory_tbyte=2.039, inside_gbyte=300, has_fp8=False),
    "h100": GpuSpec("H100", memory_gib=79.2, memory_tbyte=3.35, inside_gbyte=450, has_fp8=True, is_hopper=True),
    "h200": GpuSpec("H200", memory_gib=139.8, memory_tbyte=4.8, inside_gbyte=450, has_fp8=True, is_hopper=True),
    "b200": GpuSpec("B200", memory_gib=178.3, memory_tbyte=7.7, inside_gbyte=900, has_fp8=True),
}
MEASURED = GPUS["h200"]
