"""Chooses a file's reader by its suffix."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..errors import DataError
from .columnar import read_columnar
from .compression import CORRUPT, format_suffix
from .delimited import read_delimited
from .json_files import read_json
from .not_text import refuse_posing_as_text
from .records import Record
from .text_files import read_text

log = logging.getLogger(__name__)

PEEKED_RECORDS = 1000
TABLE_READERS: dict[str, Callable[[Path, str | None], Iterator[Record]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": read_columnar,
    ".arrow": read_columnar,
    ".feather": read_columnar,
}


def read_file(path: Path, text_column: str | None) -> Iterator[Record]:
    """Yields a file's records. A file whose suffix names no table format is one plain document."""
    read = TABLE_READERS.get(format_suffix(path), _read_plain)
    try:
        refuse_posing_as_text(path)
        texts = read(path, text_column)
        if (first := next(texts, None)) is None:
            log.warning("%s holds no documents", path)
            return
        yield first
        yield from texts
    except UnicodeError as error:
        raise DataError(f"{path} is not valid Unicode ({error}). Save it as UTF-8.") from error
    except (OSError, *CORRUPT) as error:
        raise DataError(
            f"Cannot read {path}: {error}. Check that it is readable and that its suffix is right, or copy it again."
        ) from error


def kind_in_file(path: Path, text_column: str | None) -> type | None:
    """Returns the type of a file's first records, or None if they are empty or faulty. Reading reports the fault."""
    read = TABLE_READERS.get(format_suffix(path))
    if read not in (read_json, read_columnar):
        return str
    with suppress(DataError, UnicodeError, OSError, *CORRUPT):
        return next((type(record) for record in islice(read(path, text_column), PEEKED_RECORDS) if record), None)
    return None


def _read_plain(path: Path, _: str | None) -> Iterator[str]:
    text = read_text(path)
    if re.match(r'\s*\{ *".*\}\s*\n\s*\{ *"', text):
        raise DataError(f"{path} looks like JSON Lines, but its suffix would make it one document. Name it .jsonl.")
    yield text
