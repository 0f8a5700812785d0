"""Lets transformers' Qwen3.5 and Granite run on a CPU, whatever else is installed."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_gpu_kernels(model_class: type) -> Iterator[None]:
    """Makes a transformers class use the plain PyTorch functions of its own module.

    transformers 5.17 replaces them with any installed kernels of `fla`, `mamba_ssm` and `causal_conv1d`, even on a CPU.
    """
    names = vars(sys.modules[model_class.__module__])
    own = {name: x for name, x in names.items() if inspect.isfunction(x) and x.__module__ == model_class.__module__}
    names.update({name: inspect.unwrap(function) for name, function in own.items()})
    try:
        yield
    finally:
        names.update(own)
