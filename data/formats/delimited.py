"""Reads CSV and TSV files. Python's `csv` parses them, and this module finds the header and the dialect."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import DataError
from .compression import format_suffix
from .records import OTHER_COLUMNS, TEXT_COLUMNS, find_column
from .text_files import MAX_DOCUMENT_CHARS, Lines, next_filled, read_lines

log = logging.getLogger(__name__)

TITLE_LINES = 20  # the most lines that may stand above the header
NO_DELIMITER = "\0"  # This occurs in no line, since `read_lines` refuses it.
NUMBER = re.compile(r"[-+]?\d[\d.,:/-]*")
SAMPLE_CHARS = 1 << 20  # a TSV's quoting is judged by this much of it, from its first quote on
QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]++|"")*+)"(?![^\t\n])')
QUOTE_IT = 'Put double quotes round a text that holds the delimiter, a line break or a quote, and write its " as "".'
UNQUOTED_TSV = "Keep each row on one line, with no tab inside a text, or name the file .csv if it quotes its texts."

Row = tuple[int, list[str], str]  # A row has its line number, its cells and the advice for a wrong width.


def read_delimited(path: Path, text_column: str | None) -> Iterator[str]:
    """Yields the cells of the text column."""
    if text_column in OTHER_COLUMNS:
        raise DataError(f"{path}: a cell holds only text, so {text_column} cannot be a list. Save it as JSON Lines.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARS))
    rows = _rows(path, text_column)
    line, names, _ = next(rows, (0, [], ""))
    if not names:
        return
    column = names.index(find_column(names, text_column, f"{path}, line {line}"))
    for line, cells, advice in rows:
        if not cells or (cells == names and len(names) > 1):  # files that were joined repeat their header
            continue
        if not "".join(cells).strip():
            yield ""
        elif len(cells) == len(names):
            yield cells[column]
        else:
            raise DataError(f"{path}, line {line}: {len(cells)} fields, but the header has {len(names)}. {advice}")


def _rows(path: Path, text_column: str | None) -> Iterator[Row]:
    """Returns the header and the rows below it."""
    is_tsv = format_suffix(path) == ".tsv"
    delimiters = "\t,;|" if is_tsv else ",;\t|"
    lines = read_lines(path)
    start, first = next_filled(lines)
    if hint := re.fullmatch(r"sep=(.)\n", first):  # Excel names the delimiter in this way.
        delimiters = hint[1]
        start, first = next_filled(lines)
    if not first:
        return iter(())

    top = [first, *(line for _, line in islice(lines, 2 * TITLE_LINES))]
    if titles := _find_header(top, delimiters, text_column):
        top = top[titles:]
        start += titles
        log.warning("%s: taking line %d for the header, and leaving out the lines above it", path, start)
    table: Lines = chain(enumerate(top, start), lines)
    dialect = _dialect(top[0], delimiters)
    if is_tsv and dialect["delimiter"] == "\t":
        return _tsv_rows(table, path, dialect)
    header, *widths = (len(_cells(line, _dialect(line, delimiters))) for line in top if line.strip())
    if header == 1 and (1 in widths or len(set(widths)) > 1):  # rows of equal width suggest a missing name instead
        dialect["delimiter"] = NO_DELIMITER
    return _parse(table, path, dialect)


def _dialect(line: str, delimiters: str) -> dict[str, Any]:
    """Returns the arguments of `csv.reader` that suit a line."""
    bare = re.sub(r'"[^"]*"', "", line)
    delimiter = max(delimiters, key=bare.count)
    return {"delimiter": delimiter, "skipinitialspace": 0 < bare.count(delimiter) == bare.count(delimiter + " ")}


def _cells(line: str, dialect: dict[str, Any]) -> list[str]:
    return [cell.strip().casefold() for cell in next(csv.reader([line], **dialect), [])]


def _find_header(lines: list[str], delimiters: str, text_column: str | None) -> int:
    """Returns the index of the line that names the text column, and that has only titles above it."""
    dialects = [_dialect(line, delimiters) for line in lines]
    rows = list(map(_cells, lines, dialects))
    widths = [sum(map(bool, cells)) for cells in rows]
    is_prose = [dialect["skipinitialspace"] for dialect in dialects]  # A title has a space after each comma.

    def is_below_titles(index: int) -> bool:
        if index == 0 or widths[index - 1] == 0:
            return True
        if widths[index] == 1:
            return True
        rivals = (widths[above] == widths[index] and is_prose[above] <= is_prose[index] for above in range(index))
        return not any(rivals) or _names_numbers(rows[index], rows[index + 1 :])

    for names in [{text_column.strip().casefold()}] if text_column else [{"text"}, set(TEXT_COLUMNS)]:
        found = [n for n, cells in enumerate(rows[: TITLE_LINES + 1]) if names & {*cells} and is_below_titles(n)]
        for index in found:  # a title may mention the column too, but the rows below it do not have its width
            following = next((cells for cells in rows[index + 1 :] if any(cells)), rows[index])
            is_title = len(following) != len(rows[index]) or (
                is_prose[index] and any(map(NUMBER.fullmatch, rows[index]))
            )
            if not is_title or not any(widths[n] > 1 and not is_prose[n] for n in found if n > index):
                return index
    return 0


def _names_numbers(cells: list[str], below: list[list[str]]) -> bool:
    """Tells whether a line has a word where the rows below it have numbers, as a header does."""
    columns = zip(cells, *(row for row in below if len(row) == len(cells)))
    has_words = all(cell and not NUMBER.fullmatch(cell) for cell in cells[1:])
    return has_words and any(
        values and name != "na" and not NUMBER.fullmatch(name) and all(map(NUMBER.fullmatch, values))
        for name, *values in columns
    )


def _parse(lines: Lines, path: Path, dialect: dict[str, Any]) -> Iterator[Row]:
    start, first = next(lines)
    reader = csv.reader(chain([first], (line for _, line in lines)), strict=True, **dialect)
    advice = UNQUOTED_TSV if "quoting" in dialect else QUOTE_IT
    number = start
    try:
        for cells in reader:
            yield number, cells, advice
            number = start + reader.line_num
    except csv.Error as error:
        reason = "text follows a closing quote" if "expected after" in str(error) else error
        raise DataError(f"{path}, line {number}: {reason}. {QUOTE_IT}") from None


def _tsv_rows(lines: Lines, path: Path, dialect: dict[str, Any]) -> Iterator[Row]:
    """Yields the rows of a TSV, which may or may not use CSV's quoting. Up to its first quote, both parses agree."""
    unquoted = dialect | {"quoting": csv.QUOTE_NONE}
    width = None
    for number, line in lines:
        if '"' not in line:
            width = width or line.count("\t") + 1
            yield from _parse(iter([(number, line)]), path, unquoted)
            continue
        sample, size = [line], len(line)
        while size < SAMPLE_CHARS and (numbered := next(lines, None)):
            sample.append(numbered[1])
            size += len(numbered[1])
        # Without a width yet, the quotes are in the header.
        is_quoted = width is None or _is_quoted(sample, width, f"{path}, line {number}")
        yield from _parse(chain(enumerate(sample, number), lines), path, dialect if is_quoted else unquoted)


