"""Tokenises the documents of a source in order, on all cores and in bounded memory.

Threads suffice: `tokenizers` releases the interpreter lock, and reading takes a small fraction of its time.
"""

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..origins.sources import Part
from ..tokenizer import Encoder
from .cursor import Cursor, records_after

TASK_CHARS = 1 << 17
TASKS_PER_WORKER = 4  # This many queued tasks keep a worker busy while the caller writes.
TEXT_OVERHEAD_CHARS = 64  # an empty text takes memory too


class _Task(NamedTuple):
    texts: list[str]
    cursor: Cursor | None  # None if the last text goes on in the next task


def encode_parts(
    parts: list[Part], start: Cursor, encoder: Encoder, workers: int
) -> Generator[tuple[Cursor, list[np.ndarray]], None, None]:
    """Yields the documents after `start` in lists, each list with the cursor at its end."""
    whole: list[np.ndarray] = []
    pieces: list[np.ndarray] = []
    with closing(_in_parallel(_tasks(parts, start, encoder), encoder, workers)) as results:
        for cursor, encoded in results:
            *documents, last = encoded
            whole += documents
            if cursor is None:
                pieces.append(last[:-1])  # The text goes on, so its end-of-text token is dropped.
                continue
            yield cursor, [*whole, np.concatenate([*pieces, last])]
            whole = []
            pieces = []


def _tasks(parts: list[Part], start: Cursor, encoder: Encoder) -> Iterator[_Task]:
    """Yields tasks of about equal size, so that one long document does not stall the other threads."""
    texts: list[str] = []
    size = 0
    for cursor, record in records_after(parts, start, str):
        text = record or ""
        size += len(text) + TEXT_OVERHEAD_CHARS
        if size < TASK_CHARS:
            texts.append(text)
            continue
        pieces = encoder.pieces(text, TASK_CHARS)
        texts.append(next(pieces))
        for piece in pieces:
            yield _Task(texts, cursor=None)
            texts = [piece]
        yield _Task(texts, cursor)
        texts = []
        size = 0
    if texts:
        yield _Task(texts, cursor)


def _in_parallel(
    tasks: Iterator[_Task], encoder: Encoder, workers: int
) -> Generator[tuple[Cursor | None, list[np.ndarray]], None, None]:
    """Yields each task's cursor and ids, in the order of the tasks."""
    pending: deque[tuple[Cursor | None, Future[list[np.ndarray]]]] = deque()
    fault = None
    with _only_pool(workers) as pool:
        try:
            for task in tasks:
                pending.append((task.cursor, pool.submit(encoder.encode, task.texts)))
                if len(pending) > TASKS_PER_WORKER * workers:
                    cursor, future = pending[0]
                    yield cursor, future.result()
                    pending.popleft()  # A failed task stays queued, so its error comes before any later task's.
        except DataError as error:  # the budget may be met before the fault, however far ahead the reader is
            fault = error
        for cursor, future in pending:
            yield cursor, future.result()
    if fault:
        raise fault


@contextmanager
def _only_pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Opens a thread pool and turns off that of `tokenizers`, so that `workers` alone sets the cores in use."""
    name = "TOKENIZERS_PARALLELISM"
    before = os.environ.get(name)
    os.environ[name] = "false"
    pool = ThreadPoolExecutor(workers)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
