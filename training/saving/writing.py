"""Writes one checkpoint: every rank writes its own files, and rank 0 then commits the folder.

The ranks coordinate through the process group's key-value store rather than through collectives. That works in a thread
beside training, and after an error that only one rank has had.
"""

import json
import math
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ...artifacts.checkpoint.folder import FileEntry, Manifest, commit, partial_folder_of
from ...artifacts.checkpoint.tensors import INDEX, Snapshot, write_index, write_tensors
from ...common.errors import RunError
from ..world import World

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 120.0  # The pause before a retry doubles from the first to the longest, in seconds.
POLL_SECONDS = 0.01
CONCLUDED = "concluded"  # Rank 0 sets this key once it has committed the checkpoint, or knows that it cannot.


class Write:
    """A checkpoint that is being written. All ranks construct it together, and then call its methods independently.

    Args:
        manifest: complete except for its `files`.
        patience: the timeout in seconds for which `finish` waits for the other ranks.
    """

    def __init__(self, folder: Path, manifest: Manifest, snapshot: Snapshot, world: World, patience: float) -> None:
        self.step = manifest.step
        self.failure: str | None = None  # why this rank's latest attempt failed, until the caller clears it
        self.has_ever_failed = False
        self._folder = folder
        self._partial = partial_folder_of(folder)
        self._manifest = manifest
        self._snapshot = snapshot
        self._world = world
        self._patience = patience
        self._store = world.store(f"save-{world.on_main(secrets.token_hex)}")
        self._thread: threading.Thread | None = None
        self._last_try = threading.Event()
        self._deadline = math.inf
        self._is_committed = False
        self._error: Exception | None = None

    def start(self) -> None:
        """Starts writing in the background, and retries after each failure until `finish` is called."""
        self._in_background(self._write_and_commit)

    def after_commit(self, action: Callable[[], None]) -> None:
        """Runs an action in rank 0's background thread if the checkpoint is committed. No rank is writing by then."""
        if self._world.is_main:
            self._in_background(lambda: action() if self._is_committed else None)

    def finish(self) -> Exception | None:
        """Completes this rank's part with at most one more attempt, and returns the error that ended it, if any.

        If `start` was not called, the part is written in the calling thread.
        """
        self._deadline = time.monotonic() + self._patience
        self._last_try.set()
        if self._thread:
            self._thread.join()
        else:
            self._keeping_error(self._write_and_commit)
        return self._error

    def wait_for_commit(self) -> None:
        """Waits until rank 0 is done. If this rank exited before then, the launcher would kill rank 0 too."""
        self._wait_for([CONCLUDED])

    def _in_background(self, action: Callable[[], None]) -> None:
        earlier = self._thread

        def in_turn() -> None:
            if earlier:
                earlier.join()
            self._keeping_error(action)

        self._thread = threading.Thread(target=in_turn, name="checkpoint", daemon=True)
        self._thread.start()

    def _keeping_error(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._error = self._error or error

    def _write_and_commit(self) -> None:
        report = None
        try:
            report = {"files": self._with_retries(self._write_own_files), "index": self._snapshot.entries}
        finally:
            self._store.set(str(self._world.rank), json.dumps(report))
            if self._world.is_main:
                self._conclude()

    def _write_own_files(self) -> dict[str, FileEntry]:
        try:
            return {name: write_tensors(self._partial / name, x) for name, x in self._snapshot.files.items()}
        except Exception:
            for name in self._snapshot.files:  # The disk may be full, and the metrics need room too.
                with suppress(OSError):
                    (self._partial / name).unlink()
            raise

    def _conclude(self) -> None:
        """Waits for every rank's report, and commits the checkpoint if all have written their files."""
        keys = [str(rank) for rank in range(self._world.size)]
        try:
            self._wait_for(keys)
            reports = [json.loads(self._store.get(key)) for key in keys]
            for key in keys:
                self._store.delete_key(key)
            if None not in reports:
                self._with_retries(lambda: self._commit(reports))
                self._is_committed = True
        finally:
            self._store.set(CONCLUDED, "")

    def _commit(self, reports: list[dict[str, Any]]) -> None:
        files = {INDEX: write_index(self._partial, (report["index"] for report in reports))}
        files |= {name: entry for report in reports for name, entry in report["files"].items()}
        commit(self._partial, self._folder, replace(self._manifest, files=files))

    def _with_retries(self, action: Callable[[], T]) -> T:
        pause = FIRST_PAUSE
        while True:
            is_last_try = self._last_try.is_set()
            try:
                return action()
            except (OSError, RunError) as error:
                if is_last_try:
                    raise
                self.failure = str(error) or repr(error)
                self.has_ever_failed = True
            self._last_try.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _wait_for(self, keys: list[str]) -> None:
        while not self._store.check(keys):  # The store's own `wait` would block the training thread's use of it.
            if time.monotonic() > self._deadline:
                raise RunError("another rank never finished writing")
            time.sleep(POLL_SECONDS)
