"""Writes Markdown in which a user's text reads as it was typed."""

import re
from collections.abc import Sequence
from pathlib import Path

# Only what could act as markup gets a backslash, so that names such as tnl_0.4b stay legible in the file.
MARKUP = re.compile(
    r"""
    [\\`*\[\]<>|&~\#]
    | (?<!\w)_+  # After a letter or a digit, underscores open no emphasis.
    | \$(?!\d)   # Before a digit, a dollar sign closes no formula.
    """,
    re.VERBOSE,
)
FRAGILE_SPACE = re.compile(r"[\n\r]|\A\s|\s\Z")  # Such whitespace would end a table's row, or be trimmed.
ESCAPED = re.compile(r"\\(?P<character>[^\w\s]|_)|&#(?P<code>\d+);")


class Markdown(str):
    """Text that is Markdown already, which `escape` and `table` leave alone."""


def escape(text: str) -> Markdown:
    """Escapes `text` so that it shows literally in a line, a heading or a table cell."""
    if isinstance(text, Markdown):
        return text
    text = MARKUP.sub(lambda found: "".join(f"\\{character}" for character in found[0]), text)
    return Markdown(FRAGILE_SPACE.sub(lambda found: f"&#{ord(found[0])};", text))


def unescape(markdown: str) -> str:
    """Undoes `escape`, for a terminal, which shows Markdown as it is."""
    return ESCAPED.sub(lambda found: found["character"] or chr(int(found["code"])), markdown)


def read_plain(path: Path) -> str:
    """Reads a Markdown file and unescapes it for a terminal."""
    return unescape(path.read_text(encoding="utf-8", errors="backslashreplace"))


def bold(text: str) -> Markdown:
    return Markdown(f"**{escape(text)}**")


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Formats a table of escaped cells. The first `text_columns` are aligned left, and the others right."""
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "".join(f"| {' | '.join(map(escape, row))} |\n" for row in (header, rule, *rows))
