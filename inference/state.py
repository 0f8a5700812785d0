"""A model's state after a text, as a value that can be kept, shared, saved and loaded."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError, safe_open

from ..common.files import replacing
from ..common.paths import user_path
from ..model.architecture import KERNEL_OPTIONS
from ..model.mixer import State
from ..model.modeling import TnlForCausalLM
from .requests import RequestError

FORMAT = "tnl-state"
VERSION = 2
UNVERIFIED = "sampled:"  # marks the fingerprint of a version 1 state, which covers only a sample of each weight
SAMPLED_VALUES = 4096


@dataclass(frozen=True, eq=False)
class TextState:
    """A text and the layers' states after it. It is immutable, so any number of requests may continue from one."""

    ids: np.ndarray  # int64: the text so far
    read: int = 0  # how many of the ids are prefilled. The last id is left for the decoder's first step
    layers: list[State] = field(default_factory=list)  # as a forward pass returns them for one document
    model: str = ""  # the model's `fingerprint`, in a state that an engine has handed out

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + sum(x.nbytes for layer in self.layers for x in layer)

    def fork(self) -> "TextState":
        """Returns a copy with memory of its own."""
        return replace(self, ids=self.ids.copy(), layers=[tuple(x.clone() for x in layer) for layer in self.layers])

    def to(self, device: torch.device | str) -> "TextState":
        return replace(self, layers=[tuple(x.to(device) for x in layer) for layer in self.layers])

    def save(self, path: str | Path) -> None:
        """Writes one safetensors file with a checksum, atomically."""
        tensors = {"ids": torch.tensor(self.ids)}
        for number, layer in enumerate(self.layers):
            tensors |= {f"layers.{number}.{part}": x.contiguous() for part, x in enumerate(layer)}
        parts = [len(layer) for layer in self.layers]
        record = {"version": VERSION, "model": self.model, "read": self.read, "parts": parts}
        record["checksum"] = _checksum(record, tensors)
        with replacing(user_path(path, "path")) as file:
            file.write(safetensors.torch.save(tensors, metadata={FORMAT: json.dumps(record)}))

    @classmethod
    def load(cls, path: str | Path) -> "TextState":
        """Reads and verifies a saved state. It is on the CPU until an engine moves it to its own device."""
        location = user_path(path, "path")
        try:
            with safe_open(location, framework="pt") as file:
                record = json.loads((file.metadata() or {})[FORMAT])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if record["version"] <= VERSION:
                return cls._from_stored(record, tensors)
        except (SafetensorError, LookupError, TypeError, ValueError) as error:
            raise RequestError(f"{path} is no whole state ({error}). Read the text and save it again.") from None
        raise RequestError(f"{path} has format version {record['version']}, which is newer than this tnl. Upgrade tnl.")

    @classmethod
    def _from_stored(cls, record: dict[str, Any], tensors: dict[str, torch.Tensor]) -> "TextState":
        if record["version"] == 1 and "checksum" not in record:
            record["model"] = UNVERIFIED + record["model"]
        elif record.pop("checksum") != _checksum(record, tensors):
            raise ValueError("its checksum does not match")
        layers = [
            tuple(tensors[f"layers.{number}.{part}"] for part in range(parts))
            for number, parts in enumerate(record["parts"])
        ]
        return cls(tensors["ids"].numpy(), record["read"], layers, record["model"])


def fingerprint(model: TnlForCausalLM) -> str:
    """Identifies a model by its options and every byte of its weights, on whatever device it is."""
    return _checksum(_changed_options(model), model.state_dict())


def sampled_fingerprint(model: TnlForCausalLM) -> str:
    """Computes the fingerprint that a version 1 state of this model has."""
    digest = xxhash.xxh3_128(json.dumps(_changed_options(model), sort_keys=True).encode())
    for _, weight in sorted(model.state_dict().items()):
        values = weight.flatten()
        digest.update(values[:: max(1, len(values) // SAMPLED_VALUES)].float().cpu().numpy().tobytes())
    return UNVERIFIED + digest.hexdigest()


def _changed_options(model: TnlForCausalLM) -> dict[str, Any]:
    """Leaves out the options that have their defaults, so that a later release's new option changes no fingerprint."""
    architecture = model.config.architecture
    defaults = asdict(type(architecture)())
    return {key: x for key, x in asdict(architecture).items() if key not in KERNEL_OPTIONS and x != defaults[key]}


def _checksum(record: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> str:
    digest = xxhash.xxh3_128(json.dumps(record, sort_keys=True).encode())
    for _, tensor in sorted(tensors.items()):
        digest.update(f"{tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
