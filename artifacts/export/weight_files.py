"""Reads the weight files of a model folder one tensor at a time."""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ...common.errors import RunError, one_line

NAMES = ("model.safetensors", "pytorch_model.bin")  # Either may be an index of several files. The first wins.

Shapes = dict[str, tuple[int, ...]]  # This maps the names of tensors to their shapes.


class WeightFiles:
    """Knows each stored tensor's name and shape, and keeps neither a file open nor a tensor in memory."""

    def __init__(self, folder: Path) -> None:
        self.shapes: Shapes = {}
        self._paths: dict[str, Path] = {}
        for path in _find_files(folder):
            for name, shape in _read_shapes(path).items():
                if name in self.shapes:
                    raise RunError(f"{name} is in both {self._paths[name]} and {path.name}. Copy the folder again.")
                self.shapes[name] = shape
                self._paths[name] = path

    def read(self, name: str) -> Tensor:
        """Returns a copy of a tensor, in its stored dtype."""
        path = self._paths[name]
        with _reading(path):
            if path.suffix != ".safetensors":
                return _unpickle(path)[name].detach().clone()
            with safe_open(path, framework="pt") as file:
                return file.get_tensor(name).clone()


def _find_files(folder: Path) -> list[Path]:
    for name in NAMES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            with _reading(index):
                return [folder / file for file in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise RunError(f"{folder} has no weights: neither {' nor '.join(NAMES)}, nor an index. Copy the folder again.")


def _read_shapes(path: Path) -> Shapes:
    with _reading(path):
        if path.suffix != ".safetensors":
            return {name: tuple(x.shape) for name, x in _unpickle(path).items()}
        with safe_open(path, framework="pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def _unpickle(path: Path) -> dict[str, Tensor]:
    """Opens a file of `torch.save` without running any code from it. Only the zip format can be memory-mapped."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:  # PyTorch's own message advises to let it run code
        raise ValueError("it is damaged, or holds more than tensors") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # PyTorch, safetensors and json share no exception type
        raise RunError(f"{path} cannot be read: {one_line(error)}. Copy the folder again.") from None
