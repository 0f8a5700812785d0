"""Reads the token files of Megatron, nanoGPT, llm.c, datatrove, Dolma and NumPy, in blocks of whole documents."""

import csv
import gzip
import math
import struct
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import one_line
from ..errors import DataError
from .compression import CORRUPT
from .not_text import refuse_posing_as_text
from .side_files import TokenFile, check_description
from .token_ids import Ids, with_columns

BLOCK_TOKENS = 1 << 20
LONGEST_DOCUMENT = 1 << 27
INDEX_DOCUMENTS = 1 << 14  # An index is read this many entries at a time.

MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, number of sequences, number of document edges
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LLMC_HEADER = struct.Struct("<iii1012x")  # magic, version, number of tokens
LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # The keys are magic and version.
LLMC_MAGICS = range(20240101, 20250101)  # llm.c's models, tokenizers and evaluation sets also start with a date.


class TokenSettings(NamedTuple):
    """What a file of ids may not say about itself."""

    dtype: str | None  # uint16 or uint32
    tokenizer: Callable[[], Any]  # This is a function, because a tokenizer takes seconds to load.


class Separators(NamedTuple):
    """The ids that programs put between documents. Each occurs in no text."""

    end: int
    start: int | None
    padding: int | None

    @classmethod
    def of(cls, tokenizer: Any) -> "Separators":
        start = next(iter(tokenizer.encode("")), None) if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        others = (None if id_ == tokenizer.unk_token_id else id_ for id_ in (start, tokenizer.pad_token_id))
        return cls(tokenizer.eos_token_id, *others)

    def among(self, values: np.ndarray) -> np.ndarray:
        return np.logical_or.reduce([values == id_ for id_ in set(self) - {None}])


class _Array(NamedTuple):
    """Numbers in a file. They are read in slices and not mapped, so memory does not grow with the file."""

    path: Path
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, start: int, end: int) -> np.ndarray:
        if not 0 <= start <= end <= self.size:
            raise DataError(f"{self.path} is cut short, or its index is damaged. Copy both again.")
        return np.fromfile(self.path, self.dtype, end - start, offset=self.offset + start * self.dtype.itemsize)


