"""Requests to save and exit early, from a signal, the time limit or a callback."""

import os
import signal
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..common.files import write_text
from .world import World

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
BY_CALLBACK = "a callback"
OUT_OF_TIME, FINISHED_EARLY = -1, -2  # A cause to stop is one of these, or a signal's number.
REASONS = {
    FINISHED_EARLY: BY_CALLBACK,
    **{int(number): number.name for number in SIGNALS},
    OUT_OF_TIME: "run.max_hours",
}


class StopRequest:
    """Catches the stop signals within its block, so that all ranks can agree to stop after the same step."""

    def __init__(self, deadline: float | None) -> None:
        self._deadline = deadline  # by `time.monotonic`
        self._signal = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            self._previous = {number: signal.signal(number, self._note) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def cause(self, should_finish: bool) -> int:
        """Returns why this rank wants to stop, or 0. `should_finish` says that a callback has ended the run."""
        if should_finish:
            return FINISHED_EARLY
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        return self._signal or (OUT_OF_TIME if is_late else 0)

    def _note(self, number: int, _: Any) -> None:
        self._signal = number


def reason_to_stop(causes: Iterable[int]) -> str | None:
    """Names the most important of all ranks' causes to stop, if there is any."""
    given = set(causes)
    return next((name for cause, name in REASONS.items() if cause in given), None)


def announce_stop() -> None:
    """Tells a batch script that the same command has more to do, by making the file that `TNL_STOPPED_FILE` names.

    An exit status cannot signal this, because at any status but 0 a launcher kills the ranks that are still closing.
    """
    path = os.environ.get("TNL_STOPPED_FILE")
    if path and World.find().is_main:
        write_text(Path(path), "")
