"""Shows progress: a line every few seconds, and in an interactive terminal also a live progress bar."""

import time
from collections import deque
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

LINE_SECONDS = 5.0
NOTABLE_LAG = 0.1  # The slowest rank is shown when it lags by more than this fraction of a step.


class Display:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._last_print_time = -float("inf")
        self._times: deque[float] = deque(maxlen=50)
        self._console = Console(highlight=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("", total=steps)
        self._bar.start()

    def show(self, metrics: dict[str, Any]) -> None:
        now = time.monotonic()
        step = metrics["step"]
        self._times.append(now)
        status = f"loss {metrics['loss']:.4f}  {metrics['tgs']:,.0f} TGS"
        if metrics["mfu"] is not None:
            status += f"  MFU {metrics['mfu']:.0%}"
        if len(self._times) > 1:
            pace = (now - self._times[0]) / (len(self._times) - 1)
            status += f"  {timedelta(seconds=round(pace * (self._steps - step)))} left"
        if metrics.get("slowest_rank_lag", 0) > NOTABLE_LAG * metrics.get("seconds", 0):
            status += f"  rank {metrics['slowest_rank']} lags by {metrics['slowest_rank_lag']:.2f} s"
        self._bar.update(self._task, completed=step, description=status)
        tasks = {name.removeprefix("task/"): score for name, score in metrics.items() if name.startswith("task/")}
        if now - self._last_print_time >= LINE_SECONDS or "val_loss" in metrics or tasks or step == self._steps:
            validation = f"  val_loss {metrics['val_loss']:.4f}" if "val_loss" in metrics else ""
            if "val_accuracy" in metrics:
                validation += f"  val_accuracy {metrics['val_accuracy']:.1%}"
            validation += "".join(f"  {escape(name)} {score:.3f}" for name, score in tasks.items())
            self._console.print(f"step {step:>{len(str(self._steps))}}/{self._steps}  {status}{validation}")
            self._last_print_time = now

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()
