"""The progress bar of long generation and scoring jobs."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn


def progress_bar(unit: str, hidden: bool = False) -> Progress:
    """Makes a bar that counts on standard error, if that is a terminal, and leaves nothing behind."""
    console = Console(stderr=True)
    return Progress(
        BarColumn(),
        TextColumn("{task.completed:,.0f} " + unit),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=hidden or not console.is_terminal,
    )
