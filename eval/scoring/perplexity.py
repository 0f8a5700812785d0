"""Computes loss, perplexity and bits per byte on documents of any length, in all and by position."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import RunError
from ...common.paths import path_or_name
from ...common.progress import progress_bar
from ...data.errors import DataError, MayBeHeldOut
from ...data.origins.sources import find_parts
from ...data.store.corpus import Corpus
from ...data.store.shards import is_prepared
from ...data.tokenizer import Encoder
from ...inference.models import is_recurrent
from .likelihood import Text, score_texts

WINDOW = 2048  # of a model whose config names no context length
EDGES = 2 ** np.arange(41)  # a bucket holds the positions above one power of two, up to the next
LARGEST_LOSS = 700  # The exponential of a larger loss would overflow.

Document = tuple[np.ndarray, int]  # its ids, and its size in UTF-8


def open_documents(source: str, encoder: Encoder, text_column: str | None = None) -> Iterator[Document]:
    """Opens any source that training reads. Of a prepared folder, it takes the held-out documents if there are any."""
    source = path_or_name(source, "data")
    if not is_prepared(Path(source)):
        try:
            parts = find_parts(source, text_column, None, "train")
        except MayBeHeldOut:
            parts = find_parts(source, text_column, None, "all")
        texts = (text for part in parts for text in part.texts())
        return ((encoder.encode([text])[0][:-1], len(text.encode())) for text in texts if text)
    corpus = Corpus(source)
    if corpus.chat:
        raise DataError(f"{source} holds conversations, and this score needs text. A run validates on them.")
    if corpus.tokenizer_fingerprint != encoder.fingerprint:
        raise DataError(f"{source} was prepared with another tokenizer than the model's. Name its raw text instead.")
    documents = (ids[:-1] for ids in (corpus.validation or corpus).documents())
    return ((ids, len(encoder.tokenizer.decode(ids.tolist()).encode())) for ids in documents)


def default_window(model: Any) -> int | None:
    """Returns None, for no truncation, if the model's state has a fixed size, and otherwise its context length."""
    return None if is_recurrent(model) else getattr(model.config, "max_position_embeddings", WINDOW)


def score_documents(model: Any, documents: Iterable[Document], prefix: int, window: int | None) -> dict[str, Any]:
    """Scores every token once, the first after `prefix`. A token's position is the length of its context.

    The result's `seconds` include reading and tokenising the documents.
    """
    sums, counts = np.zeros(len(EDGES)), np.zeros(len(EDGES))  # of the losses in each bucket
    sizes: list[int] = []  # of the documents, in UTF-8
    lengths: deque[int] = deque()  # of the windows whose scores are still to come
    last_position = 0

    def texts() -> Iterator[Text]:
        for ids, size in documents:
            sizes.append(size)
            for text in _windows(np.insert(ids, 0, prefix), window):
                lengths.append(len(text.inputs))
                yield text

    start = time.perf_counter()
    with progress_bar("tokens") as progress:
        for (logprobs,), _ in score_texts(model, texts(), partial(progress.advance, progress.add_task("", total=None))):
            length = lengths.popleft()
            buckets = EDGES.searchsorted(np.arange(length - len(logprobs), length) + 1)
            sums -= np.bincount(buckets, weights=logprobs, minlength=len(EDGES))
            counts += np.bincount(buckets, minlength=len(EDGES))
            last_position = max(last_position, length)
    nats = float(sums.sum())
    tokens = int(counts.sum())
    if not tokens:
        raise DataError("There is no text to score. Set data to a source with a document that is not empty.")
    if not math.isfinite(nats):
        raise RunError("The loss is not finite. Try dtype=fp32, or an earlier checkpoint.")
    return {
        "window": window,
        "documents": len(sizes),
        "tokens": tokens,
        "bytes": sum(sizes),
        "seconds": time.perf_counter() - start,
        "loss": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, LARGEST_LOSS)),
        "bits_per_byte": nats / sum(sizes) / math.log(2),
        "by_position": [
            {"first": edge // 2 + 1, "last": min(edge, last_position), "tokens": int(count), "loss": loss / count}
            for edge, loss, count in zip(EDGES.tolist(), sums.tolist(), counts.tolist())
            if count
        ],
    }


def _windows(ids: np.ndarray, window: int | None) -> Iterator[Text]:
    """Yields the texts that score `ids[1:]`.

    Windows are lm-evaluation-harness's: they do not overlap, but the last reaches back to be full.
    """
    length = len(ids) - 1
    if length == 0:
        return
    window = min(window or length, length)
    for scored in range(0, length, window):
        end = min(scored + window, length)
        start = end - window
        yield Text.of(ids[start : end + 1], context=1 + scored - start)
