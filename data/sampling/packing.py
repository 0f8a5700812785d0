"""Packs whole conversations into rows. One that is longer than a row is truncated.

Checkpoints store positions in this order: changing it would make resumed runs repeat data.
"""

from bisect import bisect_left, insort
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch

from ...kernels.dense.cross_entropy import IGNORE
from ..store.corpus import Corpus
from ..store.shards import TARGET
from .stream import Batch, Span, check_request, join, permutation

BLOCK_TOKENS = 1 << 22  # Targets are counted in blocks of this many tokens.


class PackedStream:
    """Repeats packed rows for ever: in a new order each epoch, or in the order of packing if `seed` is None.

    A position counts the padding too. A conversation of n ids takes n - 1 inputs, since the last is only a label.
    With `splits_long`, the rest of a long conversation fills further rows, as it did in earlier releases.
    """

    def __init__(self, corpus: Corpus, seq_len: int, seed: int | None, splits_long: bool = False) -> None:
        self.corpus = corpus
        self._seq_len = seq_len
        self._seed = seed
        self._rows, self.num_too_long, self.num_lost_targets = _packed(corpus, seq_len, splits_long)
        self.tokens_per_epoch = len(self._rows) * seq_len
        self._order = lru_cache(4)(lambda epoch: permutation(len(self._rows), "packed", seed, epoch))

    def batch(self, position: int, rows: int, seq_len: int) -> Batch:
        """Returns the rows from `position` on. Each conversation is a document, and only its answers are labels."""
        check_request(position, rows, seq_len)
        return join([self._row(position + row * seq_len, seq_len) for row in range(rows)])

    def spans(self, position: int, count: int) -> list[Span]:
        """Returns where the corpus holds the inputs of one row, without its padding."""
        if position % self._seq_len or count != self._seq_len:
            raise ValueError(f"These rows are packed for seq_len={self._seq_len}, not {count} at {position}.")
        epoch, row = divmod(position // self._seq_len, len(self._rows))
        return self._rows[row if self._seed is None else int(self._order(epoch)[row])]

    def _row(self, position: int, seq_len: int) -> Batch:
        input_ids = np.full(seq_len, self.corpus.eos_token_id, np.int64)
        labels = np.full(seq_len, IGNORE, np.int64)
        edges = [0]
        for start, end in self.spans(position, seq_len):
            marked = self.corpus.read(start, end + 1).astype(np.int64)
            columns = slice(edges[-1], edges[-1] + end - start)
            input_ids[columns] = marked[:-1] & ~TARGET
            labels[columns] = np.where(marked[1:] & TARGET, marked[1:] & ~TARGET, IGNORE)
            edges.append(columns.stop)
        cu_seqlens = torch.tensor(sorted({*edges, seq_len}), dtype=torch.int32)
        return Batch(torch.from_numpy(input_ids)[None], torch.from_numpy(labels)[None], cu_seqlens)


def longest_conversation(corpus: Corpus) -> int:
    """Returns the smallest `seq_len` that truncates nothing."""
    return int(np.diff(corpus.document_edges()).max()) - 1


def count_targets(corpus: Corpus, start: int, end: int) -> int:
    blocks = range(start, end, BLOCK_TOKENS)
    return sum(int((corpus.read(first, min(first + BLOCK_TOKENS, end)) >= TARGET).sum()) for first in blocks)


@lru_cache(16)  # A run's summary, its loader and its validation all need the same packing.
def _packed(corpus: Corpus, seq_len: int, splits_long: bool) -> tuple[list[list[Span]], int, int]:
    """Returns the rows, the number of conversations that are too long for one, and the number of targets left out."""
    spans = []
    num_too_long = num_lost_targets = 0
    for start, end in pairwise(corpus.document_edges().tolist()):
        if end - 1 - start <= seq_len:
            spans.append((start, end - 1))
            continue
        num_too_long += 1
        for first in range(start, end - 1, seq_len):
            last = min(first + seq_len, end - 1)
            targets = count_targets(corpus, first + 1, last + 1)
            if first > start and not splits_long:
                num_lost_targets += targets
            elif targets:
                spans.append((first, last))
    return _best_fit(spans, seq_len), num_too_long, num_lost_targets


def _best_fit(spans: list[Span], seq_len: int) -> list[list[Span]]:
    """Puts each span, from the longest on, into the fullest row that has room for it."""
    rows: list[list[Span]] = []
    by_room: dict[int, list[list[Span]]] = {}
    rooms: list[int] = []  # the sorted keys of `by_room`
    for start, end in sorted(spans, key=lambda span: span[0] - span[1]):
        index = bisect_left(rooms, end - start)
        if index == len(rooms):
            room = seq_len
            rows.append(row := [])
        else:
            room = rooms[index]
            row = by_room[room].pop()
            if not by_room[room]:
                del by_room[room], rooms[index]
        row.append((start, end))
        room -= end - start
        if room not in by_room:
            insort(rooms, room)
        by_room.setdefault(room, []).append(row)
    return rows
