"""Turns tokens into text as they are generated: whole characters only, and nothing from a stop string on."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

CONTEXT = 8  # tokens of a prompt that can affect how the next token decodes
BROKEN = "\ufffd"  # what a tokenizer gives for a character that lacks some of its bytes
UNFINISHED = 3  # the most bytes, and so tokens, that such a character can have while it may still become whole
MOST_HELD = 16  # tokens that have added no text yet. Each later token decodes them all again
BYTE_LEVEL = {character: byte for byte, character in bytes_to_unicode().items()}
BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
FIRST_MARKER = 0xD800  # decoded text never holds a surrogate, so one can stand for a special token


class Vocabulary:
    """What generation needs to know about a transformers tokenizer's tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        plain_decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self.decode = tokenizer.backend_tokenizer.decode if tokenizer.is_fast else plain_decode
        self.special_tokens = {token: x.content for token, x in tokenizer.added_tokens_decoder.items() if x.special}
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor, skip_special_tokens=False))

    def text_of(self, token: int) -> str:
        """Decodes a token as it reads in the middle of a text. At the start, SentencePiece would drop its space."""
        return self.decode([*self._anchor, token], skip_special_tokens=False)[self._anchor_length :]

    def partial_bytes(self, token: int) -> bytes | None:
        """Returns the bytes of a token that holds only a part of some character, and None for any other token."""
        if BROKEN not in (text := self.text_of(token)):
            return None
        name = self._tokenizer.convert_ids_to_tokens(token)
        if fallback := BYTE_FALLBACK.fullmatch(name):
            return bytes.fromhex(fallback[1])
        return bytes(BYTE_LEVEL[x] for x in name) if BYTE_LEVEL.keys() >= set(name) else text.encode()


class Detokenizer:
    """Gives the text that each token adds. That can depend on the tokens before it, as a leading space does."""

    def __init__(self, vocabulary: Vocabulary, before: Sequence[int] = (), with_special: bool = False) -> None:
        self._decode = partial(vocabulary.decode, skip_special_tokens=not with_special)
        self._ids = list(before[-CONTEXT:])
        self._emitted_ids = 0  # how many of those ids have been turned into text
        self._emitted_chars = 0
        while self._decode(self._ids).startswith(BROKEN):
            del self._ids[0]
        self._keep_as_context(len(self._ids))

    def add(self, token: int) -> str:
        """Returns the new text, which is empty while a character is incomplete."""
        self._ids.append(token)
        text = self._decode(self._ids)
        if len(text) <= self._emitted_chars or text.endswith(BROKEN):
            return self._release(text) if len(self._ids) - self._emitted_ids > MOST_HELD else ""
        new = text[self._emitted_chars :]
        self._keep_as_context(len(self._ids) - self._emitted_ids)
        return new

    def rest(self) -> str:
        """Returns the text that is still held back, for when no token will follow."""
        return self._decode(self._ids)[self._emitted_chars :]

    def _release(self, text: str) -> str:
        """Drops tokens from a long run that decodes to nothing or to broken characters, and returns their text."""
        if not text.endswith(BROKEN):
            self._ids.pop()
            return ""
        last = self._ids[-UNFINISHED:]
        certain = self._decode(self._ids[:-UNFINISHED])
        if certain + self._decode(last) != text:  # the cut is inside a character
            return ""
        new = certain[self._emitted_chars :]
        self._ids = last
        self._emitted_ids = self._emitted_chars = 0
        return new

    def _keep_as_context(self, count: int) -> None:
        self._ids = self._ids[len(self._ids) - count :]
        self._emitted_ids = count
        self._emitted_chars = len(self._decode(self._ids).rstrip(BROKEN))


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the start of one.

    A special token adds no text, so one that a stop string spells is matched through a marker character.
    """

    def __init__(self, strings: Sequence[str], special_tokens: Mapping[int, str]) -> None:
        self._strings = list(strings)
        self._markers: dict[int | None, str] = {}
        joined = "\0".join(strings)
        for token, spelling in special_tokens.items() if strings else ():
            if spelling in joined:
                marker = self._markers[token] = chr(FIRST_MARKER + len(self._markers))
                strings = [string.replace(spelling, marker) for string in strings]
        self._strings += set(strings) - set(self._strings)
        self._without_markers = dict.fromkeys(map(ord, self._markers.values()))
        self._held = ""
        self.found = False

    @property
    def held(self) -> str:
        return self._held.translate(self._without_markers)

    def add(self, piece: str, token: int | None = None) -> str:
        """Takes a token's text, and returns the text that can no longer be part of a stop string."""
        if not self._strings:
            return piece
        text = self._held + piece + self._markers.get(token, "")
        places = [place for string in self._strings if (place := text.find(string)) >= 0]
        self.found = bool(places)
        starts = (at for at in range(len(text) + 1) if any(s.startswith(text[at:]) for s in self._strings))
        certain = min(places) if self.found else next(starts)
        self._held = "" if self.found else text[certain:]
        return text[:certain].translate(self._without_markers)
