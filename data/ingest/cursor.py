"""Tracks how far a source has been read, so that a later process can resume from there."""

import json
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from ..formats.records import Record, expecting
from ..formats.token_ids import Ids
from ..origins.sources import Part

R = TypeVar("R", bound=Record)


class Cursor(NamedTuple):
    """Names the last record that was read, with a checksum of its part up to there. Later records may change."""

    part: int = 0
    record: int = 0
    crc32: int = 0


class SourceChanged(Exception):
    """The records before the cursor are not the ones that were read."""


def records_after(parts: list[Part], start: Cursor, kind: type[R]) -> Iterator[tuple[Cursor, R | None]]:
    """Yields the records after `start`, each with its cursor, and None for an empty one.

    The earlier records of the same part are read again and compared with the cursor's checksum.
    """
    if start.record and start.part >= len(parts):
        raise SourceChanged
    for index in range(start.part, len(parts)):
        records = _numbered(parts[index], index)
        if index == start.part and start.record:
            reached = next((cursor for cursor, _ in records if cursor.record == start.record), None)
            if reached != start:
                raise SourceChanged
        yield from ((cursor, expecting(kind, record, parts[index].name)) for cursor, record in records)


def _numbered(part: Part, index: int) -> Iterator[tuple[Cursor, Record]]:
    crc32 = 0
    for number, record in enumerate(part.read(), 1):
        crc32 = zlib.crc32(b"\xff", crc32)  # no UTF-8 text holds this separator
        crc32 = zlib.crc32(_as_bytes(record), crc32)
        yield Cursor(index, number, crc32), record


def _as_bytes(record: Record) -> bytes:
    if isinstance(record, str):
        return record.encode()
    if isinstance(record, Ids):
        return b"".join(
            array.tobytes() for array in (record.values, record.ends, record.is_target) if array is not None
        )
    return json.dumps([record.messages, record.tools, dict(record.options)], default=str).encode()
