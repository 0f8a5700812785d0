"""Parquet and Arrow. Only the columns that are wanted are converted."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, one_line
from .compression import format_suffix
from .conversations import SIDE_COLUMNS, conversation_columns
from .records import Ids, Record, find_any_column, matching_columns, record_in

BATCH_ROWS = 64  # few, since a row may be a book
ARROW_FILE = b"ARROW1"  # how a file begins; the stream that `datasets` saves has no such mark


def read_columnar(path: Path, text_column: str | None) -> Iterator[Record]:
    import pyarrow as pa

    read_column = _parquet_column if format_suffix(path) == ".parquet" else _arrow_column
    try:
        with pa.OSFile(os.fsencode(path)) as file:
            rows = 0
            for name, batch in read_column(file, text_column, str(path)):
                if _holds_ids(chunk := batch[name]):
                    yield _as_ids(chunk, f"{path}, rows {rows + 1} to {rows + len(chunk)}")
                else:
                    for number, row in enumerate(batch.to_pylist(), rows + 1):
                        yield record_in(row, name, text_column, f"{path}, row {number}", is_arrow=True)
                rows += len(chunk)
    except pa.ArrowException as error:
        raise DataError(
            f"Cannot read {path}: {one_line(error)}. Copy it again, or unpack it if it is compressed."
        ) from error


def _holds_ids(chunk: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_nested(chunk.type) and pa.types.is_integer(getattr(chunk.type, "value_type", pa.null()))


def _as_ids(chunk: Any, place: str) -> Ids:
    """A chunk's rows at once, with no Python object for an id."""
    import pyarrow.compute as pc

    values = pc.list_flatten(chunk)
    if values.null_count:
        raise DataError(f"{place}: a null stands among the ids. Remove it.")
    lengths = pc.list_value_length(chunk).fill_null(0).to_numpy()
    return Ids(values.to_numpy(), np.cumsum(lengths, dtype=np.int64), place, may_be_padded=True)


def _wanted_columns(schema: Any, text_column: str | None, place: str) -> list[str]:
    """The column of the records, followed by the others that a conversation takes."""
    import pyarrow as pa

    column = find_any_column(schema.names, text_column, place)
    if matching_columns([column], text_column) and not pa.types.is_nested(schema.field(column).type):
        return [column]
    others = (name for name in (*conversation_columns(schema.names), *SIDE_COLUMNS) if name in schema.names)
    return list(dict.fromkeys([column, *others]))


def _parquet_column(file: Any, text_column: str | None, place: str) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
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
