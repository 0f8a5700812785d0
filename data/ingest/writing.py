"""Writes one job's documents into the shards of their splits, up to a budget of tokens."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..store.jobs import Job
from ..store.shards import Shard, ShardWriter
from .recipe import Recipe

SPLITS = ("train", "validation")
MIN_DOCUMENT_TOKENS = 2  # one token of text and the end-of-text token


@dataclass
class Written:
    """The shards of each split, and how many empty documents were left out of them."""

    splits: dict[str, list[Shard]]
    num_skipped: int

    @classmethod
    def from_records(cls, records: list[dict[str, Any]]) -> Self:
        """Joins the work of any number of jobs, in their order."""
        written = cls(splits={name: [] for name in SPLITS}, num_skipped=0)
        for record in records:
            written.num_skipped += record["num_skipped"]
            for name, shards in written.splits.items():
                shards += [Shard(**fields) for fields in record["splits"][name]]
        return written

    @property
    def shards(self) -> list[Shard]:
        return [shard for shards in self.splits.values() for shard in shards]

    def fields(self) -> dict[str, Any]:
        """Returns the keys that a job's record and the manifest store."""
        splits = {name: [asdict(shard) for shard in shards] for name, shards in self.splits.items()}
        return {"num_skipped": self.num_skipped, "splits": splits}


class SplitWriter:
    """Appends to the shards in `start`. It skips empty documents, holds some out, and cuts the one at the budget.

    A conversation is never cut, and all of its sequences go into the same split.
    """

    def __init__(self, folder: Path, job: Job, recipe: Recipe, start: Written) -> None:
        self.num_tokens = sum(shard.num_tokens for shard in start.shards)
        self._num_skipped = start.num_skipped
        self._recipe = recipe
        self._budget = recipe.budget(job)
        with ExitStack() as stack:
            self._writers = {
                name: stack.enter_context(ShardWriter(folder, job.shard_prefix(name), recipe.dtype, shards))
                for name, shards in start.splits.items()
            }
            self._open_files = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open_files.close()

    @property
    def is_full(self) -> bool:
        return self._budget is not None and self._budget - self.num_tokens < MIN_DOCUMENT_TOKENS

    def add(self, documents: list[np.ndarray]) -> None:
        for document in documents:
            if self.is_full:
                return
            if len(document) < MIN_DOCUMENT_TOKENS:
                self._num_skipped += 1
                continue
            fraction = self._recipe.fraction
            held_out = fraction > 0 and self._recipe.draw(documents[0] if self._recipe.chat else document) < fraction
            if self._budget is not None and len(document) > (room := self._budget - self.num_tokens):
                if self._recipe.has_mask:
                    self._budget = self.num_tokens
                    return
                document = np.append(document[: room - 1], document[-1])
            self._writers["validation" if held_out else "train"].add(document)
            self.num_tokens += len(document)

    def sync(self) -> Written:
        """Flushes all documents to disk, and returns the state to resume from."""
        for writer in self._writers.values():
            writer.sync()
        return Written({name: writer.shards for name, writer in self._writers.items()}, self._num_skipped)

    def seal(self) -> Written:
        """Finishes the open shards."""
        return Written({name: writer.seal() for name, writer in self._writers.items()}, self._num_skipped)
