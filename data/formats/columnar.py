"""Reads Parquet and Arrow files, converting only the columns that are needed."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import one_line
from ..errors import DataError
from .compression import format_suffix
from .conversations import SIDE_COLUMNS, conversation_columns
from .records import Record, find_any_column, matching_columns, record_in
from .token_ids import Column, Ids, matters_to_ids, with_columns

BATCH_ROWS = 64  # Batches are small, since a row may be a book.
ARROW_FILE = b"ARROW1"  # This starts a random-access Arrow file, but not the stream that `datasets` saves.


def read_columnar(path: Path, text_column: str | None) -> Iterator[Record]:
    import pyarrow as pa

    read_column = _parquet_column if format_suffix(path) == ".parquet" else _arrow_column
    try:
        with pa.OSFile(os.fsencode(path)) as file:
            rows = 0
            for name, batch in read_column(file, text_column, str(path)):
                if _is_list_of(batch[name].type, pa.types.is_integer):
                    yield _as_ids(batch, name, f"{path}, rows {rows + 1} to {rows + len(batch)}")
                else:
                    for number, row in enumerate(batch.to_pylist(), rows + 1):
                        yield record_in(row, name, text_column, f"{path}, row {number}", is_arrow=True)
                rows += len(batch)
    except pa.ArrowException as error:
        raise DataError(
            f"Cannot read {path}: {one_line(error)}. Copy it again, or unpack it if it is compressed."
        ) from error


def _is_list_of(kind: Any, is_item: Callable[[Any], bool]) -> bool:
    return hasattr(kind, "field") and hasattr(kind, "value_type") and is_item(kind.value_type)


def _as_ids(batch: Any, column: str, place: str) -> Ids:
    """Converts a batch of rows at once, without a Python object for each id."""
    columns = {name: _flattened(batch[name]) for name in batch.schema.names}
    if (ids := columns.pop(column)) is None:
        raise DataError(f"{place}: there is a null among the ids. Remove it.")
    return with_columns(Ids(*ids, place, may_be_padded=True), columns)


def _flattened(lists: Any) -> Column | None:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not _is_list_of(lists.type, pa.types.is_primitive) or (values := pc.list_flatten(lists)).null_count:
        return None
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return values.to_numpy(zero_copy_only=False), np.cumsum(lengths, dtype=np.int64)


def _wanted_columns(schema: Any, text_column: str | None, place: str) -> list[str]:
    """Returns the column of the records, followed by the others that token ids or a conversation need."""
    import pyarrow as pa

    column = find_any_column(schema.names, text_column, place)
    if _is_list_of(schema.field(column).type, pa.types.is_integer):
        beside = (field.name for field in schema if matters_to_ids(field.name, pa.types.is_nested(field.type)))
        return list(dict.fromkeys([column, *beside]))
    if matching_columns([column], text_column) and not pa.types.is_nested(schema.field(column).type):
        return [column]
    others = (name for name in (*conversation_columns(schema.names), *SIDE_COLUMNS) if name in schema.names)
    return list(dict.fromkeys([column, *others]))


def _parquet_column(file: Any, text_column: str | None, place: str) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    columns = _wanted_columns(table.schema_arrow, text_column, place)
    for batch in table.iter_batches(batch_size=BATCH_ROWS, columns=columns, use_threads=False):
        yield columns[0], batch


def _arrow_column(file: Any, text_column: str | None, place: str) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa

    is_file = file.read(len(ARROW_FILE)) == ARROW_FILE
    file.seek(0)
    table = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
    columns = _wanted_columns(table.schema, text_column, place)
    for batch in map(table.get_batch, range(table.num_record_batches)) if is_file else table:
        for start in range(0, len(batch), BATCH_ROWS):
            yield columns[0], batch.select(columns).slice(start, BATCH_ROWS)
