"""Reads and writes the files of a prepared folder, as docs/reference/formats.md specifies them."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

import numpy as np

from ...common.files import write_text
from ..errors import DataError
from .checksums import CheckedArray, damaged, reading, table_beside

FORMAT = "tnl-corpus"
VERSION = 1
CHAT_VERSION = 2  # This marks a folder with target bits, which an earlier release would misread.
READER_VERSION = 2  # Increase this whenever a source would give other tokens than before.
MANIFEST = "manifest.json"  # This is written last, so a folder that has it is finished.
PROGRESS = "tnl-progress.json"  # This is written first, so a folder that has it belongs to tnl.
TOKENIZER = "tokenizer"
OFFSET = np.dtype("<i8")
SHARD_TOKENS = 1 << 30
CHAT_DTYPE = np.dtype("<u4")
TARGET = 1 << 31  # With a loss mask, this bit is set in each id that the model learns to predict.


@dataclass
class Shard:
    """Describes `<name>.tokens`, which holds whole documents, and `<name>.offsets`, which says where each starts."""

    name: str
    num_tokens: int = 0
    num_documents: int = 0
    tokens_sha256: str = ""
    offsets_sha256: str = ""

    def paths(self, folder: Path) -> tuple[Path, Path]:
        return folder / f"{self.name}.tokens", folder / f"{self.name}.offsets"

    def sizes(self, dtype: np.dtype) -> tuple[int, int]:
        return self.num_tokens * dtype.itemsize, (self.num_documents + 1) * OFFSET.itemsize

    def open(self, folder: Path, dtype: np.dtype) -> tuple[CheckedArray, CheckedArray]:
        """Returns the tokens and the offsets."""
        tokens_path, offsets_path = self.paths(folder)
        return (
            CheckedArray(tokens_path, dtype, self.num_tokens, self.tokens_sha256),
            CheckedArray(offsets_path, OFFSET, self.num_documents + 1, self.offsets_sha256),
        )

    def documents(self, folder: Path, dtype: np.dtype) -> Iterator[np.ndarray]:
        tokens, offsets = self.open(folder, dtype)
        return (tokens.read(start, end) for start, end in pairwise(offsets.read(0, self.num_documents + 1).tolist()))


class ShardWriter:
    """Appends documents to a series of shards. It first verifies the `shards` of any earlier `sync`."""

    def __init__(self, folder: Path, prefix: str, dtype: np.dtype, shards: Sequence[Shard] = ()) -> None:
        self.folder = folder
        self.prefix = prefix
        self.dtype = dtype
        self.shards = [replace(shard) for shard in shards]
        self._files: list[tuple[BinaryIO, Any]] = []  # the open shard's tokens and offsets, each with its running hash
        for shard in self.shards:
            for path, size in zip(shard.paths(folder), shard.sizes(dtype)):
                if path.is_file() and path.stat().st_size > size:
                    os.truncate(path, size)
            for array in shard.open(folder, dtype):
                array.verify()
        if self.shards and self.shards[-1].num_tokens < SHARD_TOKENS:
            self._open_files("ab+")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def add(self, document: np.ndarray) -> None:
        if not self._files:
            self.shards.append(Shard(f"{self.prefix}-{len(self.shards):05d}"))
            self._open_files("wb+")
            self._write(b"", offset=0)
        shard = self.shards[-1]
        shard.num_tokens += len(document)
        shard.num_documents += 1
        self._write(document.astype(self.dtype, copy=False).data, shard.num_tokens)
        if shard.num_tokens >= SHARD_TOKENS:
            self.seal()

    def sync(self) -> None:
        """Flushes the open shard to disk, and records the checksums of what it holds so far."""
        for file, _ in self._files:
            file.flush()
            os.fsync(file.fileno())
        if self._files:
            shard = self.shards[-1]
            shard.tokens_sha256, shard.offsets_sha256 = (hashed.hexdigest() for _, hashed in self._files)

    def seal(self) -> list[Shard]:
        """Finishes the open shard, if there is one, and returns all the shards."""
        if self._files:
            self.sync()
            self._close()
            for array in self.shards[-1].open(self.folder, self.dtype):
                array.write_table(table_beside(array.path))
        return self.shards

    def _open_files(self, mode: Literal["wb+", "ab+"]) -> None:
        for path in self.shards[-1].paths(self.folder):
            file = path.open(mode)
            file.seek(0)
            self._files.append((file, hashlib.file_digest(file, "sha256")))

    def _write(self, tokens: bytes | memoryview, offset: int) -> None:
        for (file, hashed), data in zip(self._files, (tokens, offset.to_bytes(OFFSET.itemsize, "little"))):
            file.write(data)
            hashed.update(data)

    def _close(self) -> None:
        with ExitStack() as stack:  # This closes both files, even if closing the first fails on a full disk.
            while self._files:
                stack.push(self._files.pop()[0])


def is_prepared(folder: Path) -> bool:
    """Tells whether the folder comes from `prepare`, be it finished, unfinished or damaged."""
    if os.path.isfile(folder / PROGRESS) or (os.path.isdir(folder) and any(folder.glob("train-*.offsets"))):
        return True
    if not os.path.isfile(folder / MANIFEST):
        return False
    with reading(folder / MANIFEST) as file:
        return f'"{FORMAT}"'.encode() in file.read(1 << 12)  # another program's manifest.json may be huge


def digest(value: Any) -> str:
    """Returns the SHA-256 of a JSON value, however its keys are ordered."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_record(path: Path, fields: dict[str, Any]) -> None:
    """Writes a versioned, checksummed JSON file atomically."""
    record = {"format": FORMAT, "version": CHAT_VERSION if "chat" in fields else VERSION, **fields}
    write_text(path, json.dumps(record | {"sha256": digest(record)}, indent=1))


def read_record(path: Path) -> dict[str, Any]:
    """Returns the fields that `write_record` wrote, after checking their version and checksum."""
    error = damaged(path, "is damaged or was edited")
    with reading(path) as file:
        try:
            record = json.load(file)
        except (ValueError, RecursionError):
            raise error from None
    if not isinstance(record, dict) or record.get("format") != FORMAT or not isinstance(record.get("version"), int):
        raise error
    if record["version"] > CHAT_VERSION:
        raise DataError(
            f"{path} has format version {record['version']}; this tnl reads up to {CHAT_VERSION}. Upgrade tnl."
        )
    if record.pop("sha256", None) != digest(record):
        raise error
    return record
