"""One file -> its documents. A null text comes out as an empty one, for the caller to skip and count."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any


from .errors import DataError

MAX_DOCUMENT_CHARS = 1 << 27
TEXT_COLUMNS = ("content", "contents", "raw_content", "body", "document", "article", "story", "code")  # after "text"
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # begins with UTF-16's mark, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

Lines = Iterator[tuple[int, str]]


def read_file(path: Path, text_column: str | None) -> Iterator[str]:
    """Read a file as its suffix says. With a suffix that names no table format, it is one plain document."""
    try:
        yield from TABLE_READERS.get(format_suffix(path), _read_text)(path, text_column)
    except UnicodeError as error:
        raise DataError(f"{path} is not valid Unicode ({error}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"Cannot read {path}: {error}. Check that it is readable, or copy it again.") from error


def format_suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


def read_records(records: Iterable[tuple[str, Any]], text_column: str | None) -> Iterator[str]:
    """The texts of (place, record) pairs. A record is a string or a mapping; the first mapping fixes the column."""
    column = None
    for place, record in records:
        if isinstance(record, dict):
            if column not in record:
                column = _find_column(list(record), column or text_column, place)
            record = record[column]
        yield _checked(record, place)


def _find_column(names: list[str], wanted: str | None, place: str) -> str:
    for candidates in [[wanted.strip().casefold()]] if wanted else [["text"], TEXT_COLUMNS]:
        matches = [name for name in names if name.strip().casefold() in candidates]
        if exact := [name for name in matches if name == (wanted or "text")]:
            matches = exact
        if len(matches) > 1:
            raise DataError(f"{place}: any of {matches} could be the text. Set data.text_column to a unique name.")
        if matches:
            return matches[0]
    raise DataError(
        f"{place}: no column {wanted or 'text'!r} among {[name[:40] for name in names[:20]]}. "
        "Set data.text_column to the column of the text. Every record needs it, and a table's first row must name it."
    )


def _checked(text: Any, place: str) -> str:
    if text is None or (isinstance(text, float) and math.isnan(text)):
        return ""
    if not isinstance(text, str):
        raise DataError(
            f"{place}: expected a text, found the {type(text).__name__} {repr(text)[:60]}. "
            "Store each document as one string, or set data.text_column to a column of strings."
        )
    if len(text) > MAX_DOCUMENT_CHARS:
        raise _too_long(place)
    if _broken_at(text) is not None:
        raise DataError(f"{place}: the text has half of a surrogate pair, such as \\ud83d. Repair or remove it.")
    return text


def _broken_at(text: str) -> int | None:
    """The index of the first lone surrogate, which is also what an undecodable byte has become."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _too_long(place: str) -> DataError:
    return DataError(
        f"{place}: over the limit of {MAX_DOCUMENT_CHARS:,} characters for one document, line or JSON array. "
        "Split it into several files, or write it as JSON Lines with one document on each line."
    )


class _ZstdReader(io.RawIOBase):
    """Reads all frames of a zstd file. zstandard's own reader takes a truncated file for a complete one."""

    def __init__(self, file: io.BufferedReader) -> None:
        import zstandard  # here, so that an environment without it still reads every other format

        self._file, self._pending, self._output = file, b"", memoryview(b"")
        self._corrupt = zstandard.ZstdError
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            data, self._pending = self._pending or self._file.read(1 << 13), b""
            if not data:
                if self._frame is not None:
                    raise EOFError("the compressed data ends early")
                return 0
            self._frame = self._frame or self._decompressor.decompressobj()
            try:
                self._output = memoryview(self._frame.decompress(data))
            except self._corrupt as error:
                raise OSError(str(error)) from error
            if self._frame.eof:
                self._pending, self._frame = self._frame.unused_data, None
        count = min(len(buffer), len(self._output))
        buffer[:count], self._output = self._output[:count], self._output[count:]
        return count


DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {  # by a pattern for the file's first bytes
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: io.BufferedReader(_ZstdReader(file)),
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


@contextmanager
def _open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open a file without its compression and byte-order mark, and with every line ending read as a newline."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        head = file.peek(10)
        for magic, decompress in DECOMPRESSORS.items():
            if re.match(magic, head):
                file = stack.enter_context(decompress(file))
        encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if file.peek(4).startswith(mark)), "utf-8-sig")
        yield stack.enter_context(io.TextIOWrapper(file, encoding, errors="surrogateescape"))


