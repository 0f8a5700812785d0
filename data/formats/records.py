"""Finds and checks what a record of any format holds: a text, token ids or a conversation."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ..errors import DataError, MissingColumn
from .conversations import Conversation, conversation_columns, read_conversation, without_nulls
from .text_files import check_text
from .token_ids import LOSS_MASK, Ids, ids_in_row

# Without a column "text", the one with any of these names is used.
TEXT_COLUMNS = ("content", "contents", "raw_content", "body", "document", "article", "story", "code")

Record = str | Ids | Conversation
R = TypeVar("R", bound=Record)
KIND_NAMES = {str: "text", Ids: "token ids", Conversation: "a conversation"}
# These are found without being named. As `text_column`, "messages" stands for any layout of conversations.
OTHER_COLUMNS: dict[str, type] = {"messages": Conversation, "conversations": Conversation, "input_ids": Ids}


def read_records(
    records: Iterable[tuple[str, Any]], text_column: str | None, is_arrow: bool = False
) -> Iterator[Record]:
    """Yields the contents of (place, record) pairs. A record is a string or a dict, and the first fixes the column."""
    column: str | None = None
    for place, record in records:
        if not isinstance(record, dict):
            yield as_text(record, place)
            continue
        if column is None or column not in record:
            column = find_any_column(list(record), column or text_column, place)
        yield record_in(record, column, text_column, place, is_arrow)


def record_in(row: dict[str, Any], column: str, text_column: str | None, place: str, is_arrow: bool = False) -> Record:
    """Returns what a row holds in the column that `find_any_column` gave. A conversation also takes other columns."""
    value = row[column]
    is_named = bool(matching_columns([column], text_column))
    has_messages = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    if has_messages or not (is_named or column == "input_ids") or (column == "messages" and isinstance(value, list)):
        row = {name: without_nulls(cell) for name, cell in row.items()} if is_arrow else row
        return read_conversation(row, place, column if is_named else None) or ""
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        return ids_in_row(row, column, place) if value else ""
    if column == "input_ids" and value is not None:
        raise DataError(f"{place}: expected a list of ids, found {repr(value)[:60]}. Store it as one.")
    return as_text(value, place)


def expecting(kind: type[R], record: Record, source: str) -> R | None:
    """Returns the record after checking its kind, or None if it is empty."""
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
    """Finds the column in a format that has lists. Without a text column, it takes conversations or ids."""
    masks = [name for name in names if LOSS_MASK.fullmatch(name) and name != "label"]
    if wanted is None and "input_ids" in names and masks:
        if texts := matching_columns(names, None):
            raise DataError(
                f"{place} has both {texts[0]}, and input_ids with {masks[0]}. Set data.text_column=input_ids to train "
                f"on the ids with their mask, or data.text_column={texts[0]} to train on all of the text."
            )
        return "input_ids"
    if wanted is None and not matching_columns(names, None):
        wanted = next((name for name in (*OTHER_COLUMNS, *conversation_columns(names)) if name in names), None)
    elif wanted == "messages" and not matching_columns(names, wanted):
        wanted = next(iter(conversation_columns(names)), wanted)
    return find_column(names, wanted, place)


def matching_columns(names: list[str], wanted: str | None) -> list[str]:
    """Returns the best names for the text column: the exact one, or else in any letter case, or else usual ones."""
    name = wanted or "text"
    exact = [found for found in names if found == name]
    alike = [found for found in names if _folded(found) == _folded(name)]
    usual = [] if wanted else [found for found in names if _folded(found) in TEXT_COLUMNS]
    return exact or alike or usual


def find_column(names: list[str], wanted: str | None, place: str) -> str:
    """Returns the one name that is the text column. `place` is the file and line for an error."""
    matches = matching_columns(names, wanted)
    if len(matches) > 1:
        raise DataError(f"{place}: any of {matches} could be the text. Set data.text_column to a unique name.")
    if not matches:
        raise MissingColumn(
            f"{place}: no column {wanted or 'text'!r} among {[name[:40] for name in names[:20]]}. Set "
            "data.text_column to the column of the text. Every record needs it, and a table's first row must name it."
        )
    return matches[0]


def as_text(text: Any, place: str) -> str:
    """Returns a cell's value as a document. A null becomes an empty one, which the caller skips and counts."""
    if text is None or (isinstance(text, float) and math.isnan(text)):
        return ""
    if not isinstance(text, str):
        raise DataError(
            f"{place}: expected a text, found the {type(text).__name__} {repr(text)[:60]}. "
            "Store each document as one string, or set data.text_column to a column of strings."
        )
    check_text(text, place)
    return text


def _folded(name: str) -> str:
    return name.strip().casefold()