def read_token_file(file: TokenFile, settings: TokenSettings) -> Iterator[Ids]:
    try:
        refuse_posing_as_text(file.path)
        tokens, ends = _open_tokens(file, settings)
        for path in file.descriptions:
            check_description(path, settings.tokenizer(), tokens.dtype.name)
        columns = {name: _open_column(path, tokens) for name, path in file.columns.items()}
        has_rows = len(tokens.shape) == 2
        is_flat = not (has_rows or file.index_path)
        done = 0
        for batch in ends:
            for block in np.split(batch, np.flatnonzero(np.diff(batch // BLOCK_TOKENS)) + 1):
                end = int(block[-1])
                if (np.diff(block, prepend=done) < 0).any():
                    raise DataError(f"{file.index_path} is damaged. Copy it again.")
                ids = Ids(tokens.read(done, end), block - done, str(file.path), has_rows, None, is_flat)
                yield with_columns(ids, {name: (array.read(done, end), ids.ends) for name, array in columns.items()})
                done = end
        if done != tokens.size:
            raise DataError(
                f"{file.path} is longer than {file.index_path} says. Copy both again, from the same data set."
            )
    except (OSError, *CORRUPT) as error:
        raise DataError(f"Cannot read {file.path}: {error}. Check that it is readable, or copy it again.") from error


def _open_tokens(file: TokenFile, settings: TokenSettings) -> tuple[_Array, Iterator[np.ndarray]]:
    """Returns the ids, and batches of the positions at which documents end."""
    if file.index_path and file.index_path.suffix == ".idx":
        return _open_megatron(file.path, file.index_path)
    if file.index_path and file.index_path.suffix == ".index":
        index = _raw(file.index_path, "<u8")
        total = int(index.read(index.size - 1, index.size)[0]) if index.size else 0
        batches = (index.read(*span).astype(np.int64) for span in _spans(index.size, INDEX_DOCUMENTS))
        return _raw(file.path, "<u4" if file.path.stat().st_size == 4 * total else "<u2"), batches
    tokens = _with_header(file.path) or _without_header(file.path, settings.dtype)
    if tokens.dtype.kind not in "iu":
        raise DataError(f"{file.path} holds {tokens.dtype}. Save the ids as integers.")
    if file.index_path:
        return tokens, _dolma_ends(file.index_path)
    if len(tokens.shape) == 2:
        rows, length = tokens.shape
        return tokens, (np.arange(first + 1, last + 1) * length for first, last in _spans(rows, INDEX_DOCUMENTS))
    return tokens, _separated_ends(tokens, settings.tokenizer(), has_columns=bool(file.columns))


def _with_header(path: Path) -> _Array | None:
    with path.open("rb") as file:
        head = file.read(LLMC_HEADER.size).ljust(LLMC_HEADER.size)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise DataError(f"Cannot read {path}: {one_line(error)}. Save it as one array of integers.") from error
        if array.ndim not in (1, 2) or not array.flags.c_contiguous:
            raise DataError(f"{path} has the shape {array.shape}. Save it with one or two dimensions, in C order.")
        return _holding(_Array(path, array.dtype, array.offset, array.shape))
    magic, version, count = LLMC_HEADER.unpack(head)
    if dtype := LLMC_DTYPES.get((magic, version)):
        return _holding(_Array(path, np.dtype(dtype), LLMC_HEADER.size, (count,)))
    if (magic in LLMC_MAGICS and not any(head[256:])) or head.startswith(b"LITPKDS"):
        raise DataError(f"{path} has a header that tnl does not read. Leave it out, or save its ids as a .npy.")
    return None


def _without_header(path: Path, dtype: str | None) -> _Array:
    if dtype is None:
        raise DataError(
            f"{path} has no header, so nothing says how wide its ids are. Run `tnl prepare` on it with "
            "token_dtype=uint16, as nanoGPT writes them, or token_dtype=uint32. Megatron's has an .idx beside it."
        )
    tokens = _raw(path, dtype)
    if dtype == "uint16" and tokens.size >= 32 and tokens.read(0, min(tokens.size, 512))[1::2].max() < 4:
        raise DataError(f"Every second id of {path} is nearly 0, as if they were wider. Set token_dtype=uint32.")
    return tokens


def _raw(path: Path, dtype: str) -> _Array:
    count, rest = divmod(path.stat().st_size, np.dtype(dtype).itemsize)
    if rest:
        raise DataError(f"{path} is cut short, or holds no {np.dtype(dtype)}. Copy it again, or check any token_dtype.")
    return _Array(path, np.dtype(dtype), 0, (count,))


def _holding(array: _Array) -> _Array:
    """Checks that the file ends where its header says."""
    if extra := array.path.stat().st_size - array.offset - array.size * array.dtype.itemsize:
        raise DataError(
            f"{array.path} is {'longer than its header says' if extra > 0 else 'cut short'}. Copy it again."
        )
    return array


def _open_column(path: Path, tokens: _Array) -> _Array:
    """Opens a mask. Without a header, as OLMo and datatrove write it, its size gives the width of its values."""
    width = path.stat().st_size // max(tokens.size, 1)
    column = _with_header(path) or _raw(path, f"<i{width}" if width in (2, 4, 8) else "u1")
    if column.size != tokens.size:
        raise DataError(
            f"{path} has {column.size:,} values for the {tokens.size:,} ids of {tokens.path}. "
            "Store a mask with one value for each id, or move it to another folder if it does not matter."
        )
    return column


def _separated_ends(tokens: _Array, tokenizer: Any, has_columns: bool) -> Iterator[np.ndarray]:
    """Finds the documents of a file that has no index."""
    separators = Separators.of(tokenizer)
    # A conversation with a mask may have an end token after each turn, but it has only one start token.
    by_start = has_columns and separators.start != separators.end and separators.start in tokens.read(0, 1).tolist()
    done = 0
    for first, last in _spans(tokens.size, BLOCK_TOKENS):
        block = tokens.read(first, last)
        ends = np.flatnonzero(block == separators.start) if by_start else np.flatnonzero(separators.among(block)) + 1
        if len(ends):
            yield first + ends
            done = first + int(ends[-1])
        elif not first:
            _refuse_other_separator(block, tokenizer, tokens.path)
        if last - done > LONGEST_DOCUMENT:
            raise DataError(
                f"{tokens.path} has {LONGEST_DOCUMENT:,} ids without the end-of-text token, {separators.end}. "
                "Set tokenizer to the one that wrote it, or end_token to what separates its documents."
            )
    if done < tokens.size:
        yield np.array([tokens.size])


def _refuse_other_separator(block: np.ndarray, tokenizer: Any, path: Path) -> None:
    for id_, token in tokenizer.added_tokens_decoder.items():
        if token.special and id_ != tokenizer.unk_token_id and (block == id_).sum() > 1:
            raise DataError(
                f"{path} has {token.content} but no {tokenizer.eos_token}, so it would become one document. "
                f"Set end_token='{token.content}' if that token separates its documents."
            )


def _dolma_ends(index: Path) -> Iterator[np.ndarray]:
    """Reads a CSV without a header, in which each row starts with a document's first and last position."""
    with gzip.open(index, "rt", errors="replace", newline="") as file:
        rows = filter(None, csv.reader(file))
        while batch := list(islice(rows, INDEX_DOCUMENTS)):
            if not all(len(row) > 1 and row[0].isdecimal() and row[1].isdecimal() for row in batch):
                raise DataError(f"{index} is not Dolma's index of documents. Move it to another folder.")
            yield np.array([int(row[1]) for row in batch])


def _open_megatron(path: Path, index: Path) -> tuple[_Array, Iterator[np.ndarray]]:
    """Reads an index, which lists each sequence's length and byte offset, and then each document's first sequence."""
    with index.open("rb") as file:
        head = file.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size)
    magic, version, code, sequences, num_edges = MEGATRON_HEADER.unpack(head)
    if magic != MEGATRON_MAGIC or version != 1 or code not in MEGATRON_DTYPES:
        raise DataError(f"{index} is not Megatron's index of token ids, in version 1. Leave it out.")
    lengths = _Array(index, np.dtype("<i4"), MEGATRON_HEADER.size, (sequences,))
    offsets = _Array(index, np.dtype("<i8"), lengths.offset + 4 * sequences, (sequences,))
    edges = _Array(index, np.dtype("<i8"), offsets.offset + 8 * sequences, (num_edges,))
    if index.stat().st_size < edges.offset + 8 * num_edges:
        raise DataError(f"{index} is cut short. Copy it again.")
    tokens = _raw(path, MEGATRON_DTYPES[code])

    def ends() -> Iterator[np.ndarray]:
        done = 0
        for first, last in _spans(num_edges - 1, INDEX_DOCUMENTS):
            starts = edges.read(first, last + 1)
            span = int(starts[0]), int(starts[-1])
            positions = done + np.cumsum(np.append(0, lengths.read(*span)), dtype=np.int64)
            if (np.diff(starts) < 0).any() or (offsets.read(*span) != positions[:-1] * tokens.dtype.itemsize).any():
                raise DataError(f"{index} is damaged. Copy it again.")
            yield positions[starts[1:] - starts[0]]
            done = int(positions[-1])

    return tokens, ends()


def _spans(count: int, size: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + size, count)) for first in range(0, count, size))