def _is_quoted(sample: list[str], width: int, place: str) -> bool:
    """Tells whether the quotes in these lines are CSV's quoting, and refuses them if both parses are plausible."""
    text = "".join(sample)
    quoted = QUOTED_CELL.findall(text)
    outside = QUOTED_CELL.sub("", text)
    if any('""' in cell or not cell for cell in quoted):  # Only quoting writes a doubled quote or an empty pair.
        return True
    if _lines_that_fit(sample, width, csv.QUOTE_MINIMAL) > _lines_that_fit(sample, width, csv.QUOTE_NONE):
        return True
    if '"' in outside:  # A program that quotes leaves no quote outside the quoted cells.
        return False
    # Excel quotes only the cells that have a comma.
    if "," not in outside and all("," in cell and "\n" not in cell for cell in quoted):
        return True
    if any("\n" in cell or "\t" in cell for cell in quoted) or len(quoted) >= max(
        sum(line != "\n" for line in sample), 3
    ):
        raise DataError(
            f"{place}: the quotes may enclose texts, as in a CSV, or belong to them. If they enclose texts, name the "
            "file .csv. Otherwise save it as JSON Lines."
        )
    return False


def _lines_that_fit(sample: list[str], width: int, quoting: Any) -> int:
    """Counts the lines that one way of parsing gets through before it meets an error."""
    reader = csv.reader(sample, delimiter="\t", quoting=quoting, strict=True)
    try:
        fits = all(len(cells) == width or not "".join(cells).strip() for cells in reader)
    except csv.Error:
        fits = False
    return reader.line_num if fits else reader.line_num - 1
