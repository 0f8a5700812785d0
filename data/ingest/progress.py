"""Shows the progress of tokenising."""

import logging
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

log = logging.getLogger(__name__)

LOG_SECONDS = 30.0


class TokenProgress:
    """Draws a bar on a terminal, and otherwise logs a line every `LOG_SECONDS`."""

    def __init__(self, done: int, total: int | None) -> None:
        console = Console(stderr=True)
        columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False)
        self._task = self._bar.add_task("Tokenising", completed=done, total=total)
        self._done_before = done
        self._started_at = self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def show(self, tokens: int, file: int, files: int) -> None:
        now = time.monotonic()
        rate = (tokens - self._done_before) / max(now - self._started_at, 1e-9)
        line = f"Tokenising file {file:,} of {files:,}: {tokens:,} tokens, {rate:,.0f} a second"
        self._bar.update(self._task, completed=tokens, description=line)
        if self._bar.disable and now - self._logged_at >= LOG_SECONDS:
            log.info("%s", line)
            self._logged_at = now
