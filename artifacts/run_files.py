"""The files of a run folder beside its checkpoints."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from ..common.errors import RunError
from .records import checksum, write_record

CONFIG = "config.yaml"
CWD = ".cwd"  # This file names the working folder, from which the relative paths in the config start.
BRANCH = "branch.json"
TOKENIZER = "tokenizer"
LAYER_CODE = "layer_code"  # This folder holds a copy of the user's own mixers and feed-forward layer.
LOCK = ".lock"
METRICS = "metrics.jsonl"
DISCARDED = "metrics.discarded.jsonl"
STARTS = "starts.jsonl"
FINISHED = "finished"  # This empty file exists while the run has no steps left.


class Branch(NamedTuple):
    """Where a branch left its parent. `origin` locates that point in the branch's data."""

    parent: str
    step: int
    origin: dict[str, Any]


def is_run_folder(path: Path) -> bool:
    """Tells a run's folder from a model's, which has a config.json."""
    return not (path / "config.json").is_file() and ((path / CONFIG).is_file() or (path / "checkpoints").is_dir())


def write_branch(run: Path, branch: Branch) -> None:
    write_record(run / BRANCH, branch._asdict())


def read_branch(run: Path) -> Branch | None:
    """Reads where a run left its parent, or returns None if the run is not a branch."""
    if not (run / BRANCH).is_file():
        return None
    try:
        record = json.loads((run / BRANCH).read_bytes())
        if record.get("checksum", checksum(record)) != checksum(record):  # Earlier releases wrote no checksum.
            raise ValueError("it does not match its checksum")
        return Branch(*(record[name] for name in Branch._fields))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"{run / BRANCH} is damaged: {error}. Restore it, or branch into a new run.dir.") from None


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """Returns the metrics of each step, and skips damaged lines."""
    lines = (run / METRICS).read_text(errors="replace").splitlines(keepends=True)
    return [json.loads(line) for line in lines if step_of(line) < math.inf]


def step_of(line: str) -> float:
    """Returns the step of a line of metrics, or infinity if the line is damaged or a crash cut it short."""
    try:
        step = json.loads(line)["step"]
        return step if line.endswith("\n") and isinstance(step, int) else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
