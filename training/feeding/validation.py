"""The validation loss, and for associative recall the share of right answers."""

import torch

from ...configs.schema import Config, Train
from ...data.sampling.mixture import Mixture
from ...data.sampling.packing import PackedStream
from ...data.sampling.recall import RecallTask
from ...data.sampling.stream import Batch, TokenStream, join
from ...data.store.corpus import Corpus
from ...kernels.dense.cross_entropy import IGNORE
from ..step.engine import Engine
from ..world import MeshPosition
from .text import Text


class Validator:
    """Scores each source's held-out text alone, on `tokens` of it. `val_loss` weights them by the sources' shares."""

    def __init__(self, text: Text, train: Train, mesh: MeshPosition, tokens: int, by_source: bool) -> None:
        assert isinstance(text.mixture, Mixture)
        self._batches = {name: spread_batches(corpus, train, mesh, tokens) for name, corpus in text.held_out.items()}
        self._shares = {name: float(text.mixture.shares.get(name, 1)) for name in text.held_out}
        self._by_source = by_source

    def run(self, engine: Engine) -> dict[str, float]:
        """The metrics, of which there are none without held-out text."""
        losses = {name: engine.evaluate(batches) for name, batches in self._batches.items()}
        if not losses:
            return {}
        weighted = sum(self._shares[name] * loss for name, loss in losses.items())
        metrics = {"val_loss": weighted / sum(self._shares.values())}
        if self._by_source:
            metrics |= {f"val_loss/{name}": loss for name, loss in losses.items()}
        return metrics


class SetsValidator:
    """Scores each of `validation.sets`. They have no part in `val_loss`."""

    def __init__(self, sets: dict[str, Corpus], train: Train, mesh: MeshPosition, tokens: int) -> None:
        self._batches = {name: spread_batches(corpus, train, mesh, tokens) for name, corpus in sets.items()}

    def run(self, engine: Engine) -> dict[str, float]:
        return {f"val_loss/{name}": engine.evaluate(batches) for name, batches in self._batches.items()}


class RecallValidator:
    """Scores `tokens` of rows that no seed trains on."""

    def __init__(self, task: RecallTask, train: Train, mesh: MeshPosition, tokens: int) -> None:
        stream = task.stream(seed=None)
        starts = range(0, max(1, tokens // train.seq_len) * train.seq_len, train.seq_len) if tokens else ()
        self._batches = _own_batches([stream.batch(start, 1, train.seq_len) for start in starts], train, mesh)

    def run(self, engine: Engine) -> dict[str, float]:
        if not self._batches:
            return {}
        return {"val_loss": engine.evaluate(self._batches), "val_accuracy": engine.accuracy(self._batches)}


def validator_of(text: Text, config: Config, mesh: MeshPosition) -> Validator | RecallValidator:
    tokens = config.validation.tokens if config.validation.every else 0
    if isinstance(text.mixture, RecallTask):
        return RecallValidator(text.mixture, config.train, mesh, tokens)
    by_source = bool(config.data.sources) and not config.data.validation_path
    return Validator(text, config.train, mesh, tokens, by_source)


def spread_batches(corpus: Corpus, train: Train, mesh: MeshPosition, tokens: int) -> list[Batch]:
    """This rank's share of rows that are evenly spread over the corpus, and the same for any number of ranks."""
    if corpus.chat:
        packed = PackedStream(corpus, train.seq_len, seed=0)  # shuffled, as it is packed by length
        starts = range(0, min(max(tokens, train.seq_len), packed.tokens_per_epoch) - train.seq_len + 1, train.seq_len)
        return _own_batches([packed.batch(start, 1, train.seq_len) for start in starts], train, mesh)
    stream = TokenStream(corpus, seed=None)
    seq_len = min(train.seq_len, max(corpus.num_tokens, mesh.sequence_ranks))
    count = max(1, min(tokens, corpus.num_tokens) // seq_len)
    rows = [stream.batch(row * (corpus.num_tokens // count), 1, seq_len) for row in range(count)]
    return _own_batches(rows, train, mesh)


def _own_batches(rows: list[Batch], train: Train, mesh: MeshPosition) -> list[Batch]:
    """Deals rows out to the ranks, which must all run equally many. Those that make up the number have no targets."""
    fillers = [row._replace(labels=torch.full_like(row.labels, IGNORE)) for row in rows[:1]]
    mine = (rows + fillers * (-len(rows) % mesh.data_ranks))[mesh.data_rank :: mesh.data_ranks]
    micro = train.micro_batch_size or 1
    return [join(mine[first : first + micro]) for first in range(0, len(mine), micro)]
