"""Turns the ids that another program wrote into documents as a corpus stores them."""

from collections.abc import Generator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from ..errors import DataError
from ..formats.token_files import Separators
from ..formats.token_ids import Ids
from ..origins.sources import Part
from ..store.shards import CHAT_DTYPE, TARGET
from ..tokenizer import Encoder
from .cursor import Cursor, records_after

SEARCHED_TOKENS = 1 << 28  # `find_mask` looks at this many tokens at most.
PADDING_RUN = 8  # No text starts or ends with this many zeros, so they are padding.


class Importer:
    """Imports ids as plain documents or, if their loss mask leaves out some text, as conversations are stored."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._separators = Separators.of(encoder.tokenizer)

    def find_mask(self, parts: list[Part], max_tokens: int | None) -> dict[str, Any] | None:
        """Returns the manifest's `chat` entry if the source needs target bits. Labels that copy the ids need none."""
        remaining = min(max_tokens or SEARCHED_TOKENS, SEARCHED_TOKENS)
        with suppress(DataError):  # the import reports a fault when it gets there, and keeps the work before it
            for part in parts:
                for ids in (record for record in part.read() if isinstance(record, Ids)):
                    if self._masks_text(ids):
                        return self._chat_entry(ids)
                    if (remaining := remaining - len(ids.values)) <= 0:
                        return None
                    if ids.is_target is None:
                        break
        return None

    def documents(
        self, parts: list[Part], start: Cursor, is_masked: bool
    ) -> Generator[tuple[Cursor, list[np.ndarray]], None, None]:
        """Yields the documents after `start` in lists, each list with the cursor at its end."""
        for cursor, ids in records_after(parts, start, Ids):
            if ids is None or len(ids.values) == 0:
                yield cursor, []
                continue
            self._check_range(ids)
            yield cursor, self._masked(ids) if is_masked else self._plain(ids)

    def _plain(self, ids: Ids) -> list[np.ndarray]:
        """Ends each document with one end-of-text token, whichever separator stood before it, after it, or nowhere."""
        if self._masks_text(ids):
            raise DataError(
                f"{ids.place} has a loss mask, but the ids at the start of the source mask nothing. "
                "Prepare the masked rows as a source of their own, and mix the two with data.sources."
            )
        end = self._separators.end
        values = ids.values.astype(self._encoder.dtype)
        if ids.may_be_padded:
            self._blank_padding(values, ids)
        values[self._separators.among(values)] = end
        values = np.insert(values, ids.ends[values[ids.ends - 1] != end], end)
        edges = [0, *(np.flatnonzero(values == end) + 1).tolist()]
        return [values[first:last] for first, last in pairwise(edges) if last - first > 1]

    def _blank_padding(self, values: np.ndarray, ids: Ids) -> None:
        """Deals with padding at the edges of rows whose id could also be text, such as that of the unknown token."""
        padding = self._encoder.tokenizer.pad_token_id
        for row in filter(len, np.split(values, ids.ends[:-1])):
            for edge in (row, row[::-1]):
                if edge[0] == padding:
                    edge[np.logical_and.accumulate(edge == padding)] = self._separators.end
                elif len(edge) > PADDING_RUN and 0 not in self._separators and not edge[:PADDING_RUN].any():
                    raise DataError(
                        f"{ids.place} seems to be padded with the id 0, which is not the tokenizer's pad token. "
                        "Add an attention_mask, or pad with the end-of-text token."
                    )

    def _masked(self, ids: Ids) -> list[np.ndarray]:
        """Keeps each document as it is, from the end of any padding through its last target."""
        is_target = np.ones(len(ids.values), bool) if ids.is_target is None else ids.is_target
        marked = ids.values.astype(CHAT_DTYPE) | is_target * np.uint32(TARGET)
        padding = self._encoder.tokenizer.pad_token_id
        documents = []
        for document in np.split(marked, ids.ends[:-1]):
            is_text = ~self._separators.among(document & (TARGET - 1))
            if not is_text.any():
                continue
            first = int(np.argmax(document != padding))
            document = document[max(first - (padding == self._separators.start != document[first]), 0) :]
            document[0] &= TARGET - 1  # nothing precedes the first token, so it cannot be predicted
            targets = np.flatnonzero(document & TARGET)
            if not len(targets) and ids.is_split_by_token:
                raise DataError(
                    f"{ids.place} has a document without a target, so its end token may end a turn instead. "
                    "Save one example in each row, or set end_token to the token that separates the examples."
                )
            documents.append(document[: targets[-1] + 1 if len(targets) else 0])
        return documents

    def _masks_text(self, ids: Ids) -> bool:
        """Tells whether the mask leaves out anything but separators, padding and each document's first token."""
        if ids.is_target is None:
            return False
        is_masked = ~ids.is_target & ~self._separators.among(ids.values)
        is_masked &= ids.values != self._encoder.tokenizer.pad_token_id
        return bool(len(np.setdiff1d(np.flatnonzero(is_masked), np.append(0, ids.ends))))

    def _chat_entry(self, ids: Ids) -> dict[str, Any]:
        """Names the special token that ends the answers, at which an export of the model must stop."""
        added = self._encoder.tokenizer.added_tokens_decoder
        last = ids.values[ids.is_target][-2:].tolist()  # a line break may follow the token
        stop = next((id_ for id_ in last if id_ in added and added[id_].special), self._separators.end)
        return {"end_of_turn_id": stop, "stop_ids": [stop], "own_template": True, "tools_as_text": False}

    def _check_range(self, ids: Ids) -> None:
        encoder = self._encoder
        for id_ in (int(ids.values.min()), int(ids.values.max())):
            if not 0 <= id_ < encoder.vocab_size:
                raise DataError(
                    f"{ids.place} has the id {id_:,}, and the tokenizer {encoder.name!r} has only 0 to "
                    f"{encoder.vocab_size - 1:,}. Set tokenizer to the one that wrote it, and check any token_dtype."
                )
