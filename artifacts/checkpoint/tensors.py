"""Checkpoint format 4: named tensors in safetensors files, and a JSON index of which rank wrote which values.

A shard is a contiguous range of a flattened weight, together with the optimizer's state for that range. The format
says nothing of ZeRO stages or process groups, so a reader can cut the weights in any other way.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from ...common.sharding import overlap
from .folder import DamagedCheckpoint, FileEntry

INDEX = "index.json"
DTYPE_NAMES = {
    torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int64: "I64",
    torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

Index = dict[str, dict[str, Any]]  # This maps a weight's name to its shape, its shards and its state's dtypes.
OptimizerState = dict[str, Any]  # A 1-D tensor has one value per element of the shard. Anything else is a scalar.


class Shard(NamedTuple):
    """One rank's part of a flattened weight or buffer: the element indices `values`, their data and optimizer state."""

    name: str
    shape: tuple[int, ...]  # the shape of the whole weight
    values: range
    weights: Tensor
    state: OptimizerState


class Snapshot(NamedTuple):
    """One rank's part of a checkpoint. Writing it needs no other rank."""

    files: dict[str, dict[str, Tensor]]  # the tensors of each file
    entries: Index  # this rank's entries in the checkpoint's index


def snapshot_of(shards: Iterable[Shard], rank: int) -> Snapshot:
    """Lays out a rank's shards as files. The snapshot holds views of their tensors, not copies."""
    weights: dict[str, Tensor] = {}
    states: dict[str, Tensor] = {}
    index: Index = {}
    for shard in shards:
        tensors = {key: x for key, x in shard.state.items() if isinstance(x, Tensor)}
        elementwise = {key: x for key, x in tensors.items() if x.dim()}
        shape = shard.shape if len(shard.values) == math.prod(shard.shape) else (-1,)
        weights[shard.name] = shard.weights.reshape(shape)
        states |= {f"{shard.name}/{key}": x.reshape(shape) for key, x in elementwise.items()}
        index[shard.name] = {
            "shape": list(shard.shape),
            "shards": [[shard.values.start, shard.values.stop, rank]],
            "state": {key: DTYPE_NAMES[x.dtype] for key, x in elementwise.items()},
            "scalars": {key: [x.item(), DTYPE_NAMES[x.dtype]] for key, x in tensors.items() if not x.dim()},
            "numbers": {key: x for key, x in shard.state.items() if key not in tensors},
        }
    files = {_file_name("weights", rank): weights, _file_name("optimizer", rank): states}
    return Snapshot({name: tensors for name, tensors in files.items() if tensors}, index)


def write_index(folder: Path, of_ranks: Iterable[Index]) -> FileEntry:
    """Merges the ranks' indices into the checkpoint's."""
    index: Index = {}
    for of_rank in of_ranks:
        for name, entry in of_rank.items():
            index.setdefault(name, entry | {"shards": []})["shards"] += entry["shards"]
    for name, entry in index.items():
        entry["shards"].sort()
        starts, stops, _ = zip(*entry["shards"])
        assert (*starts, math.prod(entry["shape"])) == (0, *stops), f"the ranks' shards do not tile {name}"
    return _write(folder / INDEX, [json.dumps(index, separators=(",", ":")).encode()])


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> FileEntry:
    """Writes a safetensors file one tensor at a time, and computes its checksum from memory.

    The library's own writer would first copy all tensors to the host, and its output could only be hashed from disk.
    """
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # This keeps every tensor aligned.
    entries, offset = {}, 0
    for name, x in ordered:
        entries[name] = {"dtype": DTYPE_NAMES[x.dtype], "shape": x.shape, "data_offsets": [offset, offset + x.nbytes]}
        offset += x.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    def chunks() -> Iterator[Any]:
        yield len(header).to_bytes(8, "little") + header
        for _, x in ordered:
            yield x.detach().cpu().reshape(-1).view(torch.uint8).numpy()

    return _write(path, chunks())


class TensorReader:
    """Reads any range of a weight or of its optimizer state. `locate` gives the verified path of a file."""

    def __init__(self, locate: Callable[[str], Path]) -> None:
        self._locate = locate
        self._index: Index = json.loads(locate(INDEX).read_bytes())
        self._files: dict[str, Any] = {}
        self.shapes = {name: tuple(entry["shape"]) for name, entry in self._index.items()}

    def weights(self, name: str, values: range) -> Tensor:
        parts = self._parts("weights", name, name, values)
        return torch.cat(parts) if parts else torch.empty(0)

    def optimizer_state(self, name: str, values: range) -> OptimizerState:
        entry = self._index[name]
        state = {key: torch.tensor(x, dtype=DTYPES[dtype]) for key, (x, dtype) in entry["scalars"].items()}
        for key, dtype in entry["state"].items():
            parts = self._parts("optimizer", name, f"{name}/{key}", values)
            state[key] = torch.cat([torch.empty(0, dtype=DTYPES[dtype]), *parts])
        return state | entry["numbers"]

    def _parts(self, kind: str, name: str, key: str, values: range) -> list[Tensor]:
        parts = []
        for start, stop, rank in self._index[name]["shards"]:
            if wanted := overlap(values, range(start, stop)):
                shard = self._open(_file_name(kind, rank)).get_tensor(key).flatten()
                parts.append(shard[wanted.start - start : wanted.stop - start])
        if sum(map(len, parts)) != len(values):
            raise DamagedCheckpoint(f"the checkpoint's index lacks a part of {name}")
        return parts

    def _open(self, file: str) -> Any:
        if file not in self._files:
            self._files[file] = safe_open(self._locate(file), framework="pt")
        return self._files[file]


def _file_name(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05d}.safetensors"


def _write(path: Path, chunks: Iterable[Any]) -> FileEntry:
    digest = xxhash.xxh3_128()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
        return [file.tell(), digest.hexdigest()]
