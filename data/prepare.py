"""Tokenising a source into a prepared folder: streamed, in parallel, and resumable."""

import logging
import os
import re
import shutil
import sys
import time
import zlib
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from . import holdout
from .corpus import Corpus
from .errors import DataError
from .shards import (
    MANIFEST,
    PROGRESS,
    TOKENIZER,
    Shard,
    ShardWriter,
    checksum,
    digest,
    is_prepared,
    read_record,
    write_record,
)
from .sources import find_parts
from .tokenizer import Encoder

log = logging.getLogger(__name__)

LOCK = ".tnl-lock"
SHARD_FILE = re.compile(r"(train|train-rest|validation|validation-chosen)-\d{5,}\.(tokens|offsets)")
BATCH_CHARS = 1 << 18
SAVE_SECONDS = 10.0


def prepare(
    source: str | None,
    out: Path,
    tokenizer: str = "bytes",
    *,
    text_column: str | None = None,
    subset: str | None = None,
    split: str = "train",
    max_tokens: int | None = None,
    validation_fraction: float = 0.0,
    workers: int | None = None,
) -> Corpus:
    """Tokenise a file, folder, glob or hub data set (None: Python's standard library) into the folder `out`.

    The same call again goes on where a killed one stopped, or returns the finished corpus. `max_tokens` bounds the
    training and validation tokens together. The result does not depend on `workers`, which defaults to all cores.
    """
    return Preparation(source, tokenizer, text_column, subset, split, max_tokens, validation_fraction, workers).run(out)


class Cursor(NamedTuple):
    """The last record that was read. Its checksum shows whether a hub data set has changed since."""

    part: int = 0
    record: int = 0
    crc32: int = 0


