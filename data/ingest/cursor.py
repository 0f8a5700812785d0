"""How far a source has been read, so that a later process can go on from there."""

import json
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from ..formats.records import Ids, Record, expecting
from ..origins.sources import Part

R = TypeVar("R", bound=Record)


class Cursor(NamedTuple):
    """The last record that was read, and a checksum of its part's records so far. What follows is free to change."""

    part: int = 0
    record: int = 0
    crc32: int = 0


class SourceChanged(Exception):
    """The records before the cursor are not the ones that were read."""


def records_after(parts: list[Part], start: Cursor, kind: type[R]) -> Iterator[tuple[Cursor, R | None]]:
    """The records after `start`, each with its cursor, and None for an empty one.

    Those of its part before it are read again, to check them.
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


def _as_bytes(record: Record) -> bytes | memoryview:
    if isinstance(record, str):
        return record.encode()
    if isinstance(record, Ids):
        return record.values.data
    return json.dumps([record.messages, record.tools, dict(record.options)], default=str).encode()
