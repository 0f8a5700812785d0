"""Reads JSON Lines, and files of JSON values that span lines."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import DataError
from .records import Record, matching_columns, read_records
from .text_files import Lines, check_length, next_filled, read_lines

FILLED = re.compile(r"\S")


def read_json(path: Path, text_column: str | None) -> Iterator[Record]:
    return read_records(_records(path, text_column), text_column)


def _records(path: Path, text_column: str | None) -> Iterator[tuple[str, Any]]:
    """Yields each record with its place. Either suffix is used for every layout, so the first lines decide."""
    lines = read_lines(path)
    start, first = next_filled(lines)
    if not first:
        return
    if first.lstrip().startswith("[") or first.rstrip().endswith(("{", "[", ",")):
        values = _values(chain([(start, first)], lines), path, start)
        yield from _numbered(_rows_of(values[0], text_column) if len(values) == 1 else values, path)
        return

    value = _parse_line(first, path, start)
    if (rows := _rows_of(value, text_column)) != [value]:
        number, second = next_filled(lines)
        if not second:  # the file is one table, on one line
            yield from _numbered(rows, path)
            return
        lines = chain([(number, second)], lines)
    yield f"{path}, line {start}", value
    for number, line in lines:
        if line.strip():
            yield f"{path}, line {number}", _parse_line(line, path, number)


def _numbered(records: Iterable[Any], path: Path) -> Iterator[tuple[str, Any]]:
    return ((f"{path}, item {index}", record) for index, record in enumerate(records, 1))


def _parse_line(line: str, path: Path, number: int) -> Any:
    try:
        return json.loads(line.strip())
    except (ValueError, RecursionError) as error:
        raise _invalid(error, path, number) from None


def _values(lines: Lines, path: Path, start: int) -> list[Any]:
    """Parses one array or indented object, or several in a row, as `jq` prints them."""
    whole = io.StringIO()
    for _, line in lines:
        whole.write(line)
        check_length(whole.tell(), f"{path}, line {start}")
    text = whole.getvalue()
    whole.close()
    decoder = json.JSONDecoder()
    values = []
    end = 0
    while filled := FILLED.search(text, end):
        try:
            value, end = decoder.raw_decode(text, filled.start())
        except (ValueError, RecursionError) as error:
            raise _invalid(error, path, start) from None
        values.append(value)
    return values


def _rows_of(value: Any, text_column: str | None) -> list[Any]:
    """Returns an array's items, the rows of a table as pandas writes one, or else the value itself."""
    match value:
        case list():
            return value
        # This is pandas' orient="split".
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row)) for row in rows]
        case {"schema": dict(), "data": list(rows)}:  # This is orient="table".
            return rows
        case dict() if value and all(isinstance(inner, dict) for inner in value.values()):
            labels = next(iter(value.values())).keys()
            if matching_columns(list(labels), text_column):  # This is orient="index".
                return list(value.values())
            if all(column.keys() == labels for column in value.values()):  # This is orient="columns", the default.
                return [{name: column[label] for name, column in value.items()} for label in labels]
        case dict() if value and all(label.isdigit() for label in value):  # This is a pandas Series.
            return list(value.values())
    return [value]


def _invalid(error: Exception, path: Path, first_line: int) -> DataError:
    line = first_line + getattr(error, "lineno", 1) - 1
    return DataError(
        f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)}). Repair or remove the line: "
        'the file must hold one {"text": "..."} on each line, or one array of them.'
    )
