"""Saves a run's checkpoints, in the background where it can, and prunes the old ones."""

import functools
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ...artifacts.checkpoint import folder as files
from ...artifacts.checkpoint.folder import Manifest
from ...artifacts.checkpoint.tensors import Snapshot, snapshot_of
from ...common.errors import RunError
from ...configs.schema import Config
from ..feeding.dataset import TrainingDataset
from ..hardware import GIB
from ..slow_work import slow_work
from ..step.engine import Engine
from ..watchdog.diagnosis import SLOW_WORK_TIMEOUTS
from ..world import World
from . import retention
from .host_copies import HostCopies
from .writing import Write

log = logging.getLogger(__name__)


class Checkpoints:
    """Saves and prunes a run's checkpoints. All ranks call each method together, unless its docstring says otherwise.

    Args:
        config: the resolved config.
        asked: the config before it was resolved, which a later command inherits.
        lineage: the context length, stop tokens and chat template from earlier training, as the fields of `Lineage`.
    """

    def __init__(
        self, run: Path, config: Config, asked: Config, dataset: TrainingDataset, lineage: dict[str, Any], world: World
    ) -> None:
        self._run = run
        self._config = config
        self._asked = asked
        self._dataset = dataset
        self._world = world
        self._lineage = lineage
        self._saved_since_pruning = False
        self._in_background = config.checkpoint.background
        self._copies = HostCopies()
        self._write: Write | None = None  # the latest write, until `wait` has seen it end

    def save(
        self,
        engine: Engine,
        step: int,
        tokens: int,
        callbacks: dict[str, Any],
        background: bool,
        ends_early: bool = False,
    ) -> None:
        """Saves a checkpoint, with the states of the `callbacks`, after waiting for the previous one.

        With `background`, and if the settings allow, it returns as soon as the tensors are copied to host memory.
        """
        self.wait()
        snapshot = snapshot_of(engine.zero.state.shards(), self._world.rank)
        copy = self._copy_to_host(snapshot) if background and self._in_background else None
        mixture = self._dataset.mixture
        manifest = Manifest(
            step=step,
            tokens=tokens,
            ranks=self._world.size,
            config=asdict(self._config),
            corpus=mixture.fingerprint,
            tokenizer=mixture.tokenizer_fingerprint,
            files={},
            asked=asdict(self._asked),
            cwd=os.getcwd(),
            origin=asdict(self._dataset.offset),
            handover=self._dataset.source_offsets(tokens),
            chat=self._dataset.chat,
            lineage=self._lineage,
            frozen=engine.objective.frozen_fingerprint,
            callbacks=callbacks,
            ends_early=ends_early,
        )
        patience = SLOW_WORK_TIMEOUTS * 60 * self._config.parallel.timeout_minutes
        self._write = Write(files.folder_of(self._run, step), manifest, copy or snapshot, self._world, patience)
        self._saved_since_pruning = True
        if copy:
            self._write.start()
        else:
            self.wait()

    def wait(self) -> None:
        """Returns once the latest save is committed, and raises if its last attempt fails."""
        if failure := self._finish_write():
            raise RunError(
                f"{failure}\n"
                "The earlier checkpoints are whole. Make room, or delete an old one, and run the same command."
            )

    @property
    def has_failed_write(self) -> bool:
        """Whether this rank's background write has a failure to report. A rank may ask this alone."""
        return self._write is not None and self._write.failure is not None

    def report_failed_write(self) -> dict[str, int]:
        """Warns that the background write has failed on some rank, and returns that as a metric."""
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
        """Deletes the checkpoints that the latest save made redundant. Call it once its weights have given a sane loss.

        If the save is still being written, the background thread prunes after it has committed the save.
        """
        if not self._saved_since_pruning:
            return
        self._saved_since_pruning = False
        prune = functools.partial(retention.prune, self._run, self._config.checkpoint)
        if self._write:
            self._write.after_commit(prune)
        else:
            self._world.on_main(prune)

    def close(self) -> None:
        """Lets a write in progress finish, and frees its memory. After an error, a rank may call it alone."""
        write, self._write = self._write, None
        if write:
            with slow_work(), suppress(RunError, dist.DistError):  # These must not hide the error that ends the run.
                if error := write.finish():
                    log.error("Saving step %d failed, too: %s", write.step, error)
                write.wait_for_commit()
        self._copies.close()

    def abandon_from(self, step: int) -> int | None:
        """Renames the diverged checkpoints from `step` on, so that no resume finds them. Returns the last step kept.

        If there is no earlier checkpoint, they all stay, and the result is None.
        """
        if failure := self._finish_write():
            log.warning("%s", failure)

        def set_aside() -> int | None:
            healthy = max((saved for saved in files.saved_steps(self._run) if saved < step), default=None)
            if healthy is not None:
                files.set_aside_after(self._run, step - 1, reason="diverged")
            return healthy

        return self._world.on_main(set_aside)

    def _copy_to_host(self, snapshot: Snapshot) -> Snapshot | None:
        """Copies a snapshot to host memory. If any host lacks the memory, this and all later saves block training."""
        copies = []

        def copy() -> str | None:
            try:
                copies.append(self._copies.copy(snapshot))
            except MemoryError as error:
                return f"On rank {self._world.rank}, {error}"
            return None

        is_first = self._copies.bytes == 0
        if lack := next(filter(None, self._world.on_all(copy)), None):
            log.warning("%s, so training waits for every save. Set checkpoint.background=false on such a host.", lack)
            self._in_background = False
            self._copies.close()
            return None
        if is_first:
            log.info("Saves in the background hold %.2f GiB of host memory on rank 0.", self._copies.bytes / GIB)
        return copies[0]

    def _finish_write(self) -> str | None:
        """Waits for the latest write on all ranks. If it failed, this removes its files and returns the reason."""
        write = self._write
        if write is None:
            return None

        def finish() -> str | None:
            error = write.finish()
            self._write = None
            if isinstance(error, dist.DistError):  # A rank is lost, and the disk is not at fault.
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
        with suppress(OSError):  # A disk that is briefly unavailable must not end the run here.
            room = f", with {shutil.disk_usage(self._run).free / GIB:.1f} GiB free in {self._run}"
        return f"Saving step {step} failed on rank {self._world.rank}{room}: {cause}"
