"""The token stream that a run trains on, and the run's position in it."""

import logging
from collections.abc import Iterator
from itertools import pairwise

from ...artifacts.checkpoint.folder import Manifest
from ...common.errors import ConfigError
from ...configs.schema import Config
from ...data.sampling.mixture import Mixture, MixtureStream, Piece
from ...data.sampling.packing import PackedStream, count_targets, longest_conversation
from ...data.sampling.recall import RecallStream, RecallTask
from ...data.sampling.retrieval import RetrievalStream
from ...data.sampling.row_mixture import RowMixtureStream
from ...data.sampling.row_stream import LengthShare, RowStream
from ...data.sampling.rows import ShuffledRows
from ...data.sampling.stream import Stream
from ...data.store.corpus import Corpus
from .order import NO_OFFSET, DataOffset
from .text import TokenSource

log = logging.getLogger(__name__)


def splits_long_conversations(saved: Manifest | None) -> bool:
    """Tells whether an earlier release began a checkpoint's stream, and so split the conversations that we truncate."""
    return bool(saved and saved.chat and not saved.chat.get("truncates"))


class TrainingDataset:
    """Mixes a run's sources into one stream of rows. In every method, `tokens` counts the tokens trained on so far."""

    def __init__(
        self, mixture: TokenSource, config: Config, offset: DataOffset = NO_OFFSET, splits_long: bool = False
    ) -> None:
        self.mixture = mixture
        self.splits_long = splits_long
        self.chat = mixture.chat and mixture.chat | {"truncates": not splits_long}  # Checkpoints store this.
        self.offset = offset
        self.corpora = mixture.corpora if isinstance(mixture, Mixture) else {}
        self.has_chat = any(corpus.chat for corpus in self.corpora.values())
        self.has_masks = self.has_chat or isinstance(mixture, RecallTask)  # Only some tokens are targets.
        seed, seq_len = config.run.seed, config.train.seq_len
        self.retrieval = mixture.retrieval if isinstance(mixture, Mixture) else None
        self.source_names = [*self.corpora, *([self.retrieval.name] if self.retrieval else [])]
        self._keys = {name: _stream_key(corpus, seq_len, splits_long) for name, corpus in self.corpora.items()}
        self.starts = {name: offset.starts.get(key, 0) for name, key in self._keys.items()}
        # Rows of one length have an order that a branch with other weights can continue, also within a window.
        shuffled = [name for name, corpus in self.corpora.items() if offset.by_rows and not corpus.chat]
        self._row_keys = {name: f"{self._keys[name]}:rows:{seq_len}" for name in shuffled if not offset.length_mix}
        self._firsts = {name: self.starts[name] for name in shuffled}
        self.continues_rows = {name: key for name, key in self._row_keys.items() if key in offset.starts}
        for name, key in self.continues_rows.items():
            self.starts[name], self._firsts[name] = offset.starts[key], offset.starts[f"{key}:first"]

        self._stream: MixtureStream | RowMixtureStream | RecallStream
        if isinstance(mixture, RecallTask):
            self._stream = mixture.stream(seed)
        elif self.has_chat or offset.by_rows:
            mix = [LengthShare(*entry) for entry in offset.length_mix]
            self._stream = RowMixtureStream(mixture, seed, seq_len, self.starts, splits_long, self._firsts, mix)
        else:
            self._stream = MixtureStream(mixture, seed, self.starts)
        self._sources = {} if isinstance(self._stream, RecallStream) else self._stream.streams
        self.packed = {name: stream for name, stream in self._sources.items() if isinstance(stream, PackedStream)}
        window = config.data.shuffle_rows
        self._text = ShuffledRows(self._stream, seq_len, window, seed) if window else self._stream
        self.rows: Stream = self._text
        if self.retrieval:
            self.rows = RetrievalStream(self._text, self.retrieval, seed, offset.tokens)
        self._window_tokens = window * seq_len

    def source_tokens(self, tokens: int) -> dict[str, int]:
        """Returns how many tokens each corpus has supplied, by its name, including those that facts have replaced."""
        return self._source_tokens_at(self.offset.position(tokens))

    def epochs(self, tokens: int) -> dict[str, float]:
        return {name: n / self._sources[name].tokens_per_epoch for name, n in self.source_tokens(tokens).items()}

    def source_offsets(self, tokens: int) -> dict[str, int]:
        """Returns the `DataOffset.starts` of a branch with other data, for all that this run and its parents read.

        Shuffled rows come from all over their window, so a branch with another order continues after its end.
        """
        position = self.offset.position(tokens)
        position += -position % (self._window_tokens or 1)
        outdated = tuple(f"{key}:rows:" for key in self._keys.values())
        offsets = {key: n for key, n in self.offset.starts.items() if not key.startswith(outdated)}
        for name, n in self._source_tokens_at(position).items():
            source = self._sources[name]
            offsets[self._keys[name]] = source.window_end(n) if isinstance(source, RowStream) else n
            if key := self._row_keys.get(name):
                offsets |= {key: n, f"{key}:first": self._firsts[name]}
        return offsets

    def row_pieces(self, position: int, seq_len: int) -> list[Piece]:
        """Returns the spans of the sources that make up the row at a stream position."""
        if isinstance(self._stream, RecallStream):
            return []
        unshuffled = self._text.source_of(position) if isinstance(self._text, ShuffledRows) else position
        pieces = self._stream.pieces(unshuffled, seq_len)
        if isinstance(self.rows, RetrievalStream):
            return list(_with_facts(pieces, self.rows.columns(position, seq_len), self.source_names[-1]))
        return pieces

    def _source_tokens_at(self, position: int) -> dict[str, int]:
        return {} if isinstance(self._stream, RecallStream) else self._stream.tokens_by_source(position)


