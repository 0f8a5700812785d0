"""Shortens a command's start and exit."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Speeds up a command's first import of torch and transformers.

    They create millions of objects that live as long as the process. The garbage collector would search those for
    seconds, both during the import and at exit, so this pauses it and then freezes all objects that exist.
    """
    if "torch" in sys.modules or not gc.isenabled():  # A longer-lived program has called the command.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
