"""The built-in callbacks, which score held-out text and tasks."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ...configs.schema import Train
from ...data.sampling.packing import PackedStream
from ...data.sampling.recall import RecallTask
from ...data.sampling.stream import Batch, TokenStream, join
from ...data.store.corpus import Corpus
from ...kernels.dense.cross_entropy import IGNORE
from ..feeding.text import Text
from ..step.engine import Engine
from ..world import MeshPosition
from .base import Callback, Run

log = logging.getLogger(__name__)

TaskScorer = Callable[[Engine, Path], dict[str, float]]  # It gets the model in training and its run folder.


class Validation(Callback):
    """Scores each source's held-out text and each of `validation.sets`, on `validation.tokens` of it.

    `val_loss` is the mean of the sources' losses, weighted by their shares of the mixture.
    """

    def __init__(self, run: Run, text: Text) -> None:
        super().__init__(run)
        train, mesh, tokens = run.config.train, run.engine.mesh, run.config.validation.tokens
        self._sets = _batches_by_name(text.sets, train, mesh, tokens)
        if isinstance(text.mixture, RecallTask):
            stream = text.mixture.stream(seed=None)  # No seed trains on these rows.
            starts = range(0, max(1, tokens // train.seq_len) * train.seq_len, train.seq_len)
            self._sources = {"recall": _own_batches([stream.batch(x, 1, train.seq_len) for x in starts], train, mesh)}
            self._shares = {"recall": 1.0}
        else:
            self._sources = _batches_by_name(text.held_out, train, mesh, tokens)
            self._shares = {name: float(text.mixture.shares.get(name, 1)) for name in self._sources}

    def after_step(self, step: int, metrics: Mapping[str, Any]) -> dict[str, float] | None:
        return self.scores() if self.run.is_due(step, self.run.config.validation.every) else None

    def scores(self) -> dict[str, float]:
        engine, data = self.run.engine, self.run.config.data
        losses = {name: engine.evaluate(batches) for name, batches in self._sources.items()}
        scores = {}
        if losses:
            scores["val_loss"] = sum(self._shares[name] * x for name, x in losses.items()) / sum(self._shares.values())
        if data.recall_pairs:
            scores["val_accuracy"] = engine.accuracy(self._sources["recall"])
        if data.sources and not data.validation_path:
            scores |= {f"val_loss/{name}": loss for name, loss in losses.items()}
        return scores | {f"val_loss/{name}": engine.evaluate(batches) for name, batches in self._sets.items()}


class TaskScores(Callback):
    """Scores `validation.tasks`."""

    def __init__(self, run: Run, score: TaskScorer) -> None:
        super().__init__(run)
        self._score = score

    def is_slow(self, step: int) -> bool:
        return self.run.is_due(step, self.run.config.validation.tasks_every)

    def after_step(self, step: int, metrics: Mapping[str, Any]) -> dict[str, float] | None:
        engine = self.run.engine
        return engine.world.on_all(lambda: self._score(engine, self.run.path))[0] if self.is_slow(step) else None


def _batches_by_name(
    corpora: dict[str, Corpus], train: Train, mesh: MeshPosition, tokens: int
) -> dict[str, list[Batch]]:
    batches = {name: spread_batches(corpus, train, mesh, tokens) for name, corpus in corpora.items()}
    for name in [name for name, found in batches.items() if not found]:
        log.warning("Not validating on %s, whose held-out answers all begin after train.seq_len tokens.", name)
        del batches[name]
    return batches


def spread_batches(corpus: Corpus, train: Train, mesh: MeshPosition, tokens: int) -> list[Batch]:
    """Returns this rank's batches of rows that are evenly spread over the corpus, whatever the number of ranks."""
    if corpus.chat:
        packed = PackedStream(corpus, train.seq_len, seed=0)  # Packing sorts by length, so a seed shuffles it.
        starts = range(0, min(max(tokens, train.seq_len), packed.tokens_per_epoch) - train.seq_len + 1, train.seq_len)
        return _own_batches([packed.batch(start, 1, train.seq_len) for start in starts], train, mesh)
    stream = TokenStream(corpus, seed=None)
    seq_len = min(train.seq_len, max(corpus.num_tokens, mesh.sequence_ranks))
    count = max(1, min(tokens, corpus.num_tokens) // seq_len)
    rows = [stream.batch(row * (corpus.num_tokens // count), 1, seq_len) for row in range(count)]
    return _own_batches(rows, train, mesh)


def _own_batches(rows: list[Batch], train: Train, mesh: MeshPosition) -> list[Batch]:
    """Splits rows between the ranks, which must all run equally many. Rows that only pad the count have no targets."""
    fillers = [row._replace(labels=torch.full_like(row.labels, IGNORE)) for row in rows[:1]]
    mine = (rows + fillers * (-len(rows) % mesh.data_ranks))[mesh.data_rank :: mesh.data_ranks]
    micro = train.micro_batch_size or 1
    return [join(mine[first : first + micro]) for first in range(0, len(mine), micro)]
