"""Prints progress on standard error, and a user's mistake as one message with no traceback."""

import errno
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ...common.errors import UserError

FIXES = {
    errno.ENOSPC: "Make room there, or choose another folder.",
    errno.EDQUOT: "Make room there, or choose another folder.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or choose another disk.",
    errno.EACCES: "Change its permissions, or choose another path.",
    errno.EROFS: "Choose a folder that can be written.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
    errno.EPIPE: "The program that read the output ended first. Send the output to a file.",
}
OTHER_FIX = "Check the paths in the command, and their disks."
OUT_OF_MEMORY = "Out of memory. Lower the lengths, the batch or the model's size, or use a larger machine."

# Compiled libraries have no exception types for these two, so we match their messages.
RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")  # tokenizers and safetensors raise these.
PYTORCH_MEMORY_ERROR = re.compile(r"out of memory|can't allocate memory|size calculation overflowed|bad_alloc")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


@contextmanager
def plain_errors() -> Iterator[None]:
    """Exits with a one-line message for an error of the user or of the system. A bug keeps its traceback."""
    with _progress_on_stderr() as log:
        try:
            try:
                yield
            finally:
                _flush_output()
        except KeyboardInterrupt:
            log.info("Interrupted.")
            raise SystemExit(128 + signal.SIGINT) from None
        except Exception as error:
            message = _explain(error)
            if message is None:
                raise
            raise SystemExit(f"Error: {message}") from None


def _explain(error: Exception) -> str | None:
    """Returns the cause and the fix, or None for a bug."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and PYTORCH_MEMORY_ERROR.search(str(error))):
        return OUT_OF_MEMORY
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        cause = " ".join(str(error.strerror or error).split()).rstrip(".")
        return f"{place}{cause}. {FIXES.get(error.errno or 0, OTHER_FIX)}"
    if found := RUST_OS_ERROR.search(str(error)):
        return _explain(OSError(int(found[1]), str(error)))
    return None


def _flush_output() -> None:
    """Flushes standard output now, so that a failure can be explained and does not surface when Python exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again when it exits.
        raise


@contextmanager
def _progress_on_stderr() -> Iterator[logging.Logger]:
    log = logging.getLogger("tnl")
    earlier = log.handlers, log.propagate
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        yield log
    finally:
        log.handlers, log.propagate = earlier
