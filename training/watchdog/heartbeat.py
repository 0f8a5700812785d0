"""Samples what a rank's threads are doing, from a background thread."""

import gc
import os
import re
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from torch.distributed import distributed_c10d

from ..slow_work import is_in_slow_work

# A thread inside one of these compilers may wait a long time for a subprocess.
COMPILER = re.compile(r"torch/_dynamo/convert_frame\.py|torch/_inductor/compile_fx\.py|triton/compiler/")


class Heartbeat:
    """Samples the thread that created it, and autograd's threads, which run and compile a GPU's backward pass."""

    def __init__(self) -> None:
        self._training_thread = threading.get_ident()
        self._position = 0

    def sample(self, allow_slow: bool) -> dict[str, Any]:
        """Returns the rank's fields of a `Report`. With `allow_slow`, any progress counts as work to wait for."""
        stacks = self._stacks()
        collectives = _count_collectives()
        position = hash((collectives, *(tuple(stack) for stack in stacks.values())))
        has_moved = position != self._position
        self._position = position
        is_compiling = any(COMPILER.search(file) for stack in stacks.values() for file, _ in stack)
        file, line = stacks[self._training_thread][0]
        return {
            "position": position,
            "busy": is_in_slow_work() or is_compiling or (allow_slow and has_moved),
            "collectives": collectives,
            "where": f"{os.path.basename(file)}:{line}",
        }

    def _stacks(self) -> dict[int, list[tuple[str, int]]]:
        """Returns each thread's files and lines, innermost first.

        Other Python threads are left out, because one such as a progress bar's keeps moving while a run hangs.
        """
        helpers = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy-")}
        helpers.discard(self._training_thread)
        return {
            thread: [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(innermost)]
            for thread, innermost in sorted(_current_frames().items())
            if thread not in helpers
        }


def _current_frames() -> dict[int, FrameType]:
    """Calls `sys._current_frames` without garbage collection, which can deadlock it in Python 3.11."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def _count_collectives() -> int:
    """Counts the collectives that this rank has entered, without a GPU sync. torch has no public API for it."""
    groups: list[Any] = list(distributed_c10d._world.pg_map)
    try:
        return sum(group._get_sequence_number_for_group() for group in groups)
    except RuntimeError:  # This backend keeps no count, so no rank will be named for lagging behind.
        return 0
