"""Finding and checking what a record holds, whatever the format that it came from: a text, ids or a conversation."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..errors import DataError, MissingColumn
from .conversations import Conversation, conversation_columns, read_conversation, without_nulls
from .text_files import broken_at, check_length

TEXT_COLUMNS = ("content", "contents", "raw_content", "body", "document", "article", "story", "code")  # after "text"


class Ids(NamedTuple):
    """Documents that are tokenised already, end to end. An end-of-text token among the values also ends one."""

    values: np.ndarray
    ends: np.ndarray  # of each, among the values
    place: str  # the file and line, for an error
    may_be_padded: bool = False

    @classmethod
    def of_one_run(cls, values: np.ndarray, place: str, may_be_padded: bool = False) -> "Ids":
        return cls(values, np.array([len(values)]), place, may_be_padded)


Record = str | Ids | Conversation
R = TypeVar("R", bound=Record)
KIND_NAMES = {str: "text", Ids: "token ids", Conversation: "a conversation"}
# These are found without being named. As `text_column`, "messages" stands for any layout of conversations.
OTHER_COLUMNS: dict[str, type] = {"messages": Conversation, "conversations": Conversation, "input_ids": Ids}


def read_records(
    records: Iterable[tuple[str, Any]], text_column: str | None, is_arrow: bool = False
) -> Iterator[Record]:
    """The contents of (place, record) pairs. A record is a string or a mapping; the first mapping fixes the column."""
    column: str | None = None
    for place, record in records:
        if not isinstance(record, dict):
            yield as_text(record, place)
            continue
        if column is None or column not in record:
            column = find_any_column(list(record), column or text_column, place)
        yield record_in(record, column, text_column, place, is_arrow)


def record_in(row: dict[str, Any], column: str, text_column: str | None, place: str, is_arrow: bool = False) -> Record:
    """What a row holds in the column that `find_any_column` gave. A conversation also takes other columns."""
    value = row[column]
    is_named = bool(matching_columns([column], text_column))
    has_messages = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    if has_messages or not (is_named or column == "input_ids") or (column == "messages" and isinstance(value, list)):
        row = {name: without_nulls(cell) for name, cell in row.items()} if is_arrow else row
        return read_conversation(row, place, column if is_named else None) or ""
    return as_record(value, place, must_be_list=not is_named)


def expecting(kind: type[R], record: Record, source: str) -> R | None:
    """The record, which must be of that kind, or None if it is empty."""
    if isinstance(record, str) and (not record or record.isspace()):
        return None
    if not isinstance(record, kind):
        raise DataError(
            f"{source if isinstance(record, str) else record.place} holds {KIND_NAMES[type(record)]}, where "
            f"{KIND_NAMES[kind]} is expected. Give each kind a `tnl prepare` of its own. For a hub data set, "
            "also set text_column=messages or text_column=input_ids."
        )
    return record


def find_any_column(names: list[str], wanted: str | None, place: str) -> str:
    """As `find_column`, in a format that has lists. Where there is no text, conversations or ids will do."""
    if wanted is None and not matching_columns(names, None):
        wanted = next((name for name in (*OTHER_COLUMNS, *conversation_columns(names)) if name in names), None)
    elif wanted == "messages" and not matching_columns(names, wanted):
        wanted = next(iter(conversation_columns(names)), wanted)
    return find_column(names, wanted, place)


def matching_columns(names: list[str], wanted: str | None) -> list[str]:
    """The names that fit the text column best: the exact one, then any letter case, then the other usual names."""
    name = wanted or "text"
    exact = [found for found in names if found == name]
    alike = [found for found in names if _folded(found) == _folded(name)]
    usual = [] if wanted else [found for found in names if _folded(found) in TEXT_COLUMNS]
    return exact or alike or usual


def find_column(names: list[str], wanted: str | None, place: str) -> str:
    """The one name that is the text column. `place` is the file and line for an error."""
    matches = matching_columns(names, wanted)
    if len(matches) > 1:
        raise DataError(f"{place}: any of {matches} could be the text. Set data.text_column to a unique name.")
    if not matches:
        raise MissingColumn(
            f"{place}: no column {wanted or 'text'!r} among {[name[:40] for name in names[:20]]}. Set "
            "data.text_column to the column of the text. Every record needs it, and a table's first row must name it."
        )
    return matches[0]


def as_record(value: Any, place: str, must_be_list: bool = False) -> Record:
    """A cell's value, by its type."""
    items = set(map(type, value)) if isinstance(value, list) else None
    if items == {int}:
        ids = np.array(value)
        if ids.dtype.kind == "i":
            return Ids.of_one_run(ids, place, may_be_padded=True)
    if value == []:
        return ""
    if must_be_list and value is not None:
        raise DataError(f"{place}: expected a list of ids, found {repr(value)[:60]}. Store it as one.")
    return as_text(value, place)


def as_text(text: Any, place: str) -> str:
    """A cell's value as a document. A null comes out as an empty one, for the caller to skip and count."""
    if text is None or (isinstance(text, float) and math.isnan(text)):
        return ""
    if not isinstance(text, str):
        raise DataError(
            f"{place}: expected a text, found the {type(text).__name__} {repr(text)[:60]}. "
            "Store each document as one string, or set data.text_column to a column of strings."
        )
    check_length(len(text), place)
    if broken_at(text) is not None:
        raise DataError(f"{place}: the text has half of a surrogate pair, such as \\ud83d. Repair or remove it.")
    return text


def _folded(name: str) -> str:
    return name.strip().casefold()
