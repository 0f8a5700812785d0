"""Reasons to save and exit early: a signal, or the clock."""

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
OUT_OF_TIME = -1  # a cause to stop, as a signal's number is


class StopRequest:
    """Within its block a signal only sets a flag. The ranks then agree, so all stop after the same step."""

    def __init__(self, world: World, deadline: float | None) -> None:
        self._world = world
        self._deadline = deadline  # by `time.monotonic`
        self._signal = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            self._previous = {number: signal.signal(number, self._note) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def cause(self) -> int:
        """Why this rank wants to stop, or 0."""
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        return self._signal or (OUT_OF_TIME if is_late else 0)

    def _note(self, number: int, _: Any) -> None:
        self._signal = number


def reason_to_stop(causes: Iterable[int]) -> str | None:
    """The name of the first among all ranks' causes, if there is any."""
    names = {**{int(number): number.name for number in SIGNALS}, OUT_OF_TIME: "run.max_hours"}
    given = set(causes)
    return next((name for cause, name in names.items() if cause in given), None)


def announce_stop() -> None:
    """Tells a batch script that the same command has more to do, by making the file that `TNL_STOPPED_FILE` names.

    An exit status cannot say it: at any but 0, a launcher kills the ranks that are still closing.
    """
    path = os.environ.get("TNL_STOPPED_FILE")
    if path and World.find().is_main:
        write_text(Path(path), "")
