"""Decides the order in which a run reads its sources, and records it so that a resumed run keeps it."""

import math
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter

from ...configs.schema import Config
from ...data.sampling.mixture import Mixture
from ...data.sampling.stream import BLOCK_TOKENS
from .text import TokenSource

LONG_DOCUMENT_ROWS = 2  # A source whose average document fills more rows than this has its rows shuffled.


@dataclass(frozen=True)
class DataOffset:
    """Says how a run's stream is ordered, and maps the number of tokens trained on to a position in it.

    The two numbers differ only in a branch. Checkpoints store these fields under the name `origin`.
    """

    tokens: int = 0  # The run had trained on this many tokens when its present stream began.
    starts: dict[str, int] = field(default_factory=dict)  # Each source had then supplied this many.
    gaps: list[list[int]] = field(default_factory=list)  # These sorted [start, end] spans of the stream are skipped.
    by_rows: bool = False  # Each source shuffles its rows, and not only its documents.
    length_mix: list[list] = field(default_factory=list)  # This is `train.length_mix`, with positions in the stream.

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


def new_offset(config: Config, mixture: TokenSource, step: int = 0, tokens: int = 0) -> DataOffset:
    """Orders a stream that begins after this step. The mix's stages then stay, whatever steps and batches follow."""
    train = config.train
    stages: dict[int, list[list]] = {}
    for fraction in dict.fromkeys(entry[0] for entry in train.length_mix):
        position = max(0, round(fraction * train.steps) - step) * train.batch_size * train.seq_len
        # This replaces any earlier stage that has no step left.
        stages[position] = [[position, int(n), share] for begins, n, share in train.length_mix if begins == fraction]
    mix = [entry for stage in stages.values() for entry in stage]
    return DataOffset(tokens, by_rows=shuffles_rows(config, mixture), length_mix=mix)


def remaining_mix(parent: DataOffset, tokens: int, step_tokens: int) -> list[list]:
    """Returns the parent's stages of lengths for a stream that begins after `tokens`, each rounded up to a step."""
    stages: dict[int, list[list]] = {}
    for begins, entries in groupby(parent.length_mix, key=itemgetter(0)):
        position = math.ceil(max(0, begins - parent.position(tokens)) / step_tokens) * step_tokens
        stages[position] = [[position, length, share] for _, length, share in entries]
    return [entry for stage in stages.values() for entry in stage]


def shuffles_rows(config: Config, mixture: TokenSource) -> bool:
    """Resolves `data.shuffle`. Documents within `BLOCK_TOKENS` never count as long, since the stream mixes those."""
    data, train = config.data, config.train
    if not isinstance(mixture, Mixture) or data.shuffle_rows or data.shuffle == "documents":
        return False
    long = max(LONG_DOCUMENT_ROWS * train.seq_len, BLOCK_TOKENS)
    texts = [corpus for corpus in mixture.corpora.values() if not corpus.chat]
    is_asked = data.shuffle == "rows" or bool(train.length_mix)
    return any(is_asked or corpus.num_tokens > long * corpus.num_documents for corpus in texts)
