"""Opens a file and decompresses it."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import DataError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
CORRUPT = (EOFError, zlib.error, lzma.LZMAError)  # the decompressors raise these for damaged data, as well as OSError
ZSTD_STEP = 1 << 11  # Reads are small, because the data may expand 30,000-fold.


def format_suffix(path: Path) -> str:
    """Returns the suffix that names the format, such as `.csv` of `a.CSV.gz`."""
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = Path(path.stem)
    return path.suffix.lower()


@contextmanager
def open_unpacked(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file's contents. Its first bytes choose the decompressor, since downloads often have a wrong suffix."""
    with path.open("rb") as file:
        openers = [opener for magic, opener in DECOMPRESSORS.items() if re.match(magic, file.peek())]
        with openers[0](file) if openers else file as unpacked:
            yield unpacked


class _ZstdReader(io.RawIOBase):
    """Decompresses zstd frames. zstandard's own reader accepts a truncated file, and pyarrow's refuses `--long`."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._chunks = _zstd_chunks(file)
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._chunk.readinto(buffer)):
            if (chunk := next(self._chunks, None)) is None:
                break
            self._chunk = io.BytesIO(chunk)
        return count


def _zstd_chunks(file: io.BufferedReader) -> Iterator[bytes]:
    try:
        import zstandard  # A late import lets other formats work without this package.
    except ImportError:
        raise DataError(f"{file.name} is compressed with zstd. Run `pip install zstandard`, or unpack it.") from None

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = None
    try:
        for data in iter(partial(file.read, ZSTD_STEP), b""):
            while data := (data if frame else data.lstrip(b"\0")):  # zeros may pad between frames
                frame = frame or decompressor.decompressobj()
                yield frame.decompress(data)
                data = frame.unused_data
                if frame.eof:
                    frame = None
    except zstandard.ZstdError as error:
        raise OSError(str(error)) from error
    if frame:
        raise EOFError("the compressed data ends early")


DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {  # by a pattern for the file's first bytes
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: io.BufferedReader(_ZstdReader(file)),
}
