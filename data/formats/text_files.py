"""Decodes a file into checked Unicode, whatever its compression, byte-order mark and line endings."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..errors import DataError
from .compression import open_unpacked
from .not_text import bad_byte

MAX_DOCUMENT_CHARS = 1 << 27
MAX_BLANK_LINES = 1 << 21  # A few kilobytes can unpack to a billion blank lines, which take minutes to read.
BLANKS_PER_LINE = 100  # Each line with text raises the limit on blank lines by this many.
READ_BYTES = 1 << 18  # Reads are large, since each one then waits for the GIL behind the tokenising threads.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # This begins with UTF-16's mark, so it is tried first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

Lines = Iterator[tuple[int, str]]


def read_text(path: Path) -> str:
    with _open_text(path) as file:
        return _decoded(file.read(MAX_DOCUMENT_CHARS + 1), path, 1)


def read_lines(path: Path) -> Lines:
    """Yields each line with its number."""
    blanks_left = MAX_BLANK_LINES
    with _open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_DOCUMENT_CHARS + 1), ""), 1):
            blanks_left += -1 if line.isspace() else BLANKS_PER_LINE
            if blanks_left < 0:
                raise DataError(
                    f"{path}, line {number}: over the limit of {MAX_BLANK_LINES:,} blank lines. "
                    "Check that this is the right file, and remove them."
                )
            if line != "\n":
                line = _decoded(line, path, number).lstrip("\ufeff")  # files joined by `cat` keep their marks
            yield number, line


def next_filled(lines: Lines) -> tuple[int, str]:
    """Returns the next line that is not blank with its number, or an empty line at the end of the file."""
    return next(((number, line) for number, line in lines if line.strip()), (0, ""))


def check_length(length: int, place: str) -> None:
    if length > MAX_DOCUMENT_CHARS:
        raise DataError(
            f"{place}: over the limit of {MAX_DOCUMENT_CHARS:,} characters for one document, line or JSON array. "
            "Split it into several files, or write it as JSON Lines with one document on each line."
        )


def check_text(text: str, place: str) -> None:
    """Refuses a parsed text that is too long, or that a JSON escape has left with half of a surrogate pair."""
    check_length(len(text), place)
    if _broken_at(text) is not None:
        raise DataError(f"{place}: the text has half of a surrogate pair, such as \\ud83d. Repair or remove it.")


def _broken_at(text: str) -> int | None:
    """Returns the index of the first lone surrogate, which is also what an undecodable byte has become."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _decoded(text: str, path: Path, first_line: int) -> str:
    check_length(len(text), f"{path}, line {first_line}")
    index = text.index("\0") if "\0" in text else _broken_at(text)
    if index is not None:
        raise bad_byte(path, line=first_line + text.count("\n", 0, index), byte=ord(text[index]) & 0xFF)
    return text


@contextmanager
def _open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Opens a file as text, without its byte-order mark and with every line ending read as a newline."""
    with open_unpacked(path) as file:
        head = file.peek(4)
        encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), "utf-8-sig")
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            text._CHUNK_SIZE = READ_BYTES  # type: ignore[attr-defined]
            yield text
