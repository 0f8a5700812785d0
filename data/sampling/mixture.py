"""Reads several corpora as one stream, each with a fixed share of the tokens.

The stream is a series of rounds in which the sources take turns. By the start of a round, a source has given its share
of all the rounds before, moved on to the end of a document. That count needs no earlier round, so a position is found
without a table, and what a source gives too much in one round it gives less in the next.

Checkpoints store positions in this order: changing it, or the constants, would make resumed runs repeat data.
"""

import logging
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from itertools import count
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..store.corpus import Corpus
from ..store.shards import digest
from .retrieval import Retrieval
from .stream import Batch, TokenStream, ceil_div, check_request, make_batch

log = logging.getLogger(__name__)

TURN_TOKENS = 1024  # a round has this many for each source
MIN_PIECES = 64  # a document that is a large part of its source comes in pieces, or it would crowd out the others
MIN_PIECE_TOKENS = 1 << 13
MAX_PIECE_TOKENS = 1 << 20


class Piece(NamedTuple):
    """Tokens that follow each other in a stream, and in the corpus of one source."""

    source: str
    start: int
    end: int


class Mixture:
    """Corpora of one tokenizer, in the order of `corpora`. A weight is a share of the tokens, in any unit.

    `retrieval` names a further source in `weights`, of synthetic facts. These replace tokens of all the corpora alike,
    so `shares` and the streams describe the corpora alone.
    """

    def __init__(
        self, corpora: dict[str, Corpus], weights: Mapping[str, float | Fraction], retrieval: str | None = None
    ) -> None:
        _check_weights([*corpora, retrieval] if corpora and retrieval else list(corpora), weights)
        _check_corpora(corpora)
        self.corpora = dict(corpora)
        exact = {name: Fraction(str(weights[name])) for name in corpora}  # as written, so 0.3 : 0.1 is 3 : 1
        self.shares = {name: weight / sum(exact.values()) for name, weight in exact.items()}

        first = next(iter(corpora.values()))
        self.vocab_size = first.vocab_size
        self.eos_token_id = first.eos_token_id
        self.chat = _joined([corpus.chat for corpus in corpora.values() if corpus.chat])
        of_chat = max(corpora.values(), key=lambda corpus: (_template_of(corpus) is not None, corpus.chat is not None))
        self.tokenizer_dir = of_chat.tokenizer_dir  # which has the template
        self.tokenizer_fingerprint = first.tokenizer_fingerprint
        self.num_tokens = sum(corpus.num_tokens for corpus in corpora.values())
        self.num_documents = sum(corpus.num_documents for corpus in corpora.values())
        sources = [[corpus.fingerprint, *self.shares[name].as_integer_ratio()] for name, corpus in corpora.items()]
        self.fingerprint = first.fingerprint if len(corpora) == 1 else digest(sources)
        self.retrieval: Retrieval | None = None
        if retrieval:
            weight = Fraction(str(weights[retrieval]))
            self.retrieval = Retrieval(retrieval, weight / (weight + sum(exact.values())), self.tokenizer_dir)
            self.fingerprint = digest([self.fingerprint, "retrieval", *self.retrieval.share.as_integer_ratio()])

    def stream(self, seed: int | None) -> "MixtureStream":
        return MixtureStream(self, seed)


