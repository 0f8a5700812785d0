"""Creates and locks a run's folder, and writes its `config.yaml` and `metrics.jsonl`."""

import itertools
import json
import logging
import math
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ...artifacts import run_files as files
from ...artifacts.export.user_code import save_user_code
from ...common.errors import RunError
from ...common.files import replacing, write_text
from ...common.paths import output_folder
from ...configs.schema import Config, Run

log = logging.getLogger(__name__)

NAME_CHARACTERS = 56  # This much of run.name fits a folder's name beside the time, even at four bytes each.


class RunFolder:
    """Locks a run's folder against other runs until `close`. Only rank 0 has one."""

    def __init__(self, run: Run) -> None:
        self.path = output_folder(run.dir, "run.dir").absolute() if run.dir else _new_folder(run.name)
        self._metrics = self.path / files.METRICS
        if not (self.path / files.LOCK).exists() and not self._metrics.exists():
            for name in (files.CONFIG, files.TOKENIZER, files.LAYER_CODE, "checkpoints"):
                if (self.path / name).exists():
                    raise RunError(
                        f"{self.path} is no run folder, and a run would replace its {name}. Set another run.dir."
                    )
        self.path.mkdir(parents=True, exist_ok=True)
        self._unwritten = b""  # These are metrics that a full disk has not taken yet.
        self._lock = FileLock(self.path / files.LOCK)
        try:
            self._lock.acquire(timeout=2)
        except Timeout:
            raise RunError(f"Another run is writing to {self.path}. Stop it, or set another run.dir.") from None

    def start(self, config: Config, tokenizer_dir: Path, step: int) -> None:
        """Writes the config, and moves aside the metrics of the steps after `step`, which will be repeated."""
        save_user_code(asdict(config.model), self.path / files.LAYER_CODE)
        self._metrics.touch()
        (self.path / files.FINISHED).unlink(missing_ok=True)
        lines = self._metrics.read_text(errors="replace").splitlines(keepends=True)
        if discarded := [line for line in lines if not _is_kept(line, step)]:
            with (self.path / files.DISCARDED).open("a") as file:
                file.writelines(line for line in discarded if line.endswith("\n"))
            write_text(self._metrics, "".join(line for line in lines if _is_kept(line, step)))
        if step < config.last_step:  # Otherwise the file would hold settings that no step ran with.
            write_text(self.path / files.CONFIG, yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True))
            with replacing(self.path / files.CWD) as cwd:
                cwd.write(os.getcwdb())
        self._copy_tokenizer(tokenizer_dir, is_new_run=step == 0)

    def set_branch(self, branch: files.Branch | None) -> None:
        """Records where a new run leaves its parent, and copies the parent's metrics up to that step."""
        if branch is None:
            (self.path / files.BRANCH).unlink(missing_ok=True)
            return
        files.write_branch(self.path, branch)
        if (metrics := Path(branch.parent, files.METRICS)).is_file():
            lines = metrics.read_text(errors="replace").splitlines(keepends=True)
            write_text(self._metrics, "".join(line for line in lines if _is_kept(line, branch.step)))

    def record(self, metrics: dict[str, Any], durable: bool) -> None:
        """Appends a step's metrics, with an fsync if `durable`. NaN and infinity, which JSON lacks, become null.

        A background save may fill the disk for a moment, so a line that need not be durable can wait in memory.
        """
        was_behind = bool(self._unwritten)
        self._unwritten += json.dumps(_finite(metrics)).encode() + b"\n"
        try:
            with self._metrics.open("ab", buffering=0) as file:
                while self._unwritten:
                    self._unwritten = self._unwritten[file.write(self._unwritten) :]
                if durable:
                    os.fsync(file.fileno())
        except OSError as error:
            cause = f"Cannot write {self._metrics}: {error}"
            if durable:
                raise RunError(f"{cause}\nThe checkpoints are whole. Make room, and run the same command.") from error
            if not was_behind:
                log.warning("%s\nIts lines wait in memory. Make room before the next save, or the run stops.", cause)

    @staticmethod
    def mark_finished(path: Path) -> None:
        (path / files.FINISHED).touch()

    def close(self) -> None:
        self._lock.release()

    def _copy_tokenizer(self, source: Path, is_new_run: bool) -> None:
        """Copies the tokenizer into the run folder at every start, which also repairs a damaged copy."""
        if is_new_run:
            shutil.rmtree(self.path / files.TOKENIZER, ignore_errors=True)
        for original in filter(Path.is_file, source.rglob("*")):
            with replacing(self.path / files.TOKENIZER / original.relative_to(source)) as file:
                file.write(original.read_bytes())


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _is_kept(line: str, step: int) -> bool:
    """Returns whether a line of metrics is well formed and belongs to a step up to `step`."""
    return files.step_of(line) <= step and isinstance(json.loads(line).get("loss", "absent"), float | int | None)


def _new_folder(name: str) -> Path:
    one_name = re.sub(r"[/\0]", "_", name)[:NAME_CHARACTERS]
    stem = f"{one_name}-{time.strftime('%Y%m%d-%H%M%S')}"
    runs = output_folder("runs", "run.dir").absolute()
    for attempt in itertools.count(1):
        path = runs / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path
