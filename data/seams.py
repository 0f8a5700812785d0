"""Keeps a special token that a message spells from becoming that token, as the template's own do.

A *seam* is a character that the messages lack. It goes into each such spelling, and the text is tokenised in the pieces
between seams.
"""

import re
from typing import Any

from .errors import DataError

NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's own use


def special_spellings(tokenizer: Any) -> re.Pattern:
    """Returns a pattern that matches each of a tokenizer's special tokens."""
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    special = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, special)))


def unused_characters(messages: Any, place: str) -> list[str]:
    """Returns the noncharacters that the messages lack, any of which can serve as a seam."""
    spelt = repr(messages)
    unused = [char for char in NONCHARACTERS if repr(char)[1:-1] not in spelt]
    if not unused:
        raise DataError(f"{place} is full of Unicode's noncharacters, such as U+FDD0. Remove them.")
    return unused


def with_seams(value: Any, special: re.Pattern, seam: str) -> Any:
    """Copies a text, or lists and dictionaries of texts, and puts a seam into each special token that they spell."""
    if isinstance(value, str):
        return special.sub(lambda found: found[0][0] + seam + found[0][1:], value)
    if isinstance(value, dict):
        return {with_seams(key, special, seam): with_seams(inner, special, seam) for key, inner in value.items()}
    return [with_seams(inner, special, seam) for inner in value] if isinstance(value, list) else value
