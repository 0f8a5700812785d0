"""Names the jobs that fill one folder, and the files through which they coordinate. A lone process is job 0 of 1."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import DataError
from .shards import PROGRESS, read_record

JOB_FILES = r"\.?tnl-(job|done)-\d{5,}\.(json|tmp|lock)"
MAX_JOBS = 1_000_000


@dataclass(frozen=True)
class Job:
    number: int = 0
    total: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.number < self.total:
            raise DataError(f"job={self.number} jobs={self.total} is not a valid job. Number N jobs from 0 to N - 1.")
        if self.total > MAX_JOBS:
            raise DataError(f"jobs={self.total} is too many. Use at most {MAX_JOBS:,}.")

    def own_range(self, count: int) -> range:
        """Returns this job's contiguous range of `count` items."""
        return range(count * self.number // self.total, count * (self.number + 1) // self.total)

    def shard_prefix(self, split: str) -> str:
        return split if self.total == 1 else f"{split}-job{self.number:05d}"

    @property
    def lock(self) -> str:
        return f".tnl-job-{self.number:05d}.lock"

    @property
    def progress(self) -> str:
        return f"tnl-job-{self.number:05d}.json"

    @property
    def result(self) -> str:
        return f"tnl-done-{self.number:05d}.json"


def job_records(folder: Path) -> list[Path]:
    return [*folder.glob("tnl-done-*.json"), *folder.glob("tnl-job-*.json")]


def missing_jobs(folder: Path, total: int) -> list[int]:
    names = set(os.listdir(folder))
    return [number for number in range(total) if Job(number, total).result not in names]


def as_ranges(numbers: list[int]) -> str:
    """Formats numbers as `sbatch --array` takes them, such as 0-2,5."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def what_remains(folder: Path) -> str:
    """Tells the user how to finish a folder that has no manifest yet."""
    total = read_record(folder / PROGRESS).get("jobs", 1)
    if total == 1:
        return "Run the same `tnl prepare` again: it resumes where it stopped."
    if missing := missing_jobs(folder, total):
        return (
            f"Of its {total} jobs, these are missing: {as_ranges(missing)}. "
            f"Wait for them, or run the same `tnl prepare` again with each as job=... jobs={total}."
        )
    return f"All of its jobs are done. Run the same `tnl prepare` again with job=0 jobs={total} to join them."
