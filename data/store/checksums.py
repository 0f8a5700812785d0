"""Reads shard files only after checking them, at a cost in proportion to what is read.

The manifest has one SHA-256 for each file, and no rank can afford to hash a terabyte. So each file also has a table
with a CRC-32 for each of its blocks, and a block is checked when it is first read. A table is derived from a file
that matched its SHA-256. The SHA-256 also decides whenever a block and the table disagree.
"""

import hashlib
import io
import logging
import mmap
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from ...common.files import replacing
from ...common.paths import user_path
from ..errors import DataError

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 16
CRC = np.dtype("<u4")
MAPPED_FILES = 384  # Each mapped file holds a descriptor, and a process may have as few as 1,024.
SMALL_TABLE_BLOCKS = 256  # A table of this many blocks takes 1 KiB.
HASHING_THREADS = 8


class CheckedArray:
    """A memory-mapped file of `length` integers, which raises `DataError` instead of returning damaged values."""

    def __init__(self, path: Path, dtype: np.dtype, length: int, sha256: str) -> None:
        self.path = path
        self.dtype = dtype
        self._sha256 = sha256
        self._size = length * dtype.itemsize
        self._per_block = BLOCK_BYTES // dtype.itemsize
        self._num_blocks = -(-length // self._per_block)
        self._is_verified = False
        if (size := path.stat().st_size if os.path.isfile(path) else None) != self._size:
            raise damaged(path, "is missing" if size is None else f"has {size:,} bytes instead of {self._size:,}")

    def read(self, start: int, end: int) -> np.ndarray:
        if not self._is_verified:
            for block in range(start // self._per_block, (end - 1) // self._per_block + 1):
                self._check_block(block)
        return _mapped(self, self.path, self.dtype)[start:end]

    def search(self, values: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index and the value of the first entry at or above each of `values`, in an ascending array.

        Damage elsewhere cannot change the result of a binary search, so only the two entries around it are checked.
        """
        entries = _mapped(self, self.path, self.dtype)
        indices = np.minimum(entries.searchsorted(values), len(entries) - 1)
        if not self._is_verified:
            around = np.append(np.maximum(indices - 1, 0), indices)
            for block in set((around // self._per_block).tolist()):
                self._check_block(block)
        return indices, entries[indices]

    def verify(self) -> bytes:
        """Checks the whole file against its SHA-256, and returns its table of block checksums."""
        whole = hashlib.sha256()
        table = []
        with reading(self.path) as file:
            for block in iter(partial(file.read, BLOCK_BYTES), b""):
                whole.update(block)
                table.append(self._crc(block))
        if whole.hexdigest() != self._sha256:
            raise damaged(self.path, "does not match its checksum")
        self._is_verified = True
        return np.array(table, CRC).tobytes()

    def write_table(self, path: Path) -> None:
        table = self.verify()
        with replacing(path) as file:
            file.write(table)

    def find_table(self) -> Path | None:
        """Returns the table beside the file or, for a corpus that was prepared without tables, the one in the cache."""
        if self._is_table(beside := table_beside(self.path)):
            return beside
        return cached if self._is_table(cached := self._cached_table) else None

    def cache_table(self, wait: bool) -> None:
        """Writes the table into the cache, unless another process has done so or, without `wait`, is doing so."""
        self._cached_table.parent.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout), FileLock(self._cached_table.with_suffix(".lock"), timeout=-1 if wait else 0):
            if not self.find_table():
                self.write_table(self._cached_table)

    def _is_table(self, path: Path) -> bool:
        return os.path.isfile(path) and path.stat().st_size == self._num_blocks * CRC.itemsize

    @property
    def _cached_table(self) -> Path:
        return table_beside(cache_folder() / "checksums" / self._sha256)

    @cached_property
    def _table(self) -> Path | None:
        return self.find_table()

    @cached_property
    def _small_table(self) -> np.ndarray | None:
        """Holds a small table, such as that of a shard's offsets, in memory, where it displaces no mapped file."""
        if self._table is None or self._num_blocks > SMALL_TABLE_BLOCKS:
            return None
        with reading(self._table) as file:
            return np.frombuffer(file.read(), CRC)

    def _stored_crc(self, block: int) -> int | None:
        if self._table is None:
            return None
        table = _mapped(self, self._table, CRC) if self._small_table is None else self._small_table
        return int(table[block])

    @cached_property
    def _is_checked(self) -> bytearray:
        return bytearray(self._num_blocks)

    def _check_block(self, block: int) -> None:
        if self._is_checked[block] or self._is_verified:
            return
        data = _mapped(self, self.path, self.dtype)[block * self._per_block : (block + 1) * self._per_block].data
        if self._crc(data) != self._stored_crc(block):
            self.verify()  # This passes if only the table is missing or damaged.
        self._is_checked[block] = True

    def _crc(self, block: bytes | memoryview) -> int:
        """Seeds the checksum with the file's SHA-256, so that another file fails even beside its own table."""
        return zlib.crc32(block, int(self._sha256[:8], 16))


def ensure_tables(arrays: list[CheckedArray]) -> None:
    """Builds the missing tables. Processes that start together divide the files among them."""
    if missing := [array for array in arrays if not array.find_table()]:
        log.info("Verifying %s once, and keeping its block checksums in %s", missing[0].path.parent, cache_folder())
        try:
            with ThreadPoolExecutor(HASHING_THREADS) as pool:
                for wait in (False, True):
                    list(pool.map(partial(CheckedArray.cache_table, wait=wait), missing))
        except OSError as error:
            raise DataError(f"Cannot write to {cache_folder()}: {error}. Set TNL_CACHE to another folder.") from error


def table_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc32")


def cache_folder() -> Path:
    return user_path(os.environ.get("TNL_CACHE") or "~/.cache/tnl", "TNL_CACHE")


def damaged(path: Path, fault: str) -> DataError:
    return DataError(f"{path} {fault}. Copy the folder again, or delete it and prepare it again.")


def checksum(path: Path) -> str:
    with reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def reading(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file of a prepared folder, and reports a failure to read it as a `DataError`."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Make it readable, or copy the folder again.") from error


@lru_cache(MAPPED_FILES)
def _mapped(owner: CheckedArray, path: Path, dtype: np.dtype) -> np.ndarray:
    """Maps a file. The owner is part of the cache's key, since a corpus that is opened later may find another file."""
    with reading(path) as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)
