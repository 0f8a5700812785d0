"""Measures the linear scan's speed as a fraction of the bandwidth of a copy."""

from pathlib import Path
from typing import Any

import torch

from ...common import markdown
from ...common.files import write_json, writing_together
from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.scan import linear_scan
from ...training.environment import describe_environment, dtype_name
from ...training.world import World
from ..timing import forward_and_backward, move_ms, time_passes
from . import Options

# The forward pass moves a, b and h, and the backward pass a, h, dh, da and db.
TENSORS = {"forward": 3, "backward": 5, "total": 8}
GPU_SHAPES = [(8, 8192, 1024), (1, 65536, 1024)]
CPU_SHAPES = [(8, 512, 64), (1, 4096, 64)]
GPU_PATHS = [(torch.bfloat16, "auto"), (torch.float32, "auto"), (torch.float32, "torch")]
CPU_PATHS = [(torch.float32, "torch")]
HEADER = ["ms (of copy bandwidth)", "Type", "Path", "Forward", "Backward", "Both"]

Row = dict[str, Any]


def run(_: Options, out: Path) -> None:
    """Writes `scan.json` and `scan.md`."""
    world = World.find()
    shapes = GPU_SHAPES if world.on_gpu else CPU_SHAPES
    paths = GPU_PATHS if world.on_gpu else CPU_PATHS
    rows = [measure(shape, dtype, backend, world.device) for shape in shapes for dtype, backend in paths]
    with writing_together({out / "scan.md": table(rows)}):
        write_json(out / "scan.json", {"version": 1, "setup": describe_environment(world.device), "rows": rows})


def measure(shape: tuple[int, int, int], dtype: torch.dtype, backend: str, device: torch.device) -> Row:
    """Times the forward and the backward pass on `[B, T, D]` inputs."""
    a, b = (torch.rand(shape, dtype=dtype, device=device, requires_grad=True) for _ in range(2))
    dh = torch.rand(shape, dtype=dtype, device=device)
    passes = forward_and_backward(lambda: linear_scan(a, b, backend=backend), [a, b], dh)
    ms_per_tensor = move_ms(dh)
    row: Row = {
        "shape": shape,
        "dtype": dtype_name(dtype),
        "copy_gb_s": dh.nbytes / ms_per_tensor / 1e6,
        "path": BACKEND_NAMES[resolve_backend(backend, device, dtype)],
    }
    for (name, tensors), timing in zip(TENSORS.items(), time_passes(passes, device)):
        row[name] = {
            "ms": timing.median,
            "range_ms": [timing.least, timing.most],
            "of_copy": tensors * ms_per_tensor / timing.median,
        }
    return row


def table(rows: list[dict[str, Any]]) -> str:
    body = []
    for row in rows:
        shape = " × ".join(f"{size:,}" for size in row["shape"])
        times = [f"{row[name]['ms']:.3f} ({row[name]['of_copy']:.0%})" for name in ("forward", "backward", "total")]
        body.append([shape, row["dtype"], row["path"], *times])
    return markdown.table(HEADER, body, text_columns=3)
