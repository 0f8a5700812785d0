"""Reads the weights of a checkpoint one at a time, for a run that starts from them or learns from them."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from .folder import WEIGHTS, read_manifest, verify
from .reading import OBJECTIVE, open_checkpoint


class RunWeights(Mapping[str, Tensor]):
    """A model's fp32 weights in a full or a weights-only checkpoint. Each is read from disk when it is asked for."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        self._read: Callable[[str], Tensor]
        if WEIGHTS in manifest.files:
            verify(folder, manifest, [WEIGHTS])
            file = safe_open(folder / WEIGHTS, framework="pt")
            names, self._read = file.keys(), file.get_tensor
        else:
            saved = open_checkpoint(folder)
            names = list(shapes := saved.shapes)
            self._read = lambda name: saved.weights(name, range(math.prod(shapes[name]))).view(shapes[name])
        self._names = [name for name in names if not name.startswith(OBJECTIVE)]

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
