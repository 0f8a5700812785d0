"""Opens a file through the decompressor that its suffix names."""

import bz2
import gzip
import importlib
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CORRUPT = (EOFError, zlib.error, lzma.LZMAError)  # The decompressors raise these for damaged data, as well as OSError.
ZSTD_WINDOW_BITS = 31  # This admits the files of `zstd --long=31`.


@contextmanager
def _open_zstd(path: Path, mode: str) -> Iterator[Any]:
    zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    try:
        with zstd.open(path, mode, options={zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_BITS}) as file:
            yield file
    except zstd.ZstdError as error:
        raise OSError(str(error)) from error


DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def format_suffix(path: Path) -> str:
    """Returns the suffix that names the format, such as `.csv` of `a.CSV.gz`."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def open_unpacked(path: Path) -> Any:
    """Opens a file's decompressed bytes for a `with` block."""
    return DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb")
