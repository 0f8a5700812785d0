"""Saving and resuming."""

import functools
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ...configs.schema import Config
from ..errors import RunError
from ..feeding.feed import Feed
from ..feeding.text import Supply
from ..hardware import GIB
from ..slow_work import slow_work
from ..step.engine import Engine
from ..watchdog.verdict import PATIENCE
from ..world import World
from ..zero import Snapshot, take_snapshot
from . import checkpoint_files as files
from . import retention
from .checkpoint_files import Manifest
from .host_copies import HostCopies
from .same_run import check_same_run
from .start import Start, find_start
from .writing import Write

log = logging.getLogger(__name__)


class Checkpoints:
    """Those of one run, each of which records its config and its text. All ranks call each method together.

    `config` is the resolved one, and `asked` the user's, which a later command inherits.
    """

    def __init__(self, run: Path, config: Config, mixture: Supply, world: World, asked: Config, feed: Feed) -> None:
        self._run = run
        self._config = config
        self._asked = asked
        self._mixture = mixture
        self._feed = feed
        self._world = world
        self.lineage: dict[str, Any] | None = None  # for the manifests. It is set once the run's start is known.
        self._saved_since_pruning = False
        self._in_background = config.checkpoint.background
        self._copies = HostCopies()
        self._write: Write | None = None  # the latest, until `wait` has seen it end

    def save(self, engine: Engine, step: int, tokens: int, background: bool = False) -> None:
        """Writes a checkpoint under a hidden name, checksums it and commits it. First it waits for the one before.

        With `background`, and if the settings allow, it returns once the contents are copied to the host's memory.
        """
        self.wait()
        snapshot = take_snapshot(engine.zero, files.partial_folder_of(self._run, step))
        is_copied = background and self._in_background and self._copy_to_host(snapshot)
        manifest = Manifest(
            step=step,
            tokens=tokens,
            ranks=self._world.size,
            config=asdict(self._config),
            corpus=self._mixture.fingerprint,
            tokenizer=self._mixture.tokenizer_fingerprint,
            files={},
            asked=asdict(self._asked),
            cwd=os.getcwd(),
            origin=asdict(self._feed.origin),
            handover=self._feed.handover(tokens),
            chat=self._mixture.chat,
            lineage=self.lineage,
        )
        patience = PATIENCE * 60 * self._config.parallel.timeout_minutes
        self._write = Write(self._run, manifest, snapshot, self._world, patience)
        self._saved_since_pruning = True
        if is_copied:
            self._write.start()
        else:
            self.wait()

    def wait(self) -> None:
        """Returns once the latest save is committed. If it cannot be, even at one last try, it raises."""
        if failure := self._finish_write():
            raise RunError(
                f"{failure}\n"
                "The earlier checkpoints are whole. Make room, or delete an old one, and run the same command."
            )

    @property
    def has_failed_write(self) -> bool:
        """Whether this rank has a failure for `report_failed_write`. It may ask alone."""
        return self._write is not None and self._write.failure is not None

    def report_failed_write(self) -> dict[str, int]:
        """Warns that the write in the background has failed on some rank, and returns that as a metric."""
        write = self._write
        assert write is not None

        def take_failure() -> str | None:
            failure, write.failure = write.failure, None
            return failure and self._describe_failure(write.step, failure)

        log.warning(
            "%s\nTraining goes on, and the write is tried again. Make room before the next save, or the run stops.",
            next(filter(None, self._world.on_all(take_failure))),
        )
        return {"save_failed": write.step}

    def prune_after_save(self) -> None:
        """Removes those that a save since the last call has made too many. Call it once its weights proved sound.

        After a save in the background, that happens there too, once the save is committed.
        """
        if not self._saved_since_pruning:
            return
        self._saved_since_pruning = False
        keeping = self._config.checkpoint
        prune = functools.partial(retention.prune, self._run, keeping.keep_last, keeping.keep_every, keeping.keep_steps)
        if self._write:
            self._write.after_commit(prune)
        else:
            self._world.on_main(prune)

    def close(self) -> None:
        """Lets a write in progress end, and frees its memory. After an error, a rank may call it alone."""
        write, self._write = self._write, None
        if write:
            with slow_work(), suppress(RunError, dist.DistError):  # the error that ends the run says more
                if error := write.finish():
                    log.error("Saving step %d failed, too: %s", write.step, error)
                write.outlast()
        self._copies.close()

    def abandon_from(self, step: int) -> int | None:
        """Sets aside those of this step and later, whose weights are ruined. Returns the step of the newest other.

        If there is no other, they all stay, and it returns None.
        """
        if failure := self._finish_write():
            log.warning("%s", failure)

        def set_aside() -> int | None:
            steps = files.saved_steps(self._run)
            sound = [saved for saved in steps if saved < step]
            if not sound:
                return None
            for ruined in steps[len(sound) :]:
                files.set_aside(files.folder_of(self._run, ruined), reason="diverged")
            return sound[-1]

        return self._world.on_main(set_aside)

    def find_resumable(self) -> Manifest | None:
        """The newest whole checkpoint, or None in a run that has saved nothing.

        On the way it removes interrupted saves, sets aside newer ones that are damaged, and marks the milestones.
        """
        run, world, keeping = self._run, self._world, self._config.checkpoint
        world.on_main(lambda: files.remove_leftovers(run))
        damaged: list[Path] = []
        for step in reversed(world.on_main(lambda: files.saved_steps(run))):
            folder = files.folder_of(run, step)
            if damage := self._find_damage(folder):
                log.warning("The checkpoint of step %d is damaged: %s.", step, damage)
                damaged.append(folder)
                continue
            manifest = files.read_manifest(folder)
            check_same_run(run, manifest, self._config, self._mixture)
            for folder in damaged:
                world.on_main(functools.partial(files.set_aside, folder))
            world.on_main(lambda: retention.mark_milestones(run, keeping.keep_every, keeping.keep_steps))
            return manifest
        if damaged:
            raise RunError(f"Every checkpoint in {run} is damaged. Restore one, or set another run.dir to start again.")
        return None

    def find_parent(self) -> Start | None:
        """The checkpoint that a branch starts from, with every checksum verified. Its folder is only read."""
        start = find_start(None, self._config.run.branch_from, self._config.run.branch_step)
        if start and (damage := self._find_damage(files.folder_of(start.run, start.manifest.step))):
            raise RunError(f"The parent's checkpoint is damaged: {damage}. Restore it, or set another run.branch_step.")
        return start

    def _copy_to_host(self, snapshot: Snapshot) -> bool:
        """Detaches the snapshot from training. If a host lacks the memory, no more saves are in the background."""

        def copy() -> str | None:
            try:
                snapshot.states = self._copies.copy(snapshot.states)
            except MemoryError as error:
                return f"On rank {self._world.rank}, {error}"
            return None

        is_first = self._copies.bytes == 0
        if lack := next(filter(None, self._world.on_all(copy)), None):
            log.warning("%s, so training waits for every save. Set checkpoint.background=false on such a host.", lack)
            self._in_background = False
            self._copies.close()
        elif is_first:
            log.info("Saves in the background hold %.2f GiB of host memory on rank 0.", self._copies.bytes / GIB)
        return self._in_background

    def _finish_write(self) -> str | None:
        """Waits for the latest write on all ranks. If it failed, this removes its files and says why."""
        write = self._write
        if write is None:
            return None

        def finish() -> str | None:
            error = write.finish()
            self._write = None
            if isinstance(error, dist.DistError):  # a rank is lost, and not the disk
                raise error
            return self._describe_failure(write.step, str(error)) if error else None

        failure = next(filter(None, self._world.on_all(finish)), None)
        if failure:
            self._saved_since_pruning = False
            self._world.on_main(lambda: files.remove_leftovers(self._run))
        elif any(self._world.on_all(lambda: write.has_ever_failed)):
            log.warning("Saving step %d failed at first, and has now succeeded.", write.step)
        return failure

    def _describe_failure(self, step: int, cause: str) -> str:
        room = ""
        with suppress(OSError):  # a disk that is away for a while must not end the run here
            room = f", with {shutil.disk_usage(self._run).free / GIB:.1f} GiB free in {self._run}"
        return f"Saving step {step} failed on rank {self._world.rank}{room}: {cause}"

    def _find_damage(self, folder: Path) -> str | None:
        world = self._world
        findings = world.on_all(lambda: files.find_damage(folder, world.rank, world.size))
        return next(filter(None, findings), None)


def restore(run: Path, saved: Manifest, config: Config, world: World) -> Engine:
    """An engine with the weights and the optimizer's state of a checkpoint, whichever number of ranks saved it."""
    if saved.ranks != world.size:
        log.info("Moving the checkpoint from %d ranks to %d.", saved.ranks, world.size)
    engine = Engine(config, world)
    engine.zero.load(files.folder_of(run, saved.step))
    return engine
