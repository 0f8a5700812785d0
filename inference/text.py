"""From tokens to text as they come: whole characters only, and nothing from a stop string on."""

from collections.abc import Sequence

from tokenizers import Tokenizer

CONTEXT = 8  # tokens of a prompt that can bear on how the next is spelt
BROKEN = "\ufffd"  # what stands for a character whose bytes are not all there
UNFINISHED = 3  # the most bytes, and so tokens, that such a character can have while it may still become whole
MOST_HELD = 16  # tokens that have added no text yet. Each later one decodes them all again


class Speller:
    """Gives the text that each token adds. That can depend on the tokens before it, as a leading space does."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), with_special: bool = False) -> None:
        self._tokenizer = tokenizer
        self._with_special = with_special
        self._ids = list(before[-CONTEXT:])
        self._context = 0  # how many of those ids have been spelt
        self._spelt = 0  # and their characters
        while self._decoded(self._ids).startswith(BROKEN):
            del self._ids[0]
        self._settle(keep=len(self._ids))

    def add(self, token: int) -> str:
        """Nothing, while a character is incomplete."""
        self._ids.append(token)
        text = self._decoded(self._ids)
        if len(text) <= self._spelt or text.endswith(BROKEN):
            return self._hold_less(text) if len(self._ids) - self._context > MOST_HELD else ""
        new = text[self._spelt :]
        self._settle(keep=len(self._ids) - self._context)
        return new

    def rest(self) -> str:
        """What is still held back, when no token will follow."""
        return self._decoded(self._ids)[self._spelt :]

    def _hold_less(self, text: str) -> str:
        """Lets go of tokens in a long run that spells nothing, or only broken characters. Returns their text."""
        if not text.endswith(BROKEN):
            self._ids.pop()
            return ""
        last = self._ids[-UNFINISHED:]
        certain = self._decoded(self._ids[:-UNFINISHED])
        if certain + self._decoded(last) != text:  # the cut is inside a character
            return ""
        new = certain[self._spelt :]
        self._ids = last
        self._context = self._spelt = 0
        return new

    def _settle(self, keep: int) -> None:
        self._ids = self._ids[len(self._ids) - keep :]
        self._context = keep
        self._spelt = len(self._decoded(self._ids).rstrip(BROKEN))

    def _decoded(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=not self._with_special)


class StopStrings:
    """Passes text on up to the first stop string. It holds back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.held = ""
        self.found = False

    def add(self, piece: str) -> str:
        """The text that is now certain to stand."""
        if not self._strings:
            return piece
        text = self.held + piece
        places = [place for string in self._strings if (place := text.find(string)) >= 0]
        self.found = bool(places)
        if self.found:
            self.held = ""
            return text[: min(places)]
        certain = next(at for at in range(len(text) + 1) if any(s.startswith(text[at:]) for s in self._strings))
        self.held = text[certain:]
        return text[:certain]