class MixtureStream:
    """Interleaves the sources' own streams. Each keeps its order and starts its next epoch when it runs out.

    `starts` gives the position in its own stream at which a source begins, if that is not 0.
    """

    def __init__(self, mixture: Mixture, seed: int | None, starts: Mapping[str, int] | None = None) -> None:
        self.mixture = mixture
        self.streams = {name: TokenStream(corpus, seed) for name, corpus in mixture.corpora.items()}
        self._streams = list(self.streams.values())
        self._starts = [(starts or {}).get(name, 0) for name in mixture.corpora]
        self._round_tokens = TURN_TOKENS * len(self._streams)
        self._quotas = [(share * self._round_tokens).as_integer_ratio() for share in mixture.shares.values()]
        self._pieces = [
            min(max(corpus.num_tokens // MIN_PIECES, MIN_PIECE_TOKENS), MAX_PIECE_TOKENS)
            for corpus in mixture.corpora.values()
        ]
        self._given = lru_cache(1024)(self._count_given)

    def batch(self, position: int, rows: int, seq_len: int) -> Batch:
        """Returns the rows from `position` on.

        Where one source interrupts another's document, a new document starts, and the token before it keeps the label
        that it has in its own document.
        """
        check_request(position, rows, seq_len)
        if len(self._streams) == 1:
            return self._streams[0].batch(self._starts[0] + position, rows, seq_len)
        eos = self.mixture.eos_token_id
        wanted = rows * seq_len + 1
        tokens = np.empty(wanted, np.int64)
        jumps = {}  # For each interruption, this has the next token of the interrupted document.
        filled = 0
        previous, previous_end = 0, 0
        for source, start, end in self._turns(int(position)):
            if filled and source != previous and tokens[filled - 1] != eos:
                jumps[filled] = int(self._streams[previous].read(previous_end, 1)[0])
            size = min(end - start, wanted - filled)
            tokens[filled : filled + size] = self._streams[source].read(start, size)
            filled += size
            previous, previous_end = source, end
            if filled == wanted:
                break
        batch = make_batch(tokens, seq_len, eos, list(jumps))
        for index, label in jumps.items():
            batch.labels.view(-1)[index - 1] = label
        return batch

    def pieces(self, position: int, count: int) -> list[Piece]:
        """Returns where the `count` tokens from `position` on come from."""
        names = list(self.streams)
        pieces = []
        for source, start, end in self._turns(int(position)):
            size = min(end - start, count)
            pieces += [Piece(names[source], *span) for span in self._streams[source].spans(start, size)]
            count -= size
            if count == 0:
                break
        return pieces

    def tokens_by_source(self, position: int) -> dict[str, int]:
        """Returns each source's position in its own stream, after `position` tokens of the mixture."""
        check_request(position, 1, 1)
        number = self._round_at(int(position))
        rest = int(position) - sum(self._given(number))  # of this round, which the sources give in turn
        counts = {}
        for name, (start, end) in zip(self.mixture.corpora, self._round(number)):
            counts[name] = min(start + rest, end)
            rest -= counts[name] - start
        return counts

    def _turns(self, position: int) -> Iterator[tuple[int, int, int]]:
        """Yields the stream from `position` on, as (source, start, end) in that source's own stream."""
        first = self._round_at(position)
        skip = position - sum(self._given(first))
        for number in count(first):
            for source, (start, end) in enumerate(self._round(number)):
                if start + skip < end:
                    yield source, start + skip, end
                skip = max(skip - (end - start), 0)

    def _round(self, number: int) -> Iterator[tuple[int, int]]:
        """Yields each source's part of a round, as (start, end) in its own stream."""
        for start, before, after in zip(self._starts, self._given(number), self._given(number + 1)):
            yield start + before, start + after

    def _round_at(self, position: int) -> int:
        """Returns the round that holds `position`.

        Rounds start up to `reach` rounds late. The search is aligned to that, so its steps are mostly cached.
        """
        reach = ceil_div(max(self._pieces), TURN_TOKENS)
        latest = position // self._round_tokens
        first = max(latest // reach - 1, 0) * reach
        later = range(first + 1, first + 2 * reach)
        return first + bisect_right(later, position, key=lambda number: sum(self._given(number)))

    def _count_given(self, rounds: int) -> tuple[int, ...]:
        """Counts each source's tokens in the first `rounds` rounds."""
        given = []
        for stream, start, (numerator, denominator), piece in zip(
            self._streams, self._starts, self._quotas, self._pieces
        ):
            due = ceil_div(rounds * numerator, denominator)
            rest_of_document = stream.next_boundary(start + due) - (start + due) if rounds else 0
            given.append(due + rest_of_document % piece)  # pieces are counted back from the document's end
        return tuple(given)


def _joined(chats: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Returns the `chat` facts of several corpora that share a template."""
    if not (current := [chat for chat in chats if "stop_ids" in chat]):
        return next(iter(chats), None)
    stop_ids = list(dict.fromkeys(token for chat in current for token in chat["stop_ids"]))
    return current[0] | {"stop_ids": stop_ids, "tools_as_text": any(chat["tools_as_text"] for chat in current)}


def _check_weights(names: list[str], weights: Mapping[str, float | Fraction]) -> None:
    if not names:
        raise DataError("data.sources is empty. Add one with data.sources.NAME.path=..., or set data.path.")
    if set(names) != set(weights):
        raise DataError(f"The sources are {names}, but the weights are for {list(weights)}. Give each source one.")
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
            raise DataError(f"data.sources.{name}.weight is {weight!r}. Set it to a number above 0, or remove {name}.")


def _template_of(corpus: Corpus) -> str | None:
    return corpus.manifest["recipe"].get("chat_template")


def _check_corpora(corpora: dict[str, Corpus]) -> None:
    first_name, first = next(iter(corpora.items()))
    templates = {name: template for name, corpus in corpora.items() if (template := _template_of(corpus))}
    if len(set(templates.values())) > 1:
        raise DataError(f"The sources {' and '.join(templates)} have different chat templates. Prepare them with one.")
    seen: dict[str, str] = {}
    for name, corpus in corpora.items():
        if corpus.tokenizer_fingerprint != first.tokenizer_fingerprint:
            raise DataError(
                f"The sources {first_name} and {name} have different tokenizers "
                f"({first.manifest['tokenizer']['name']!r} and {corpus.manifest['tokenizer']['name']!r}). "
                f"Prepare {name} again with tokenizer={first.tokenizer_dir}."
            )
        if (twin := seen.setdefault(corpus.fingerprint, name)) != name:
            log.warning("The sources %s and %s hold the same text. Keep one, and add up their weights.", twin, name)
