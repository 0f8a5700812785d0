"""Reads the file of prompts for `tnl generate`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..common.paths import user_path
from ..data.errors import DataError, MissingColumn
from ..data.formats.compression import format_suffix
from ..data.formats.conversations import Conversation
from ..data.formats.readers import TABLE_READERS, read_file
from ..data.formats.records import Record

COLUMN = "prompt"
SPREADSHEETS = (".csv", ".tsv")  # in which an empty row is layout, like a blank line


def read_prompts(name: str, text_column: str | None) -> list[Record]:
    """Returns a prompt for each record of a table, or for each line of a plain file that is not blank."""
    path = user_path(name, "prompts")
    if not path.is_file():
        raise DataError(f"There is no file {path.absolute()}. Set prompts to one, such as prompts.jsonl.")
    try:
        prompts = list(_records(path, text_column))
    except DataError as error:
        message = str(error).replace("data.text_column", "text_column")
        raise DataError(message if text_column else message.replace("no column 'text'", "no column 'prompt'")) from None
    if not prompts:
        raise DataError(f"{path} holds no prompts. Put one on each line.")
    for number, prompt in enumerate(prompts, 1):
        if prompt == "":
            raise DataError(f"{path}: prompt {number} is empty or null. Fill it in, or remove its record.")
        if isinstance(prompt, Conversation) and prompt.messages[-1]["role"] == "assistant":
            raise DataError(f"{prompt.place} ends with an answer. Remove it, or set text_column to the questions.")
    return prompts


def _records(path: Path, text_column: str | None) -> Iterator[Record]:
    suffix = format_suffix(path)
    if suffix not in TABLE_READERS:
        lines = (line.lstrip("\ufeff") for text in read_file(path, None) for line in str(text).split("\n"))
        return (line for line in lines if line.strip())
    if text_column is None:
        with suppress(MissingColumn):  # without that column, those of a corpus will do
            next(read_file(path, COLUMN), None)
            text_column = COLUMN
    records = read_file(path, text_column)
    return (record for record in records if str(record).strip()) if suffix in SPREADSHEETS else records