def _decoded(text: str, path: Path, first_line: int) -> str:
    if len(text) > MAX_DOCUMENT_CHARS:
        raise _too_long(f"{path}, line {first_line}")
    index = text.index("\0") if "\0" in text else _broken_at(text)
    if index is not None:
        line = first_line + text.count("\n", 0, index)
        raise DataError(
            f"{path}, line {line}: the byte {ord(text[index]) & 255:#04x} is not UTF-8 text. If this is a text file, "
            "save it as UTF-8 (for example, iconv -f cp1252 -t utf-8); if not, leave it out."
        )
    return text


def _lines(path: Path) -> Lines:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_CHARS + 1), ""), 1):
            yield number, _decoded(line, path, number).lstrip("\ufeff")  # files joined by `cat` keep their marks


def _next_filled(lines: Lines) -> tuple[int, str]:
    return next(((number, line) for number, line in lines if line.strip()), (0, ""))


def _read_text(path: Path, _: str | None) -> Iterator[str]:
    with _open_text(path) as file:
        text = _decoded(file.read(MAX_DOCUMENT_CHARS + 1), path, 1)
    yield text


def _read_json(path: Path, text_column: str | None) -> Iterator[str]:
    return read_records(_json_records(path), text_column)


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """JSON Lines, or one array or indented object. Both come under either suffix, so the first line decides."""
    lines = _lines(path)
    start, first = _next_filled(lines)
    if first.lstrip().startswith("[") or first.strip() == "{":
        whole = io.StringIO()
        for _, line in chain([(start, first)], lines):
            whole.write(line)
            if whole.tell() > MAX_DOCUMENT_CHARS:
                raise _too_long(f"{path}, line {start}")
        value = _parse_json(whole.getvalue(), path, start)
        for index, record in enumerate(value if isinstance(value, list) else [value], 1):
            yield f"{path}, item {index}", record
    else:
        for number, line in chain([(start, first)], lines):
            if line := line.strip():
                yield f"{path}, line {number}", _parse_json(line, path, number)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, reason = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise DataError(
            f"{path}, line {line}: not valid JSON ({reason}). Repair or remove the line: "
            'the file must hold one {"text": "..."} on each line, or one array of them.'
        ) from None


def _read_csv(path: Path, text_column: str | None) -> Iterator[str]:
    lines = _lines(path)
    start, first = _next_filled(lines)
    delimiters = "\t,;|" if format_suffix(path) == ".tsv" else ",;\t|"
    if hint := re.fullmatch(r"sep=(.)\n", first):  # Excel's way to name the delimiter
        delimiters, (start, first) = hint[1], _next_filled(lines)
    if not first:
        return
    bare = re.sub(r'"[^"]*"', "", first)
    delimiter = max(delimiters, key=bare.count)
    padded = 0 < bare.count(delimiter) == bare.count(delimiter + " ")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARS))
    rest = (line for _, line in lines)
    rows = csv.reader(chain([first], rest), delimiter=delimiter, skipinitialspace=padded, strict=True)
    place = f"{path}, line {start}"
    fix = 'Put double quotes round a text that holds the delimiter, a line break or a quote, and write its " as "".'
    try:
        header = next(rows)
        column = header.index(_find_column(header, text_column, place))
        while True:
            place = f"{path}, line {start + rows.line_num}"
            if (row := next(rows, None)) is None:
                return
            if not "".join(row).strip() or (row == header and len(row) > 1):  # joined files repeat their header
                yield from [""] if row and row != header else []
            elif len(row) != len(header):
                raise DataError(f"{place}: {len(row)} fields, but the header has {len(header)}. {fix}")
            else:
                yield row[column]
    except csv.Error as error:
        raise DataError(f"{place}: {error}. {fix}") from None


def _read_columnar(path: Path, text_column: str | None) -> Iterator[str]:
    """Parquet, and Arrow as a file or as the stream that `datasets` saves. Only the text column is converted."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(str(path)) as file:
            magic = file.read_at(6, 0)
            file.seek(0)
            if format_suffix(path) == ".parquet":
                table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                column = _find_column(table.schema_arrow.names, text_column, str(path))
                batches = table.iter_batches(batch_size=64, columns=[column], use_threads=False)
            else:
                is_file = magic == b"ARROW1"
                table = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
                column = _find_column(table.schema.names, text_column, str(path))
                batches = map(table.get_batch, range(table.num_record_batches)) if is_file else table
            for row, text in enumerate(chain.from_iterable(batch[column].to_pylist() for batch in batches), 1):
                yield _checked(text, f"{path}, row {row}")
    except pa.ArrowException as error:
        raise DataError(f"Cannot read {path}: {error}. Copy it again, or unpack it if it is compressed.") from error


TABLE_READERS: dict[str, Callable[[Path, str | None], Iterator[str]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".csv", ".tsv"), _read_csv),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), _read_columnar),
}
