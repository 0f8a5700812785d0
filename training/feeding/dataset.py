"""The token stream that a run trains on, and the run's position in it."""

import logging
from dataclasses import dataclass, field, replace

from ...artifacts.checkpoint.folder import Manifest
from ...common.errors import ConfigError
from ...configs.schema import Config
from ...data.sampling.mixture import Mixture, MixtureStream, Piece
from ...data.sampling.packing import PackedStream, count_targets, longest_conversation
from ...data.sampling.recall import RecallStream, RecallTask
from ...data.sampling.row_mixture import RowMixtureStream
from ...data.sampling.rows import ShuffledRows
from ...data.store.corpus import Corpus
from .text import TokenSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataOffset:
    """Maps the number of tokens trained on to a position in the stream. The two differ only in a branch.

    Checkpoints store these fields under the name `origin`.
    """

    tokens: int = 0  # The run had trained on this many tokens when its present stream began.
    starts: dict[str, int] = field(default_factory=dict)  # Each source had then supplied this many.
    gaps: list[list[int]] = field(default_factory=list)  # These sorted [start, end] spans of the stream are skipped.

    def position(self, tokens: int) -> int:
        """Returns the stream position of the step that follows `tokens` tokens of training."""
        position = tokens - self.tokens
        for start, end in self.gaps:
            if start <= position:
                position += end - start
        return position

    def skipping(self, tokens: list[int], length: int) -> "DataOffset":
        """Returns an offset that also skips the `length` tokens that would follow each count in `tokens`."""
        gaps = [[self.position(before), self.position(before) + length] for before in tokens]
        return replace(self, gaps=sorted(self.gaps + gaps))


NO_OFFSET = DataOffset()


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
        self._keys = {name: _stream_key(corpus, seq_len, splits_long) for name, corpus in self.corpora.items()}
        self.starts = {name: offset.starts.get(key, 0) for name, key in self._keys.items()}

        self._stream: MixtureStream | RowMixtureStream | RecallStream
        if isinstance(mixture, RecallTask):
            self._stream = mixture.stream(seed)
        elif self.has_chat:
            self._stream = RowMixtureStream(mixture, seed, seq_len, self.starts, splits_long)
        else:
            self._stream = MixtureStream(mixture, seed, self.starts)
        self._sources = {} if isinstance(self._stream, RecallStream) else self._stream.streams
        self.packed = {name: stream for name, stream in self._sources.items() if isinstance(stream, PackedStream)}
        window = config.data.shuffle_rows
        self.rows = ShuffledRows(self._stream, seq_len, window, seed) if window else self._stream
        self._window_tokens = window * seq_len

    def source_tokens(self, tokens: int) -> dict[str, int]:
        """Returns how many tokens each source has supplied, by its name."""
        return self._source_tokens_at(self.offset.position(tokens))

    def epochs(self, tokens: int) -> dict[str, float]:
        return {name: n / self._sources[name].tokens_per_epoch for name, n in self.source_tokens(tokens).items()}

    def source_offsets(self, tokens: int) -> dict[str, int]:
        """Returns the `DataOffset.starts` of a branch with other data, for all that this run and its parents read.

        Shuffled rows come from all over their window, so the branch continues after the window's end.
        """
        position = self.offset.position(tokens)
        position += -position % (self._window_tokens or 1)
        return self.offset.starts | {self._keys[name]: n for name, n in self._source_tokens_at(position).items()}

    def row_pieces(self, position: int, seq_len: int) -> list[Piece]:
        """Returns the spans of the sources that make up the row at a stream position."""
        if isinstance(self._stream, RecallStream):
            return []
        unshuffled = self.rows.source_of(position) if isinstance(self.rows, ShuffledRows) else position
        return self._stream.pieces(unshuffled, seq_len)

    def _source_tokens_at(self, position: int) -> dict[str, int]:
        return {} if isinstance(self._stream, RecallStream) else self._stream.tokens_by_source(position)


def _stream_key(corpus: Corpus, seq_len: int, splits_long: bool) -> str:
    """Identifies a source's stream whatever the source's name. The rows of conversations depend on their packing."""
    if not corpus.chat:
        return corpus.fingerprint
    is_truncated = not splits_long and longest_conversation(corpus) > seq_len
    return f"{corpus.fingerprint}:{seq_len}{':truncated' if is_truncated else ''}"


def check_dataset(config: Config, dataset: TrainingDataset) -> None:
    """Refuses settings that cannot work with masked targets or with packed conversations."""
    train = config.train
    is_sliced = config.parallel.sequence > 1 or (train.segment_len or train.seq_len) < train.seq_len
    if dataset.has_masks and train.precision == "fp8" and is_sliced:
        raise ConfigError(
            "FP8 scales a slice's gradients by those of its own targets, and with this data a slice may have none. "
            "Set train.precision=bf16, or leave out train.segment_len and parallel.sequence."
        )
    if dataset.has_chat and not config.data.reset_documents:
        raise ConfigError("Packed conversations would see each other. Set data.reset_documents=true.")
    if dataset.has_chat and train.length_warmup:
        raise ConfigError("Conversations are packed for one length. Set train.length_warmup=[].")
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