class Preparation:
    def __init__(
        self,
        source: str | None,
        tokenizer: str,
        text_column: str | None,
        subset: str | None,
        split: str,
        max_tokens: int | None,
        validation_fraction: float,
        workers: int | None,
    ) -> None:
        if max_tokens is not None and not max_tokens >= 2:
            raise DataError(f"data.max_tokens is {max_tokens}. Set it to 2 or more, or to null for all of the text.")
        if not 0 <= validation_fraction < 1:
            raise DataError(f"data.validation_fraction is {validation_fraction}. Set it to 0 or more, and below 1.")
        if workers is not None and workers < 1:
            raise DataError(f"workers is {workers}. Set it to 1 or more, or to null for all cores.")
        self.source = None if source is None else str(source)
        self.parts = find_parts(self.source, text_column, subset, split)
        self.encoder = Encoder(str(tokenizer))
        self.max_tokens = None if max_tokens is None else int(max_tokens)
        self.fraction = float(validation_fraction)
        self.workers = workers or _num_cores()
        self._selection = {"text_column": text_column, "subset": subset, "split": split}

    def recipe(self, num_parts: int | None = None) -> dict[str, Any]:
        """All that decides the tokens of the first `num_parts` parts, or of the whole corpus."""
        return {
            "source": digest([part.identity for part in self.parts[:num_parts]]),
            "tokenizer": self.encoder.fingerprint,
            **self._selection,
            "max_tokens": self.max_tokens,
            "validation_fraction": self.fraction,
        }

    def run(self, out: Path) -> Corpus:
        out = Path(out).expanduser()
        try:
            _refuse_foreign(out)
            if not (out / MANIFEST).exists():
                out.mkdir(parents=True, exist_ok=True)
                with _lock(out):
                    if not (out / MANIFEST).exists():  # the lock's last holder may have finished the work
                        self._finish(out, *self._tokenise(out))
        except OSError as error:
            raise DataError(
                f"Cannot write {out}: {error}. Free space and run the same command again, "
                "or choose another folder (`out` in tnl prepare, otherwise the TNL_CACHE variable)."
            ) from error
        corpus = Corpus(out)
        _refuse_different(out, corpus.manifest["recipe"], self.recipe())
        return corpus

    def _resume(self, out: Path) -> tuple[Cursor, int, dict[str, list[Shard]]]:
        """The saved cursor, count of skipped documents and shards. Parts beyond the cursor are free to have changed."""
        if not (out / PROGRESS).exists():
            write_record(out / PROGRESS, {})
        saved = read_record(out / PROGRESS)
        if "cursor" not in saved:
            return Cursor(), 0, {"train": [], "validation": []}
        cursor = Cursor(*saved["cursor"])
        _refuse_different(out, saved["recipe"], self.recipe(cursor.part + 1))
        splits = {name: [Shard(**fields) for fields in shards] for name, shards in saved["splits"].items()}
        return cursor, saved["num_skipped"], splits

    def _tokenise(self, out: Path) -> tuple[dict[str, list[Shard]], int]:
        start, skipped, splits = self._resume(out)
        total = sum(shard.num_tokens for shards in splits.values() for shard in shards)
        budget = self.max_tokens or sys.maxsize
        with ExitStack() as stack:
            writers = {n: stack.enter_context(ShardWriter(out, n, self.encoder.dtype, s)) for n, s in splits.items()}
            bar = stack.enter_context(_progress_bar(total, self.max_tokens))
            saved_at = time.monotonic()
            for cursor, documents in stack.enter_context(closing(self._encoded(start, out))):
                for document in documents:
                    if len(document) == 1:  # nothing but the end-of-text token
                        skipped += 1
                        continue
                    held_out = self.fraction > 0 and holdout.draw(document) < self.fraction
                    if len(document) > budget - total:
                        document = np.append(document[: budget - total - 1], document[-1])
                    writers["validation" if held_out else "train"].add(document)
                    total += len(document)
                    if budget - total < 2:
                        break
                bar.set_postfix_str(f"file {cursor.part + 1:,} of {len(self.parts):,}", refresh=False)
                bar.update(total - bar.n)
                if budget - total < 2:
                    break
                if time.monotonic() - saved_at >= SAVE_SECONDS:
                    for writer in writers.values():
                        writer.sync()
                    state = _state({name: writer.shards for name, writer in writers.items()}, skipped)
                    write_record(out / PROGRESS, {"recipe": self.recipe(cursor.part + 1), "cursor": cursor, **state})
                    saved_at = time.monotonic()
            return {name: writer.seal() for name, writer in writers.items()}, skipped

    def _batches(self, start: Cursor, out: Path) -> Iterator[tuple[Cursor, list[str]]]:
        """The texts after `start`, each batch with the cursor at its end."""
        batch, size = [], 0
        for index, part in enumerate(self.parts[start.part :], start.part):
            records = enumerate(part.read(), 1)
            if index == start.part and start.record:
                last = next((text for record, text in records if record == start.record), None)
                if last is None or zlib.crc32(last.encode()) != start.crc32:
                    raise DataError(f"{self.source} has changed since {out} was begun. Delete {out} to start again.")
            for record, text in records:
                batch.append("" if text.isspace() else text)
                size += len(text) + 64  # an empty text takes memory too
                if size >= BATCH_CHARS:
                    yield Cursor(index, record, zlib.crc32(text.encode())), batch
                    batch, size = [], 0
                end = index, record, text
        if batch:
            yield Cursor(end[0], end[1], zlib.crc32(end[2].encode())), batch

    def _encoded(self, start: Cursor, out: Path) -> Generator[tuple[Cursor, list[np.ndarray]], None, None]:
        """The batches as tokens, in order. Threads suffice, because `tokenizers` releases the interpreter lock."""
        pending: deque[tuple[Cursor, Future[list[np.ndarray]]]] = deque()
        pool, fault = ThreadPoolExecutor(self.workers), None
        with ExitStack() as stack:
            _stop_tokenizer_threads(stack)
            stack.callback(pool.shutdown, cancel_futures=True)
            try:
                for cursor, texts in self._batches(start, out):
                    pending.append((cursor, pool.submit(self.encoder.encode, texts)))
                    if len(pending) > 2 * self.workers:
                        yield pending[0][0], pending[0][1].result()
                        pending.popleft()
            except DataError as error:  # the budget may be met before the fault, however far ahead the reader is
                fault = error
            yield from ((cursor, future.result()) for cursor, future in pending)
            if fault:
                raise fault

    def _finish(self, out: Path, splits: dict[str, list[Shard]], skipped: int) -> None:
        encoder, shards = self.encoder, splits["train"] + splits["validation"]
        if not shards:
            raise DataError(
                f"{self.source} holds no text ({skipped:,} empty documents). Check data.path and data.text_column."
            )
        if self.fraction and not all(splits.values()):
            splits = holdout.split_again(out, shards, encoder.dtype, self.fraction)
        splits = {name: shards for name, shards in splits.items() if shards}

        shutil.rmtree(out / TOKENIZER, ignore_errors=True)
        encoder.tokenizer.save_pretrained(out / TOKENIZER)
        files = sorted(path for path in (out / TOKENIZER).rglob("*") if path.is_file())
        tokenizer = {
            "name": encoder.name,
            "fingerprint": encoder.fingerprint,
            "vocab_size": encoder.vocab_size,
            "eos_token_id": encoder.eos_token_id,
            "files": {path.relative_to(out / TOKENIZER).as_posix(): checksum(path) for path in files},
        }
        fields = {"source": self.source, "recipe": self.recipe(), "tokenizer": tokenizer, "dtype": encoder.dtype.str}
        write_record(out / MANIFEST, fields | _state(splits, skipped))

        kept = {shard.name for shards in splits.values() for shard in shards}
        for path in list(out.iterdir()):
            if path.name == PROGRESS or (SHARD_FILE.fullmatch(path.name) and path.stem not in kept):
                path.unlink()
        if skipped:
            log.warning("Skipped %d empty document(s) in %s", skipped, self.source or "the standard library")


