"""Reads a corpus as an endless, shuffled stream of tokens, and cuts batches from it.

The corpus is divided into blocks of about `BLOCK_TOKENS`, with each edge moved on to the next document's start, and
into at most `LANES` equal stretches. A window takes one run of `RUN_BLOCKS` blocks from every lane and shuffles them.
An epoch is the series of windows that goes once round each lane, from a seeded starting run. The part of a lane that is
read before any window is contiguous, so a position is found without a table that grows with the corpus.

Checkpoints store positions in this order: changing it, or the constants, would make resumed runs repeat data.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ..store.corpus import Corpus
from ..store.shards import digest

BLOCK_TOKENS = 512
MIN_BLOCKS = 256  # a small corpus gets smaller blocks, so that it is shuffled too
RUN_BLOCKS = 64
LANES = 1024
# A stream caches the block tables of as many windows as hold this many documents, because shuffled rows read all over
# them. Unlike the constants above, this does not affect the order.
CACHED_DOCUMENTS = 1 << 18

Span = tuple[int, int]  # a start and an end in a corpus


class Batch(NamedTuple):
    input_ids: torch.Tensor  # int64 [rows, seq_len]
    labels: torch.Tensor  # int64 [rows, seq_len]: the token after each input
    cu_seqlens: torch.Tensor  # int32: where rows and documents start in the flattened inputs, then their total


class Stream(Protocol):
    """Serves batches by their position in an endless series of tokens."""

    def batch(self, position: int, rows: int, seq_len: int) -> Batch: ...


class TokenStream:
    """Repeats a corpus for ever: in a new order each epoch, or in stored order if `seed` is None."""

    def __init__(self, corpus: Corpus, seed: int | None) -> None:
        if corpus.chat:
            raise ValueError(f"{corpus.path} holds conversations, which a PackedStream reads.")
        self.corpus = corpus
        self.seed = None if seed is None else int(seed)
        self.tokens_per_epoch = corpus.num_tokens
        self._block = min(BLOCK_TOKENS, max(1, corpus.num_tokens // MIN_BLOCKS))
        self._run = self._block * RUN_BLOCKS
        runs = ceil_div(corpus.num_tokens, self._run)
        self._num_windows = ceil_div(runs, LANES)
        self._lanes = np.arange(0, runs, self._num_windows)  # the first run of each
        self._lane_tokens = np.diff(corpus.next_boundary(self._lanes * self._run), append=corpus.num_tokens)
        self._run_boundaries = lru_cache(4)(lambda *place: corpus.next_boundary(self._run_starts(*place)))
        cached = 8 + min(self._num_windows, CACHED_DOCUMENTS * self._num_windows // corpus.num_documents)
        self._tokens_before = lru_cache(256 + cached)(self._count_tokens_before)
        self._window = lru_cache(cached)(self._shuffle_window)

    def batch(self, position: int, rows: int, seq_len: int) -> Batch:
        """Row i holds the `seq_len` tokens from `position + i * seq_len` on. The result depends on nothing else."""
        check_request(position, rows, seq_len)
        return make_batch(self.read(position, rows * seq_len + 1), seq_len, self.corpus.eos_token_id)

    def read(self, position: int, count: int) -> np.ndarray:
        """Returns the `count` ids from `position` on."""
        return np.concatenate([self.corpus.read(start, end) for start, end in self.spans(position, count)])

    def spans(self, position: int, count: int) -> list[Span]:
        """Returns where the corpus holds the `count` ids from `position` on."""
        spans = []
        end = position + count
        while position < end:
            epoch, offset = divmod(int(position), self.tokens_per_epoch)
            wanted = min(end - position, self.tokens_per_epoch - offset)
            for start, stop in self._spans(epoch, offset, wanted):
                spans.append((start, stop))
                position += stop - start
        return spans

    def next_boundary(self, position: int) -> int:
        """Returns the first start of a document at or after `position`."""
        epoch, offset = divmod(position, self.tokens_per_epoch)
        start, _ = self._spans(epoch, offset, count=1)[0]
        return position + self.corpus.to_boundary(start)

    def _spans(self, epoch: int, offset: int, count: int) -> list[list[int]]:
        """Returns the spans of an epoch's `count` tokens from `offset` on, up to the end of their first window."""
        if self.seed is None:
            return [[offset, offset + count]]
        blocks, edges = self._window(epoch, self._window_at(epoch, offset))
        end = min(offset + count, edges[-1])
        first = edges.searchsorted(offset, "right") - 1
        last = edges.searchsorted(end)
        spans = blocks[first:last].tolist()
        spans[0][0] += int(offset - edges[first])  # the outer blocks are wanted only in part
        spans[-1][1] -= int(edges[last] - end)
        return spans

    def _window_at(self, epoch: int, offset: int) -> int:
        """Returns the window that holds an epoch's token `offset`.

        Windows are of nearly one size, and each probe touches every lane, so the search widens from a guess.
        """
        before = partial(self._tokens_before, epoch)
        guess = offset * self._num_windows // self.tokens_per_epoch
        low = guess
        high = guess + 1
        while before(low) > offset:
            high = low
            low = max(2 * low - guess - 1, 0)
        while high < self._num_windows and before(high) <= offset:
            low = high
            high = min(2 * high - guess, self._num_windows)
        return low + bisect_right(range(low + 1, high), offset, key=before)

    def _run_starts(self, epoch: int, window: int) -> np.ndarray:
        """Returns the position of each lane's run in a window, before it is moved to a document's start."""
        phases = _random(len(self._lanes), self.seed, epoch)
        return (self._lanes + (phases + window) % self._num_windows) * self._run

    def _count_tokens_before(self, epoch: int, window: int) -> int:
        """Counts an epoch's tokens before a window, by summing the range that has been read of each lane."""
        first = self._run_starts(epoch, 0)
        current = self._run_starts(epoch, window)
        arcs = self._run_boundaries(epoch, window) - self._run_boundaries(epoch, 0)
        wrapped = current < first  # these lanes have passed their end and begun again
        return int(arcs.sum() + self._lane_tokens[wrapped].sum())

    def _shuffle_window(self, epoch: int, window: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a window's blocks as [start, end] in the corpus, and the offsets of their edges in the epoch."""
        grid = self._run_starts(epoch, window)[:, None] + np.arange(RUN_BLOCKS + 1) * self._block
        cuts = self.corpus.next_boundary(grid.ravel()).reshape(grid.shape)
        starts, ends = cuts[:, :-1], cuts[:, 1:]
        blocks = np.stack([starts, ends], axis=-1)[starts < ends]  # a long document leaves blocks empty
        blocks = blocks[permutation(len(blocks), self.seed, epoch, window)]
        lengths = blocks[:, 1] - blocks[:, 0]
        edges = np.cumsum(np.append(self._tokens_before(epoch, window), lengths))
        return blocks, edges


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def check_request(position: int, rows: int, seq_len: int) -> None:
    if position < 0 or rows < 1 or seq_len < 1:
        raise ValueError(f"Need position >= 0, rows >= 1 and seq_len >= 1, not {position}, {rows} and {seq_len}.")


def make_batch(tokens: np.ndarray, seq_len: int, eos_token_id: int, jumps: Sequence[int] = ()) -> Batch:
    """Cuts whole rows and one more token into a batch. `jumps` are further indices that get a boundary."""
    starts = tokens == eos_token_id  # as an input, end-of-text opens the document that it predicts
    starts[::seq_len] = True
    starts[list(jumps)] = True
    return Batch(
        input_ids=torch.from_numpy(tokens[:-1].astype(np.int64)).view(-1, seq_len),
        labels=torch.from_numpy(tokens[1:].astype(np.int64)).view(-1, seq_len),
        cu_seqlens=torch.from_numpy(np.flatnonzero(starts).astype(np.int32)),
    )


def join(rows: Sequence[Batch], seq_len: int | None = None) -> Batch:
    """Concatenates batches that have one row each. With `seq_len`, shorter ones are packed into rows of that length."""
    seq_len = seq_len or rows[0].input_ids.shape[1]
    offsets = accumulate((row.input_ids.shape[1] for row in rows), initial=0)
    ends = [row.cu_seqlens[1:] + offset for row, offset in zip(rows, offsets)]
    return Batch(
        input_ids=torch.cat([row.input_ids for row in rows], 1).view(-1, seq_len),
        labels=torch.cat([row.labels for row in rows], 1).view(-1, seq_len),
        cu_seqlens=torch.cat([rows[0].cu_seqlens[:1], *ends]),
    )


def permutation(count: int, *key: int | str | None) -> np.ndarray:
    """Returns the numbers below `count`, in an order that depends on `key` alone."""
    return np.argsort(_random(count, *key), kind="stable")


def _random(count: int, *key: int | str | None) -> np.ndarray:
    """Draws 62-bit integers from PCG64's raw output, which, unlike NumPy's shuffles, is the same in every release."""
    generator = np.random.PCG64(int(digest(key), 16))
    return (generator.random_raw(count) >> np.uint64(2)).astype(np.int64)
