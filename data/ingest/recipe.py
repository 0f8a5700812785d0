"""Describes what a corpus is made from. A manifest stores this, to tell whether a command asks for the same corpus."""

from collections.abc import Generator
from functools import cached_property
from typing import Any

import numpy as np

from ..chat import ChatEncoder
from ..errors import DataError
from ..formats.conversations import Conversation
from ..formats.token_files import RAW_DTYPES, TokenSettings
from ..formats.token_ids import Ids
from ..origins.sources import Part, find_parts, kind_of
from ..store.jobs import Job
from ..store.shards import CHAT_DTYPE, READER_VERSION, digest
from ..tokenizer import Encoder
from .conversations import encode_conversations
from .cursor import Cursor
from .imported import Importer
from .pipeline import encode_parts, num_cores

MAX_WORKERS = 4096  # each holds text in memory


class Recipe:
    """Holds a source, a tokenizer and the options of `prepare`, after checking them."""

    def __init__(
        self,
        source: str | None,
        tokenizer: str = "bytes",
        text_column: str | None = None,
        subset: str | None = None,
        split: str = "train",
        max_tokens: int | None = None,
        validation_fraction: float = 0.0,
        workers: int | None = None,
        end_token: str | None = None,
        token_dtype: str | None = None,
        chat_template: str | None = None,
    ) -> None:
        if max_tokens is not None and not max_tokens >= 2:
            raise DataError(f"data.max_tokens is {max_tokens}. Set it to 2 or more, or to null for all of the text.")
        if not 0 <= validation_fraction < 1:
            raise DataError(f"data.validation_fraction is {validation_fraction}. Set it to 0 or more, and below 1.")
        if workers is not None and not 1 <= workers <= MAX_WORKERS:
            raise DataError(f"workers is {workers}. Set it from 1 to {MAX_WORKERS:,}, or to null for all cores.")
        self.source = None if source is None else str(source)
        if token_dtype not in (None, *RAW_DTYPES):
            raise DataError(f"token_dtype is {token_dtype}. Set it to {' or '.join(RAW_DTYPES)}.")
        token_settings = TokenSettings(token_dtype, tokenizer=lambda: self.encoder.tokenizer)
        self.parts = find_parts(self.source, text_column, subset, split, token_settings)
        self.kind = kind_of(self.parts)
        self.encoder: Encoder = Encoder(str(tokenizer), end_token)
        self.chat = ChatEncoder(self.encoder, chat_template) if self.kind is Conversation else None
        self.max_tokens = None if max_tokens is None else int(max_tokens)
        self.fraction = float(validation_fraction)
        self.workers = workers or num_cores()
        self._selection = {"text_column": text_column, "subset": subset, "split": split}

    @cached_property
    def imported_mask(self) -> dict[str, Any] | None:
        """Holds the manifest's `chat` entry for ids that come with a loss mask. Finding out reads the source."""
        return Importer(self.encoder).find_mask(self.parts, self.max_tokens) if self.kind is Ids else None

    @property
    def has_mask(self) -> bool:
        return bool(self.chat or self.imported_mask)

    @property
    def dtype(self) -> np.dtype:
        return CHAT_DTYPE if self.has_mask else self.encoder.dtype

    def recipe(self, parts: list[Part] | None = None) -> dict[str, Any]:
        """Returns everything that decides the tokens of some parts, or of the whole corpus."""
        identities = [part.identity for part in (self.parts if parts is None else parts)]
        return {"source": digest(identities), **self.options()}

    def options(self) -> dict[str, Any]:
        """Returns everything that decides the tokens, apart from the source."""
        return {
            "tokenizer": self.encoder.fingerprint,
            **self._selection,
            "max_tokens": self.max_tokens,
            "validation_fraction": self.fraction,
            **({"importer": READER_VERSION} if self.kind is Ids else {}),
            **({"chat_template": digest(self.chat.template)} if self.chat else {}),
            **({"chat_encoding": digest(self.chat.recipe())} if self.chat else {}),
        }

    def documents(self, parts: list[Part], start: Cursor) -> Generator[tuple[Cursor, list[np.ndarray]], None, None]:
        """Yields the documents after `start` as they are stored, in lists, each with the cursor at its end."""
        if self.chat:
            return encode_conversations(parts, start, self.chat)
        if self.kind is Ids:
            return Importer(self.encoder).documents(parts, start, self.has_mask)
        return encode_parts(parts, start, self.encoder, self.workers)

    def kept_together(self, document: np.ndarray) -> list[np.ndarray]:
        """The documents that must share a split with this one: all sequences of its conversation."""
        groups = (group for _, group in self.documents(self.parts, Cursor())) if self.chat else ()
        return next((group for group in groups if any(np.array_equal(one, document) for one in group)), [document])

    def budget(self, job: Job) -> int | None:
        """Returns a job's share of `max_tokens`."""
        if self.max_tokens is None:
            return None
        share = job.share(self.max_tokens)
        return share.stop - share.start  # `len` overflows
