"""Trains a byte-level BPE tokenizer on a source, with the chat tokens and the template of ChatML."""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from ..common.errors import WriteError
from .chat.sources import CHATML_TEMPLATE, CHATML_TOKENS
from .draws import DRAWS_BY_TEXT, RESERVED_FRACTION, draw
from .errors import DataError
from .formats.conversations import Conversation
from .formats.records import expecting
from .origins.sources import Part
from .tokenizer import END_OF_TEXT

# No token crosses these pieces: a word with the character before it, one digit, punctuation, or whitespace. Qwen3.5
# splits text in the same way.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A model writes these tags in its answers, so they are not special. Engines find reasoning and tool calls by them.
TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
LONGEST_TOKEN = 64  # in bytes
PIECE_CHARS = 1 << 14  # The trainer holds hundreds of texts at once, at over 100 bytes a character.


@dataclass
class Sample:
    """About `max_chars` characters, from all over a source. It counts them as it is read.

    It leaves out the documents that are reserved for validation, unless they are most of the text.
    """

    parts: list[Part]
    max_chars: int
    chars: int = 0
    skipped_chars: int = 0

    def __iter__(self) -> Iterator[str]:
        yield from self._read(reserved=False)
        if self.skipped_chars > self.chars:
            yield from self._read(reserved=True)

    def _read(self, reserved: bool) -> Iterator[str]:
        """Gives each file a quota in proportion to its size, and passes on to the next what it leaves or overdraws."""
        parts = random.Random(0).sample(self.parts, len(self.parts))
        sizes = [max(1, sum(file.stat().st_size for file in part.files)) for part in parts]
        chars_per_byte, quota = self.max_chars / sum(sizes), 0.0
        for part, size in zip(parts, sizes):
            quota += size * chars_per_byte
            pieces = self._pieces(part, reserved)
            while self.chars < quota and (piece := next(pieces, None)) is not None:
                self.chars += len(piece)
                yield piece

    def _pieces(self, part: Part, reserved: bool) -> Iterator[str]:
        """Yields a part's texts that are reserved for validation, or else its others, in pieces of bounded length."""
        for text, is_reserved in _texts(part):
            if is_reserved == reserved:
                yield from (text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))
            else:
                self.skipped_chars += len(text)


def train_tokenizer(parts: list[Part], size: int, max_chars: int, out: Path) -> int:
    """Writes a tokenizer of exactly `size` tokens to a new or empty folder. Returns the characters that it read."""
    if out.exists() and any(out.iterdir()):
        raise DataError(f"{out} is not empty. Set out to a new or empty folder.")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    special = [END_OF_TEXT, *CHATML_TOKENS]
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(special) - len(TAGS),
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=LONGEST_TOKEN,
    )
    sample = Sample(parts, max_chars)
    backend.train_from_iterator(iter(sample), trainer)
    backend.add_special_tokens(special)
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    if not sample.chars:
        raise DataError("The source has no text. Set source to your documents.")
    if (found := backend.get_vocab_size()) < size:
        raise DataError(
            f"{sample.chars:,} characters of this source give only {found:,} tokens. Add text, raise max_chars, "
            f"or set size={found} or less."
        )
    _save(backend, out)
    return sample.chars


def _texts(part: Part) -> Iterator[tuple[str, bool]]:
    """Yields a part's documents, or its conversations' messages, each with whether validation may hold it out."""
    for record in part.read():
        if isinstance(record, Conversation):
            yield from ((message["content"], False) for message in record.messages)
        else:
            text = expecting(str, record, part.name) or ""
            yield text, draw(text.encode()) < RESERVED_FRACTION


def _save(backend: Tokenizer, out: Path) -> None:
    """Writes the folder under another name first, so that a kill leaves no half of a tokenizer."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **dict.fromkeys(("eos_token", "bos_token", "pad_token"), END_OF_TEXT),
        extra_special_tokens=list(CHATML_TOKENS),
        chat_template=CHATML_TEMPLATE,
        clean_up_tokenization_spaces=False,
        **{DRAWS_BY_TEXT: True},
    )
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as stage:
            tokenizer.save_pretrained(Path(stage, "tokenizer"))
            Path(stage, "tokenizer").rename(target)
    except Exception as error:  # `tokenizers` raises nothing more specific for a full disk.
        raise WriteError(f"Cannot write {out}: {error}. Make room there, or choose another folder.") from error
