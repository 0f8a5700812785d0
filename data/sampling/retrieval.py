"""Plants synthetic facts in real text, each twice in one document, so that a model learns to retrieve from all of it.

A fact is a line such as `The code of amber is 48213.` with a random key and value, so only its first occurrence
predicts the value in its second. Facts replace tokens of the text, and so change no row's shape and no position.

A resumed run must draw the same facts. So all draws use `random.Random.random`, whose sequence Python keeps fixed.
"""

import random
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import TypeVar

import numpy as np
import torch

from ..store.shards import digest
from ..tokenizer import Encoder
from .stream import Batch, Stream

T = TypeVar("T")

# The first is the usual wording of `tnl eval needle`. Its other wording, and RULER's, must stay out of this list.
WORDINGS = (
    "\nThe code of {key} is {value}.\n",
    "\nThe value for {key} was {value}.\n",
    "\n{key} = {value}\n",
    "\n{key}: {value}\n",
    "\n# {key} maps to {value}\n",
    '\n"{key}" means "{value}"\n',
)
INVENTED_WORDINGS = 0.3  # This share of the wordings is made of random words, so that a model relies on none.
FACTS_PER_WORDING = 4  # These differ only in key and value, so that the key must tell them apart.
WHOLE_WORD = re.compile(r"[Ġ▁]([a-z]{3,10})")  # A byte-level or a SentencePiece vocabulary marks a word's start so.
FEWEST_WORDS = 1000  # A tokenizer with fewer whole words gets words that are made of syllables.
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


class Retrieval:
    """A source of synthetic facts that makes up `share` of a mixture's tokens, on average."""

    def __init__(self, name: str, share: Fraction, tokenizer_dir: Path) -> None:
        self.name = name
        self.share = share
        self._encoder = Encoder(str(tokenizer_dir))
        matches = map(WHOLE_WORD.fullmatch, self._encoder.tokenizer.get_vocab())
        self._words = sorted({match[1] for match in matches if match})
        if len(self._words) < FEWEST_WORDS:
            self._words = [first + second for first in SYLLABLES for second in SYLLABLES]

    @cached_property
    def shortest_document(self) -> int:
        """The tokens that a document needs to hold a typical fact twice."""
        facts = self._facts(random.Random(0))
        return 2 * int(median(len(next(facts)) for _ in range(101))) + 1

    def plan(self, bounds: Sequence[int], generator: random.Random) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the column and the ids of each occurrence of a fact, in order, given a row's document bounds."""
        facts = self._facts(generator)
        for start, end in pairwise(bounds):
            room = end - start - 1  # The first token stays, since it may be the one that opens the document.
            budget = float(self.share) * (end - start)
            occurrences = []
            while budget > 0:
                size = 2 * len(fact := next(facts))
                if size > room or generator.random() * size >= budget:  # The last fact is left to chance.
                    break
                distance = generator.random()  # All distances are equally likely, including the longest.
                first = generator.random() * (1 - distance)
                occurrences += [(first, fact), (first + distance, fact)]
                room -= size
                budget -= size
            column = start + 1
            for depth, fact in sorted(occurrences, key=lambda occurrence: occurrence[0]):
                yield column + round(depth * room), fact
                column += len(fact)

    def _facts(self, generator: random.Random) -> Iterator[np.ndarray]:
        def words(most: int) -> str:
            return " ".join(_pick(generator, self._words) for _ in range(_pick(generator, range(1, most + 1))))

        def value(kind: str) -> str:
            if kind == "words":
                return f"{words(1)} {words(3)}"
            digits = "0123456789abcdef" if kind == "hex" else "0123456789"
            return "".join(_pick(generator, digits) for _ in range(_pick(generator, range(4, 9))))

        while True:
            is_invented = generator.random() < INVENTED_WORDINGS
            wording = f"\n{words(3)} {{key}} {words(2)} {{value}}\n" if is_invented else _pick(generator, WORDINGS)
            kind = _pick(generator, ("number", "number", "hex", "words"))
            for _ in range(FACTS_PER_WORDING):
                yield self._encoder.encode([wording.format(key=words(2), value=value(kind))])[0][:-1]


class RetrievalStream:
    """Plants facts in the rows of another stream. They depend only on `key`, and on a row's position and documents."""

    def __init__(self, stream: Stream, retrieval: Retrieval, *key: int) -> None:
        self._stream = stream
        self._retrieval = retrieval
        self._key = key

    def batch(self, position: int, rows: int, seq_len: int) -> Batch:
        """Returns the rows from `position` on. A fact's last token, and the one before it begins, keep their labels."""
        batch = self._stream.batch(position, rows, seq_len)
        for row in range(rows):
            for column, fact in self._plan(batch, position, row):
                ids = torch.from_numpy(fact.astype(np.int64))
                batch.input_ids[row, column : column + len(ids)] = ids
                batch.labels[row, column : column + len(ids) - 1] = ids[1:]
        return batch

    def columns(self, position: int, seq_len: int) -> list[range]:
        """Returns where the row at `position` has facts."""
        plan = self._plan(self._stream.batch(position, 1, seq_len), position, row=0)
        return [range(column, column + len(fact)) for column, fact in plan]

    def _plan(self, batch: Batch, position: int, row: int) -> Iterator[tuple[int, np.ndarray]]:
        seq_len = batch.input_ids.shape[1]
        bounds = batch.cu_seqlens - row * seq_len
        generator = random.Random(digest(["retrieval", *self._key, position + row * seq_len]))
        return self._retrieval.plan(bounds[(bounds >= 0) & (bounds <= seq_len)].tolist(), generator)


def _pick(generator: random.Random, choices: Sequence[T]) -> T:
    return choices[int(generator.random() * len(choices))]
