"""Checks before the first step that all ranks have the same settings, data and checkpoint, and share the run folder."""

import os
import secrets
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..artifacts.records import checksum
from ..common.errors import RunError
from ..configs.load import settings_in
from ..configs.schema import Config
from .feeding.text import Text
from .start.finding import Start
from .start.inheriting import is_path
from .world import World

PATIENCE_SECONDS = 15.0  # A network file system may take this long to show another node's new file.
# A node may find the same files under other paths, and may fit the same computation to its own GPU.
MAY_DIFFER = (
    "run.dir", "run.name", "run.max_hours", "run.init_from", "run.branch_from", "wandb.", "train.memory_limit_gib",
    "train.recompute", "train.fused", "train.compile", "train.cuda_graph", "train.profile",
)  # fmt: skip


def check_agreement(world: World, config: Config, text: Text, start: Start | None) -> None:
    """Refuses ranks that differ in what they would train. All ranks call it together."""
    facts: dict[str, Any] = {
        "the checkpoint to start from": start and f"step {start.manifest.step} ({checksum(start.manifest.files)[:8]})",
        "the training data": text.mixture.fingerprint[:16],
        "the validation data": {name: corpus.fingerprint[:16] for name, corpus in (text.held_out | text.sets).items()},
    }
    settings = settings_in(asdict(config))
    facts |= {key: value for key, value in settings if not is_path(key) and not key.startswith(MAY_DIFFER)}
    if config.parallel.experts > 1:  # It decides whether a layer that is recomputed exchanges its tokens again.
        facts["train.fused"] = config.train.fused
    check_equal(world, facts)


def check_equal(world: World, facts: dict[str, Any]) -> None:
    """Refuses ranks that pass different values under one name. All ranks call it together."""
    first, *others = world.on_all(lambda: facts)
    for rank, theirs in enumerate(others, start=1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise RunError(
                    f"Ranks 0 and {rank} disagree about {name}: {first.get(name)} and {theirs.get(name)}. "
                    "Start all ranks with the same command, and keep the data and the runs on a shared file system."
                )


def check_shared_folder(world: World, run: Path) -> None:
    """Refuses a run folder that is not the same on all nodes, since no checkpoint in it could be resumed."""
    marker = run / f".shared-{world.on_main(secrets.token_hex)}"

    def find_marker() -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not marker.exists():
            if time.monotonic() > deadline:
                raise RunError(
                    f"Rank {world.rank} does not see rank 0's files in {run}, so its checkpoints would be incomplete. "
                    "Set run.dir to a folder on a file system that all nodes share."
                )
            for folder in reversed(marker.parents):
                with suppress(OSError):
                    os.close(os.open(folder, os.O_RDONLY))  # Opening a folder refreshes what NFS has cached of it.
            time.sleep(0.05)

    world.on_main(marker.touch)
    try:
        world.on_all(find_marker)
    finally:
        if world.is_main:
            marker.unlink()
