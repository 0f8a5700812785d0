"""The thread that owns the engine, and the queues between it and the event loop."""

import asyncio
import logging
import math
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..engine import Engine
from ..job import Job

log = logging.getLogger(__name__)

STREAM_SECONDS = 0.03  # A stream's chunks are this far apart, since one for each token would keep the event loop busy.


class Progress(NamedTuple):
    """How far a completion has come. The engine's thread only appends, so that much of it is safe to read."""

    choice: int
    characters: int
    tokens: int
    finish_reason: str | None  # the `Completion`'s finish reason, or "failed"


class Ticket:
    """One request's jobs, as the event loop sees them."""

    def __init__(self, jobs: list[Job], client: str) -> None:
        self.jobs = jobs
        self.client = client  # the client's network address
        self.unfinished = len(jobs)
        self.inbox: asyncio.Queue[Progress] = asyncio.Queue()

    async def progress(self) -> AsyncIterator[Progress]:
        """Yields the jobs' progress until all have finished."""
        while self.unfinished or not self.inbox.empty():
            yield await self.inbox.get()


@dataclass
class _Recipient:
    ticket: Ticket
    choice: int
    next_chunk: float  # the earliest time at which it gets news of an unfinished job


class Worker:
    """Runs the scheduler on its own thread. The public methods are for the event loop."""

    def __init__(self, engine: Engine) -> None:
        self.tickets: set[Ticket] = set()  # the tickets that have unfinished jobs
        self._scheduler = engine.scheduler
        self._commands: queue.SimpleQueue[Callable[[], list[Job]] | None] = queue.SimpleQueue()
        self._recipients: dict[Job, _Recipient] = {}
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def submit(self, ticket: Ticket, streams: bool) -> None:
        self.tickets.add(ticket)
        self._commands.put(partial(self._enqueue, ticket, streams))

    def cancel(self, ticket: Ticket) -> None:
        self._commands.put(partial(self._end, ticket.jobs, "cancelled"))

    def _deliver(self, updates: list[tuple[Ticket, Progress]]) -> None:
        for ticket, progress in updates:
            ticket.unfinished -= progress.finish_reason is not None
            ticket.inbox.put_nowait(progress)
            if not ticket.unfinished:
                self.tickets.discard(ticket)

    # The remaining methods run on the engine's thread.

    def _work(self) -> None:
        while True:
            while not (self._scheduler.is_busy and self._commands.empty()):
                if (command := self._commands.get()) is None:
                    return
                self._report(command())
            try:
                self._report(self._scheduler.step())
            except Exception:  # After a failure such as running out of memory, later requests may succeed.
                log.exception("The engine failed, and so did the requests that it had.")
                self._scheduler.abandon()
                self._report(self._end(list(self._recipients), "failed"))

    def _enqueue(self, ticket: Ticket, streams: bool) -> list[Job]:
        for choice, job in enumerate(ticket.jobs):
            self._recipients[job] = _Recipient(ticket, choice, next_chunk=0 if streams else math.inf)
        self._scheduler.waiting += ticket.jobs
        return []

    def _end(self, jobs: list[Job], reason: str) -> list[Job]:
        ended = [job for job in jobs if job in self._recipients]
        for job in ended:
            job.completion.finish_reason = reason
        return ended

    def _report(self, jobs: list[Job]) -> None:
        now = time.perf_counter()
        updates = []
        for job in jobs:
            recipient, made = self._recipients[job], job.completion
            if job.is_finished:
                del self._recipients[job]
            elif now < recipient.next_chunk:
                continue
            recipient.next_chunk = now + STREAM_SECONDS
            progress = Progress(recipient.choice, len(made.text), len(made.tokens), made.finish_reason)
            updates.append((recipient.ticket, progress))
        if updates:
            self._loop.call_soon_threadsafe(self._deliver, updates)
