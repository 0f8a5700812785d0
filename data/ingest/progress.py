"""Shows the progress of tokenising."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...common.progress import progress_bar

log = logging.getLogger(__name__)

LOG_SECONDS = 30.0


@contextmanager
def token_progress(done: int, total: int | None, files: int) -> Iterator[Callable[[int, int], None]]:
    """Yields `show(tokens, file)`, which draws a bar on a terminal and otherwise logs a line every `LOG_SECONDS`."""
    started_at = logged_at = time.monotonic()

    def show(tokens: int, file: int) -> None:
        nonlocal logged_at
        now = time.monotonic()
        status = f"file {file:,} of {files:,}, {(tokens - done) / max(now - started_at, 1e-9):,.0f} a second"
        bar.update(task, completed=tokens, description=status)
        if bar.disable and now - logged_at >= LOG_SECONDS:
            log.info("Tokenising: %s tokens, %s", f"{tokens:,}", status)
            logged_at = now

    with progress_bar("tokens, {task.description}") as bar:
        task = bar.add_task("starting", completed=done, total=total)
        yield show