def _state(splits: dict[str, list[Shard]], skipped: int) -> dict[str, Any]:
    return {"num_skipped": skipped, "splits": {name: list(map(asdict, shards)) for name, shards in splits.items()}}


def _refuse_foreign(out: Path) -> None:
    first_files = {LOCK, Path(PROGRESS).with_suffix(".tmp").name}
    names = set(os.listdir(out)) - first_files if out.is_dir() else set()
    if out.is_file() or (names and PROGRESS not in names and not (MANIFEST in names and is_prepared(out))):
        raise DataError(f"{out} exists and holds no prepared corpus. Set `out` to a new or empty folder.")


def _refuse_different(out: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    if changed := [key for key in wanted if stored.get(key) != wanted[key]]:
        raise DataError(
            f"{out} holds a corpus made with a different {' and '.join(changed)}. Choose another `out`, or delete it."
        )


def _lock(out: Path) -> Any:
    """Wait for the folder for as long as it takes. The system frees the lock of a process that dies."""
    lock = FileLock(out / LOCK)
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for the process that is preparing %s", out)
        return lock.acquire()


def _num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _stop_tokenizer_threads(stack: ExitStack) -> None:
    """Turn off the pool of `tokenizers` until the stack closes, so that `workers` alone sets the cores in use."""
    name = "TOKENIZERS_PARALLELISM"
    if name in os.environ:
        stack.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        stack.callback(os.environ.pop, name, None)
    os.environ[name] = "false"


def _progress_bar(done: int, total: int | None) -> tqdm:
    seconds = 0.5 if sys.stderr.isatty() else 30  # a job's log gets a line now and then
    return tqdm(
        desc="Tokenising", initial=done, total=total, unit=" tokens", unit_scale=True, mininterval=seconds, miniters=1
    )
