"""Decides from the ranks' reports whether a job is lost, and which rank is the cause."""

from collections.abc import Callable, Collection
from enum import StrEnum
from typing import NamedTuple

SLOW_WORK_TIMEOUTS = 10  # Slow but healthy work may keep the other ranks waiting for this many timeouts.
MOST_NAMED = 4  # A message names at most this many ranks.


class State(StrEnum):
    RUNNING = "running"
    STOPPED = "stopped"  # A signal has suspended the process.
    DEAD = "dead"
    UNREACHABLE = "unreachable"  # Its monitor sends no reports.
    COLLECTIVE_FAILED = "collective failed"  # The rank waits for the diagnosis, since another may be the cause.
    FAILED = "failed"  # The rank raised an error of its own.
    FINISHED = "finished"


EXITED = (State.FINISHED, State.FAILED)


class Report(NamedTuple):
    """A monitor's knowledge of its rank. Times are in seconds."""

    rank: int
    host: str
    state: str = State.RUNNING
    since_heartbeat: float = 0.0
    since_progress: float = 0.0  # A rank makes progress when its stack or its count of collectives changes.
    busy: bool = False  # The rank is doing slow work that the others have to wait for.
    collectives: int = 0  # The rank has entered this many.
    where: str = ""  # This is the file and line that its main thread is at.


class Diagnosis(NamedTuple):
    message: str
    retry: bool  # The same command is likely to succeed on another attempt.


class Limits(NamedTuple):
    """The watchdog's time limits in seconds. They end a job just before the collectives would time out."""

    timeout: float

    @property
    def interval(self) -> float:
        """The time between two heartbeats, and between two reports."""
        return min(1.0, self.timeout / 50)

    @property
    def stall(self) -> float:
        """How long a rank may go without a heartbeat or without progress."""
        return max(0.8 * self.timeout, self.timeout - 60)

    @property
    def grace(self) -> float:
        """How long to wait after a failed collective for news of the rank that caused it."""
        return 4 * self.interval


def is_lost(reports: Collection[Report], limits: Limits, since_busy: float) -> bool:
    """Returns whether the job cannot continue. `since_busy` is the time since any rank last did slow work."""
    return any(
        report.state == State.DEAD
        or (report.state == State.COLLECTIVE_FAILED and report.since_progress >= limits.grace)
        or report.since_heartbeat >= limits.stall
        or min(report.since_progress, since_busy) >= limits.stall
        or report.since_progress >= SLOW_WORK_TIMEOUTS * limits.stall
        for report in reports
    )


def diagnose(reports: Collection[Report], limits: Limits, activity: str) -> Diagnosis:
    """Explains why a job was lost during `activity`, such as "step 7"."""
    if failed := [report for report in reports if report.state == State.FAILED]:
        return Diagnosis(f"The run ended in {activity}: {_names(failed)} failed. Its own error has the cause.", False)
    advice = "The same command resumes from the newest checkpoint."
    if not any(report.state in (State.DEAD, State.COLLECTIVE_FAILED) for report in reports):
        advice += f" If the run was only slow, raise parallel.timeout_minutes from {limits.timeout / 60:g}."
    return Diagnosis(f"The run ended in {activity}: {_cause(reports, limits)}. {advice}", retry=True)


def _cause(reports: Collection[Report], limits: Limits) -> str:
    """Returns the most certain explanation. A symptom that all ranks share singles out none of them."""
    fewest = min(report.collectives for report in reports)
    by_state = {State.STOPPED: "was stopped by a signal", State.DEAD: "died", State.UNREACHABLE: "cannot be reached"}
    by_symptom: dict[str, Callable[[Report], bool]] = {
        "froze": lambda report: report.since_heartbeat >= limits.stall / 2,
        "took too long at {where}": lambda report: report.busy,
        "kept the others waiting, at {where}": lambda report: report.collectives == fewest,
    }
    for state, words in by_state.items():
        if found := [report for report in reports if report.state == state]:
            return f"{_names(found)} {words}"
    for words, has_symptom in by_symptom.items():
        found = list(filter(has_symptom, reports))
        if 0 < len(found) < len(reports):
            return f"{_names(found)} {words.format(where=found[0].where)}"
    if found := [report for report in reports if report.state == State.COLLECTIVE_FAILED]:
        return f"a collective failed on {_names(found)}"
    return "the ranks stood still, and none is known to be the cause. Check the GPUs, the network and the disk"


def _names(reports: list[Report]) -> str:
    names = ", ".join(f"rank {report.rank} on {report.host}" for report in sorted(reports)[:MOST_NAMED])
    return names if len(reports) <= MOST_NAMED else f"{names} and {len(reports) - MOST_NAMED} more"
