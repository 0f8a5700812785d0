"""Shortens a command's start."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Speeds up a command's first import of torch and transformers.

    They create millions of objects that live as long as the process. The garbage collector would search those for
    seconds, so this pauses it during the import and then freezes all objects that exist until the process exits.
    """
    if "torch" in sys.modules or not gc.isenabled():  # A longer-lived program has called the command.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Triton 3.9 reports each of its objects that outlives the interpreter as a leak.
        gc.enable()
