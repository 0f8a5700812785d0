"""What a rank's threads are doing, as a thread of its own sees it."""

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

# The compilers' entry points, below which a thread may wait long for another process.
COMPILER = re.compile(r"torch/_dynamo/convert_frame\.py|torch/_inductor/compile_fx\.py|triton/compiler/")

Stack = list[tuple[str, int]]  # files and lines, from the innermost


class Heartbeat:
    """Looks at the thread that made it, and at autograd's, which runs and compiles a GPU's backward pass."""

    def __init__(self) -> None:
        self._training_thread = threading.get_ident()
        self._position = 0

    def take(self, allow_slow: bool) -> dict[str, Any]:
        """The rank's part of a report. `allow_slow`: any code that moves is work that the other ranks must wait for."""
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

    def _stacks(self) -> dict[int, Stack]:
        """By thread. Those that Python started are left out: a progress bar moves in a run that hangs, too."""
        helpers = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy-")}
        helpers.discard(self._training_thread)
        return {
            thread: [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(innermost)]
            for thread, innermost in sorted(_current_frames().items())
            if thread not in helpers
        }


def _current_frames() -> dict[int, FrameType]:
    """Python 3.11 can deadlock if it collects garbage within this call."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def _count_collectives() -> int:
    """Those that this rank has entered. torch has no public way to count them, and this one asks no device."""
    groups: list[Any] = list(distributed_c10d._world.pg_map)
    try:
        return sum(group._get_sequence_number_for_group() for group in groups)
    except RuntimeError:  # a backend that does not count. No rank is then named for being behind
        return 0
