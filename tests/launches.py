"""Records what a call would launch, in the place of running it."""

from unittest import mock

import torch
from triton.runtime.jit import KernelInterface


def launches_of(call):
    """For each launch: the kernel's name, the arguments that Triton compiles for, and the guards that are open."""
    launches, guards = [], []

    class Guard:
        def __init__(self, tensor):
            self.tensor = tensor

        def __enter__(self):
            guards.append(self.tensor)

        def __exit__(self, *_):
            guards.pop()

    def launcher(kernel, grid):
        def launch(**arguments):
            kinds = {name: x.dtype if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
            launches.append((kernel.fn.__name__, kinds, len(guards)))

        return launch

    with (
        mock.patch.object(KernelInterface, "__getitem__", launcher),
        mock.patch("tnl.kernels.gla.launcher.on_device_of", Guard),
        mock.patch("tnl.kernels.selective.scan_triton.on_device_of", Guard),
        mock.patch("tnl.kernels.sparse.attention_triton.on_device_of", Guard),
        mock.patch("tnl.kernels.sparse.selection_triton.on_device_of", Guard),
        mock.patch("tnl.kernels.sparse.step_triton.on_device_of", Guard),
        mock.patch("tnl.kernels.window.attention_triton.on_device_of", Guard),
    ):
        call()
    return launches
