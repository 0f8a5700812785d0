"""Generates endless rows of multi-query associative recall (arXiv 2312.04927), which tests only a mixer's memory.

A row states its pairs of a key and a value, and then asks for each key once, in another order. The targets are the
values that those queries stand for. With two pairs:

    input_ids   k7  v5  k2  v9  _   _   k2  _   k7  _
    labels                              v9      v5
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from ...kernels.dense.cross_entropy import IGNORE
from ..store.shards import digest
from ..tokenizer import END_OF_TEXT, Encoder
from .stream import Batch, check_request

BLANK, END = 0, 1  # BLANK stands between the queries. END is in no row, but a tokenizer needs one
TOKENS_A_PAIR = 4


class RecallTask:
    """Takes the place of a run's `Mixture`. A row that is too short for all `pairs` has as many as fit."""

    def __init__(self, pairs: int, vocab_size: int) -> None:
        self.pairs = pairs
        self.chat = None
        self.vocab_size = vocab_size
        self.keys = range(END + 1, vocab_size // 2)
        self.values = range(vocab_size // 2, vocab_size)
        self.fingerprint = digest(["recall", pairs, vocab_size])
        self._folder = tempfile.TemporaryDirectory()
        self.tokenizer_dir = Path(self._folder.name)
        self._write_tokenizer()
        self.tokenizer_fingerprint = Encoder(str(self.tokenizer_dir)).fingerprint

    def stream(self, seed: int | None) -> "RecallStream":
        """Returns the rows of a seed. The seed None gives the validation rows, which no run trains on."""
        return RecallStream(self, seed)

    def _write_tokenizer(self) -> None:
        """Spells the ids as words, so that the run can be exported and prompted like any other."""
        from transformers import PreTrainedTokenizerFast

        words = [
            "_",
            END_OF_TEXT,
            *(f"k{n}" for n in range(len(self.keys))),
            *(f"v{n}" for n in range(len(self.values))),
        ]
        backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, unk_token="_"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT)
        tokenizer.save_pretrained(self.tokenizer_dir)


class RecallStream:
    def __init__(self, task: RecallTask, seed: int | None) -> None:
        self._task = task
        self._entropy = [0] if seed is None else [1, seed]

    def batch(self, position: int, rows: int, seq_len: int) -> Batch:
        """Returns the rows from `position` on. A row depends only on the seed, its position and its length."""
        check_request(position, rows, seq_len)
        input_ids = np.full((rows, seq_len), BLANK, np.int64)
        labels = np.full((rows, seq_len), IGNORE, np.int64)
        for row in range(rows):
            generator = np.random.default_rng([*self._entropy, position + row * seq_len])
            self._fill(input_ids[row], labels[row], generator)
        cu_seqlens = torch.arange(rows + 1, dtype=torch.int32) * seq_len
        return Batch(torch.from_numpy(input_ids), torch.from_numpy(labels), cu_seqlens)

    def _fill(self, input_ids: np.ndarray, labels: np.ndarray, generator: np.random.Generator) -> None:
        task = self._task
        pairs = min(task.pairs, len(input_ids) // TOKENS_A_PAIR)
        keys = task.keys.start + generator.choice(len(task.keys), pairs, replace=False)
        values = generator.integers(task.values.start, task.values.stop, pairs)  # may repeat, so none can be ruled out
        stated = 2 * pairs
        input_ids[0:stated:2] = keys
        input_ids[1:stated:2] = values
        queries = stated + 2 * generator.choice((len(input_ids) - stated) // 2, pairs, replace=False)
        input_ids[queries] = keys
        labels[queries] = values