def _with_facts(pieces: list[Piece], facts: list[range], name: str) -> Iterator[Piece]:
    """Replaces these columns of a row's pieces with pieces of the source `name`, which count from each fact's start."""
    column = 0
    for source, start, end in pieces:
        last = column + end - start
        edges = {edge for fact in facts for edge in (fact.start, fact.stop) if column < edge < last}
        for low, high in pairwise(sorted({column, *edges, last})):
            is_fact = any(low in fact for fact in facts)
            yield Piece(name, 0, high - low) if is_fact else Piece(source, start + low - column, start + high - column)
        column = last


def _stream_key(corpus: Corpus, seq_len: int, splits_long: bool) -> str:
    """Identifies a source's stream whatever the source's name. The rows of conversations depend on their packing."""
    if not corpus.chat:
        return corpus.fingerprint
    is_truncated = not splits_long and longest_conversation(corpus) > seq_len
    return f"{corpus.fingerprint}:{seq_len}{':truncated' if is_truncated else ''}"


def check_dataset(config: Config, dataset: TrainingDataset) -> None:
    """Refuses settings that cannot work with masked targets, with packed conversations or with synthetic facts."""
    train = config.train
    is_sliced = config.parallel.sequence > 1 or (train.segment_len or train.seq_len) < train.seq_len
    if dataset.has_masks and train.precision == "fp8" and is_sliced:
        raise ConfigError(
            "FP8 scales a slice's gradients by those of its own targets, and with this data a slice may have none. "
            "Set train.precision=bf16, or leave out train.segment_len and parallel.sequence."
        )
    if dataset.has_chat and not config.data.reset_documents:
        raise ConfigError("Packed conversations would see each other. Set data.reset_documents=true.")
    if dataset.has_chat and (train.length_warmup or train.length_mix):
        key = "length_mix" if train.length_mix else "length_warmup"
        raise ConfigError(f"Conversations are packed for one length. Set train.{key}=[].")
    if retrieval := dataset.retrieval:
        remove = f"remove the source {retrieval.name}"
        if dataset.has_chat:
            raise ConfigError(f"Synthetic facts would damage conversations. Train on text alone, or {remove}.")
        if train.seq_len < retrieval.shortest_document:
            raise ConfigError(
                f"A synthetic fact and its repeat take about {retrieval.shortest_document} tokens. "
                f"Raise train.seq_len={train.seq_len}, or {remove}."
            )
    for name, packed in dataset.packed.items():
        if packed.num_too_long:
            _report_too_long(packed, f"the source {name}" if config.data.sources else "the data", train.seq_len)


def _report_too_long(packed: PackedStream, source: str, seq_len: int) -> None:
    """Says what truncating a source's conversations loses, and refuses to lose more than half of its targets."""
    corpus, lost = packed.corpus, packed.num_lost_targets
    cause = (
        f"{packed.num_too_long:,} of the {corpus.num_documents:,} conversations in {source} are longer than "
        f"train.seq_len={seq_len}."
    )
    if not lost:  # Every conversation ends with a target, so these are split.
        log.warning("%s This run keeps splitting them, as the release that began it did.", cause)
        return
    targets = count_targets(corpus, 0, corpus.num_tokens)
    message = (
        f"{cause} Truncating them leaves out {lost:,} of its {targets:,} targets. "
        f"All of them fit with train.seq_len={longest_conversation(corpus)}."
    )
    if 2 * lost > targets:
        raise ConfigError(f"{message} Raise train.seq_len, or shorten the conversations.")
    log.warning("%s", message)
