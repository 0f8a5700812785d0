"""Removes from a validation set the documents that training reads too."""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .errors import DataError
from .ingest.out_folder import LOCK, locked
from .ingest.writing import Written
from .store.checksums import cache_folder
from .store.corpus import Corpus
from .store.shards import MANIFEST, TARGET, TOKENIZER, ShardWriter, digest, read_record, write_record

log = logging.getLogger(__name__)

BLOCK_TOKENS = 1 << 22
RESULT = "overlap.json"


def without_overlap(held_out: Corpus, training: list[Corpus]) -> Corpus | None:
    """Returns `held_out` without its exact copies of training documents, or None if nothing else is left.

    This reads all of `training`, so the result is cached.
    """
    if not training:
        return held_out
    key = [held_out.fingerprint, sorted(corpus.fingerprint for corpus in training)]
    folder = cache_folder() / "validation" / digest(key)[:24]
    try:
        if not (folder / RESULT).exists():
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder / LOCK):  # One rank does the work, and the others then find its result.
                if not (folder / RESULT).exists():
                    _write_result(held_out, training, folder)
    except OSError as error:
        raise DataError(f"Cannot write {folder}: {error}. Free space, or set TNL_CACHE to another folder.") from error
    copies = read_record(folder / RESULT)["copies"]
    source = held_out.manifest["source"]
    if not copies:
        return held_out
    log.warning("Not validating on %d document(s) of %s, which are in the training data too.", copies, source)
    return Corpus(folder) if copies < held_out.num_documents else None


def _write_result(held_out: Corpus, training: list[Corpus], folder: Path) -> None:
    log.info("Looking for copies of the validation documents in the training data")
    wanted = np.unique(np.concatenate([keys for keys, _ in _keyed_documents(held_out)]))
    seen = set()
    for corpus in training:
        for keys, edges in _keyed_documents(corpus):
            for index in np.flatnonzero(wanted[wanted.searchsorted(keys) % len(wanted)] == keys):
                seen.add(_content_hash(corpus.read(edges[index], edges[index + 1])))
    is_copy = [bool(seen) and _content_hash(document) in seen for document in held_out.documents()]
    if any(is_copy) and not all(is_copy):
        with ShardWriter(folder, "train", held_out.dtype) as writer:
            for document, skip in zip(held_out.documents(), is_copy):
                if not skip:
                    writer.add(document)
            written = Written({"train": writer.seal()}, num_skipped=0)
        shutil.copytree(held_out.tokenizer_dir, folder / TOKENIZER, dirs_exist_ok=True, copy_function=shutil.copyfile)
        write_record(folder / MANIFEST, held_out.manifest | written.fields())
    write_record(folder / RESULT, {"copies": sum(is_copy)})


def _keyed_documents(corpus: Corpus) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields blocks of documents as a cheap hash of each, and the positions of their edges."""
    for edges in corpus.shard_edges():
        firsts = np.unique(edges.searchsorted(np.arange(edges[0], edges[-1], BLOCK_TOKENS), "right") - 1)
        for first, last in zip(firsts, [*firsts[1:], len(edges) - 1]):
            block = edges[first : last + 1]
            ids = _without_targets(corpus.read(block[0], block[-1]))
            mixed = ids * (ids * np.uint32(0x9E3779B1) >> np.uint32(7))
            sums = np.add.reduceat(mixed, block[:-1] - block[0], dtype=np.uint32)
            yield np.diff(block) << 32 | sums, block


def _content_hash(document: np.ndarray) -> bytes:
    return hashlib.sha256(_without_targets(document).data).digest()


def _without_targets(ids: np.ndarray) -> np.ndarray:
    return ids & np.array([TARGET - 1], np.uint32)
