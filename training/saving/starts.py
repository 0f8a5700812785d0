"""Records in a run's folder what each start of the run ran on, so that a change in its curve can be traced."""

import json
import platform
import sys
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ...artifacts.run_files import STARTS
from ...common.commit import code_commit
from ...common.files import write_text
from ..environment import describe_environment
from ..hardware import device_name, memory_gib
from ..world import World


def record_start(run: Path, step: int, world: World) -> None:
    """Adds a line to `starts.jsonl` for a process that continues after `step`. All ranks call it together."""
    device = world.device
    ranks = Counter(world.on_all(lambda: (platform.node(), device_name(device), round(memory_gib(device), 1))))
    hardware = [dict(zip(("host", "device", "memory_gib", "ranks"), (*kind, count))) for kind, count in ranks.items()]

    def append() -> None:
        start: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "step": step,
            "commit": code_commit(),
            "command": sys.orig_argv,
            "platform": platform.platform(),
            "versions": describe_environment(device)["versions"],
            "hardware": hardware,
        }
        earlier = (run / STARTS).read_text(errors="replace").splitlines() if (run / STARTS).is_file() else []
        write_text(run / STARTS, "".join(f"{line}\n" for line in (*earlier, json.dumps(start))))

    world.on_main(append)
