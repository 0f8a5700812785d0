"""Relaunches a Triton kernel without Triton's lookup of the compiled kernel, which is most of a launch's cost."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch

from .backend import INTERPRETED

ALIGNMENT = 16  # Triton specialises kernels on pointers that are multiples of this.
# No kernel is specialised on the values of these arguments.
ANY_VALUE = ("total", "span", "spans", "documents", "queries", "decays", "scale", "eps")


def relaunched(kernel: Any) -> Any:
    """Decorates a kernel that is launched by keyword, with the same keywords each time.

    Its first argument is a pointer or a descriptor, and all of those have names in capitals.
    """
    return kernel if INTERPRETED else _Relaunched(kernel)


class _Relaunched:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._pointers = [p.name for p in kernel.params if p.name.isupper() and not p.is_constexpr]
        self._in_order = itemgetter(*kernel.arg_names)
        self._settings: Any = None  # picks out the other arguments that choose a compilation
        self._compiled: dict[tuple, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], **arguments: Any) -> None:
        if self._settings is None:
            self._settings = itemgetter(*(name for name in arguments if name not in (*self._pointers, *ANY_VALUE)))
        first = arguments[self._pointers[0]]
        device = (first if hasattr(first, "data_ptr") else first.base).get_device()
        key = [device, self._settings(arguments)]
        addresses = {}  # Triton would ask the driver about each tensor again
        for name in self._pointers:
            x = arguments[name]
            if x is None:
                key.append(None)
            elif hasattr(x, "data_ptr"):
                addresses[name] = address = x.data_ptr()
                key += (x.dtype, address % ALIGNMENT)
            else:  # a descriptor, whose block follows from the settings
                key.append(x.base.dtype)

        compiled = self._compiled.get(tuple(key))
        if compiled is None:
            self._compiled[tuple(key)] = self._kernel[grid](**arguments)
            return
        x, y, z, *_ = *grid, 1, 1
        stream = torch._C._cuda_getCurrentRawStream(device)
        no_hooks = (None, None, None)
        values = self._in_order(arguments | addresses)
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, *no_hooks, *values)
