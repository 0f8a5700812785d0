"""Describes what a corpus is made from. A manifest stores this, to tell whether a command asks for the same corpus."""

from collections.abc import Generator
from functools import cached_property
from typing import Any

import numpy as np

from ...common.options import check_values
from ..chat import ChatEncoder
from ..draws import DRAWS_BY_TEXT, draw
from ..formats.conversations import Conversation
from ..formats.token_files import TokenSettings
from ..formats.token_ids import Ids
from ..origins.sources import Part, find_parts, kind_of
from ..store.jobs import Job
from ..store.shards import CHAT_DTYPE, READER_VERSION, digest
from ..tokenizer import Encoder
from .cursor import Cursor, records_after
from .imported import Importer
from .options import PrepareOptions
from .pipeline import encode_parts, num_cores


class Recipe:
    """Holds a source's parts, the tokenizer and the options for reading them, after checking those."""

    def __init__(self, options: PrepareOptions) -> None:
        check_values(options)
        self.source = None if options.source is None else str(options.source)
        self._selection = {"text_column": options.text_column, "subset": options.subset, "split": options.split}
        token_settings = TokenSettings(options.token_dtype, tokenizer=lambda: self.encoder.tokenizer)
        self.parts = find_parts(self.source, options.text_column, options.subset, options.split, token_settings)
        self.kind = kind_of(self.parts)
        self.encoder: Encoder = Encoder(str(options.tokenizer), options.end_token)
        self.chat = ChatEncoder(self.encoder, options.chat_template) if self.kind is Conversation else None
        self.max_tokens = None if options.max_tokens is None else int(options.max_tokens)
        self.fraction = float(options.validation_fraction)
        self.draws_by_text = self.kind is str and bool(self.encoder.tokenizer.init_kwargs.get(DRAWS_BY_TEXT))
        self.workers = options.workers or num_cores()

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
            **({"holdout_hash": "text"} if self.draws_by_text else {}),
            **({"importer": READER_VERSION} if self.kind is Ids else {}),
            **({"chat_template": digest(self.chat.template)} if self.chat else {}),
            **({"chat_encoding": digest(self.chat.recipe())} if self.chat else {}),
        }

    def documents(self, parts: list[Part], start: Cursor) -> Generator[tuple[Cursor, list[np.ndarray]], None, None]:
        """Yields the documents after `start` as they are stored, in lists, each with the cursor at its end."""
        if self.chat:  # One thread encodes conversations, since a template holds the GIL.
            for cursor, conversation in records_after(parts, start, Conversation):
                yield cursor, (self.chat.encode(conversation) if conversation else []) or [np.empty(0, CHAT_DTYPE)]
        elif self.kind is Ids:
            yield from Importer(self.encoder).documents(parts, start, self.has_mask)
        else:
            yield from encode_parts(parts, start, self.encoder, self.workers)

    def draw(self, document: np.ndarray) -> float:
        """Hashes a document to a number in [0, 1). It is held out if that is below the validation fraction."""
        return draw(self.encoder.utf8(document) if self.draws_by_text else document.data)

    def kept_together(self, document: np.ndarray) -> list[np.ndarray]:
        """Returns the documents that must share a split with this one: all sequences of its conversation."""
        groups = (group for _, group in self.documents(self.parts, Cursor())) if self.chat else ()
        return next((group for group in groups if any(np.array_equal(one, document) for one in group)), [document])

    def budget(self, job: Job) -> int | None:
        """Returns a job's part of `max_tokens`."""
        if self.max_tokens is None:
            return None
        own = job.own_range(self.max_tokens)
        return own.stop - own.start  # `len` would overflow for a huge range.
