"""Computes loss, perplexity and bits per byte on documents of any length, in all and by position."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.errors import RunError
from ...common.paths import path_or_name
from ...common.progress import progress_bar
from ...data.errors import DataError, MayBeHeldOut
from ...data.origins.sources import find_parts
from ...data.store.corpus import Corpus
from ...data.store.shards import is_prepared
from ...data.tokenizer import Encoder
from ...inference.models import is_recurrent
from ...model.decoding.generation import CACHE

CHUNK = 2048  # tokens in one forward pass
EDGES = 2 ** torch.arange(41)  # a bucket holds the positions above one power of two, up to the next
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
    return None if is_recurrent(model) else getattr(model.config, "max_position_embeddings", CHUNK)


@torch.no_grad()
def score_documents(model: Any, documents: Iterable[Document], prefix: int, window: int | None) -> dict[str, Any]:
    """Scores every token once, the first after `prefix`. A token's position is the length of its context."""
    sums = torch.zeros(len(EDGES), dtype=torch.float64)  # of the losses in each bucket
    counts = torch.zeros_like(sums)
    num_documents = num_bytes = last_position = 0
    with progress_bar("tokens") as progress:
        bar = progress.add_task("", total=None)
        for ids, size in documents:
            num_documents += 1
            num_bytes += size
            for positions, losses in _losses(model, np.insert(ids, 0, prefix), window):
                buckets = torch.bucketize(positions, EDGES)
                sums += buckets.bincount(weights=losses.cpu().double(), minlength=len(EDGES))
                counts += buckets.bincount(minlength=len(EDGES))
                last_position = max(last_position, int(positions[-1]))
                progress.advance(bar, len(positions))
    nats = float(sums.sum())
    tokens = int(counts.sum())
    if not tokens:
        raise DataError("There is no text to score. Set data to a source with a document that is not empty.")
    if not math.isfinite(nats):
        raise RunError("The loss is not finite. Try dtype=fp32, or an earlier checkpoint.")
    return {
        "window": window,
        "documents": num_documents,
        "tokens": tokens,
        "bytes": num_bytes,
        "loss": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, LARGEST_LOSS)),
        "bits_per_byte": nats / num_bytes / math.log(2),
        "by_position": [
            {"first": edge // 2 + 1, "last": min(edge, last_position), "tokens": int(count), "loss": loss / count}
            for edge, loss, count in zip(EDGES.tolist(), sums.tolist(), counts.tolist())
            if count
        ],
    }


def _losses(model: Any, ids: np.ndarray, window: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the positions and the losses of `ids[1:]`, a chunk at a time.

    Windows are lm-evaluation-harness's: they do not overlap, but the last reaches back to be full.
    """
    length = len(ids) - 1
    if length == 0:
        return
    window = min(window or length, length)
    for scored in range(0, length, window):
        end = min(scored + window, length)
        start = end - window
        for positions, logits, targets in predictions(model, ids[start : end + 1], context_only=scored - start):
            yield positions, F.cross_entropy(logits, targets, reduction="none")


def predictions(model: Any, ids: np.ndarray, context_only: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields the positions, logits and targets of `ids[1 + context_only:]`, a chunk at a time through the cache."""
    length = len(ids) - 1
    cache = None
    for start in range(0, length, CHUNK):
        end = min(start + CHUNK, length)
        tokens = torch.from_numpy(ids[start : end + 1].astype(np.int64)).to(model.device)
        output = model(tokens[None, :-1], use_cache=length > CHUNK, **{CACHE: cache})
        cache = output.get(CACHE)
        if end > context_only:
            skip = max(context_only - start, 0)
            yield torch.arange(start + skip, end) + 1, output.logits[0, skip:].float(), tokens[skip + 1 :]
