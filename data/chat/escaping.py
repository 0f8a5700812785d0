"""Escapes the special tokens that a message spells, so that only a template's own become those tokens.

An escape character, which the messages lack, goes inside each such spelling. The rendered text is later split at that
character, and each piece is tokenised alone.
"""

import re
from typing import Any

from ..errors import DataError

NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's own use


def special_spellings(tokenizer: Any) -> re.Pattern:
    """Returns a pattern that matches each of a tokenizer's special tokens."""
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    special = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, special)))


def escape_character(messages: Any, place: str) -> str:
    """Returns a character that the messages lack."""
    spelt = repr(messages)
    for char in NONCHARACTERS:
        if repr(char)[1:-1] not in spelt:
            return char
    raise DataError(f"{place} is full of Unicode's noncharacters, such as U+FDD0. Remove them.")


def escaped(value: Any, special: re.Pattern, escape: str) -> Any:
    """Copies a text, or lists and dictionaries of texts, and puts `escape` inside each special token in them."""
    if isinstance(value, str):
        return special.sub(lambda found: found[0][0] + escape + found[0][1:], value)
    if isinstance(value, dict):
        return {escaped(key, special, escape): escaped(inner, special, escape) for key, inner in value.items()}
    return [escaped(inner, special, escape) for inner in value] if isinstance(value, list) else value
