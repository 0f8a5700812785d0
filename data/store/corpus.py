"""Reads a prepared folder."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ...common.paths import user_path
from ..errors import DataError
from .checksums import checksum, damaged, ensure_tables
from .jobs import what_remains
from .shards import MANIFEST, PROGRESS, TOKENIZER, Shard, digest, read_record

VERIFY_BYTES = 1 << 28  # a split up to this size is verified when it is opened, and a larger one as it is read


class Corpus:
    """One split of a prepared folder: its documents end to end, each closed by the end-of-text token.

    If `chat` is set, the documents have a loss mask, as conversations do. Their targets carry the bit `TARGET`, and
    no end-of-text token is added. No method returns a token or an offset that has not passed its checksum.
    """

    def __init__(self, path: Path | str, split: str = "train") -> None:
        self.path = user_path(path, "data.path").absolute()
        if not os.path.isfile(self.path / MANIFEST):
            if os.path.isfile(self.path / PROGRESS):
                raise DataError(f"{path} is unfinished. {what_remains(self.path)}")
            raise DataError(f"{path} has no {MANIFEST}. Copy the whole prepared folder, or run `tnl prepare`.")
        self.manifest = read_record(self.path / MANIFEST)
        splits = self.manifest["splits"]
        tokenizer = self.manifest["tokenizer"]
        if split not in splits:
            raise DataError(f"{path} has no {split} split. Prepare it with validation_fraction to hold documents out.")
        self.shards = shards = [Shard(**fields) for fields in splits[split]]
        self.dtype = dtype = np.dtype(self.manifest["dtype"])
        self._starts = [0, *accumulate(shard.num_tokens for shard in shards)]

        self.num_tokens = self._starts[-1]
        self.num_documents = sum(shard.num_documents for shard in shards)
        self.num_skipped: int = self.manifest["num_skipped"]
        self.vocab_size: int = tokenizer["vocab_size"]
        self.eos_token_id: int = tokenizer["eos_token_id"]
        self.tokenizer_dir = self.path / TOKENIZER
        self.tokenizer_fingerprint: str = tokenizer["fingerprint"]
        self.chat: dict[str, Any] | None = self.manifest.get("chat")
        self.fingerprint = digest([self.tokenizer_fingerprint, [shard.tokens_sha256 for shard in shards]])

        self._tokens, self._offsets = zip(*(shard.open(self.path, dtype) for shard in shards))
        if self.num_tokens * dtype.itemsize <= VERIFY_BYTES:
            self.verify()
        else:
            self._verify_tokenizer()
            ensure_tables([*self._tokens, *self._offsets])
        self.validation = Corpus(path, "validation") if split == "train" and "validation" in splits else None

    def __repr__(self) -> str:
        return f"Corpus({str(self.path)!r}, {self.num_documents:,} documents, {self.num_tokens:,} tokens)"

    def documents(self) -> Iterator[np.ndarray]:
        """Yields each document's ids, with its closing end-of-text token, as a read-only array."""
        for shard in self.shards:
            yield from shard.documents(self.path, self.dtype)

    def document_edges(self) -> np.ndarray:
        """Returns the position at which each document starts, followed by `num_tokens`."""
        return np.concatenate([[0], *(edges[1:] for edges in self.shard_edges())])

    def shard_edges(self) -> Iterator[np.ndarray]:
        """Yields for each shard the positions at which its documents start, followed by its end."""
        for first, offsets, shard in zip(self._starts, self._offsets, self.shards):
            yield first + offsets.read(0, shard.num_documents + 1)

    def document_at(self, position: int) -> int:
        """Returns the index of the document that holds a position."""
        index = bisect_right(self._starts, position) - 1
        following, _ = self._offsets[index].search(position - self._starts[index] + 1)
        return sum(shard.num_documents for shard in self.shards[:index]) + int(following) - 1

    def read(self, start: int, end: int) -> np.ndarray:
        """Returns the ids at positions `start` to `end`, where 0 <= start < end <= num_tokens."""
        parts = []
        while start < end:
            index = bisect_right(self._starts, start) - 1
            first, last = self._starts[index : index + 2]
            parts.append(self._tokens[index].read(start - first, min(end, last) - first))
            start = last
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def next_boundary(self, positions: np.ndarray) -> np.ndarray:
        """Returns the first document start at or after each of these ascending positions, or else `num_tokens`."""
        boundaries = np.full_like(positions, self.num_tokens)
        edges = np.searchsorted(positions, self._starts)
        for index in np.flatnonzero(np.diff(edges)).tolist():
            inside = slice(edges[index], edges[index + 1])  # the positions that lie in this shard
            first = self._starts[index]
            boundaries[inside] = first + self._offsets[index].search(positions[inside] - first)[1]
        return boundaries

    def to_boundary(self, position: int) -> int:
        """Returns the distance from a position below `num_tokens` to the first document start at or after it."""
        index = bisect_right(self._starts, position) - 1
        inside = position - self._starts[index]
        return int(self._offsets[index].search(inside)[1]) - inside

    def verify(self) -> None:
        """Checks every byte of the tokenizer and of this split's shards now, instead of when it is read."""
        self._verify_tokenizer()
        for array in (*self._tokens, *self._offsets):
            array.verify()

    def _verify_tokenizer(self) -> None:
        for name, sha256 in self.manifest["tokenizer"]["files"].items():
            if not os.path.isfile(path := self.tokenizer_dir / name):
                raise damaged(path, "is missing")
            if checksum(path) != sha256:
                raise damaged(path, "does not match its checksum")
