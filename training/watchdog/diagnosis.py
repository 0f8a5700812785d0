"""Decides from the ranks' reports whether a job is lost, and which rank is to blame."""

from collections.abc import Callable, Collection
from enum import StrEnum
from typing import NamedTuple

SLOW_WORK_TIMEOUTS = 10  # slow work may keep a rank waiting for this many timeouts
MOST_NAMED = 4  # ranks in a message


class State(StrEnum):
    RUNNING = "running"
    STOPPED = "stopped"  # by a signal
    DEAD = "dead"
    UNREACHABLE = "unreachable"  # its monitor sends nothing
    CUT_OFF = "cut off"  # a collective raised an error, and it waits to hear why
    FAILED = "failed"  # it left the run with an error of its own
    FINISHED = "finished"


class Report(NamedTuple):
    """What a monitor knows of its rank."""

    rank: int
    host: str
    state: str = State.RUNNING
    silent: float = 0.0  # seconds since it last sent a heartbeat
    still: float = 0.0  # seconds since its code last moved
    busy: bool = False  # with work that the others have to wait for
    collectives: int = 0  # that it has entered
    where: str = ""  # the file and line of its main thread


class Diagnosis(NamedTuple):
    message: str
    retry: bool  # whether the same command may well succeed


class Limits(NamedTuple):
    """In seconds. A job is ended a little before its timeout, so that no collective's own error comes first."""

    timeout: float

    @property
    def tick(self) -> float:
        """Between two heartbeats, and two reports."""
        return min(1.0, self.timeout / 50)

    @property
    def waiting(self) -> float:
        """For a rank that is silent or stands still."""
        return max(0.8 * self.timeout, self.timeout - 60)

    @property
    def cut_off(self) -> float:
        """In which the rank that broke a connection can be heard of."""
        return 4 * self.tick


def is_lost(reports: Collection[Report], limits: Limits, since_busy: float) -> bool:
    """Whether the job cannot go on. `since_busy`: the seconds since any rank last had a reason to hold others up."""
    return any(
        report.state == State.DEAD
        or (report.state == State.CUT_OFF and report.still >= limits.cut_off)
        or report.silent >= limits.waiting
        or min(report.still, since_busy) >= limits.waiting
        or report.still >= SLOW_WORK_TIMEOUTS * limits.waiting
        for report in reports
    )


def diagnose(reports: Collection[Report], limits: Limits, activity: str) -> Diagnosis:
    """The diagnosis on a job that was lost during `activity`, such as "step 7"."""
    if failed := [report for report in reports if report.state == State.FAILED]:
        return Diagnosis(f"The run ended in {activity}: {_names(failed)} failed. Its own error has the cause.", False)
    advice = "The same command resumes from the newest checkpoint."
    if not any(report.state in (State.DEAD, State.CUT_OFF) for report in reports):
        advice += f" If the run was only slow, raise parallel.timeout_minutes from {limits.timeout / 60:g}."
    return Diagnosis(f"The run ended in {activity}: {_cause(reports, limits)}. {advice}", retry=True)


def _cause(reports: Collection[Report], limits: Limits) -> str:
    """The surest explanation. A sign that every rank shows points to none of them."""
    fewest = min(report.collectives for report in reports)
    certain = {State.STOPPED: "was stopped by a signal", State.DEAD: "died", State.UNREACHABLE: "cannot be reached"}
    likely: dict[str, Callable[[Report], bool]] = {
        "froze": lambda report: report.silent >= limits.waiting / 2,
        "took too long at {where}": lambda report: report.busy,
        "kept the others waiting, at {where}": lambda report: report.collectives == fewest,
    }
    for state, words in certain.items():
        if found := [report for report in reports if report.state == state]:
            return f"{_names(found)} {words}"
    for words, shows in likely.items():
        found = list(filter(shows, reports))
        if 0 < len(found) < len(reports):
            return f"{_names(found)} {words.format(where=found[0].where)}"
    if found := [report for report in reports if report.state == State.CUT_OFF]:
        return f"a collective failed on {_names(found)}"
    return "the ranks stood still, and none is known to be the cause. Check the GPUs, the network and the disk"


def _names(reports: list[Report]) -> str:
    names = ", ".join(f"rank {report.rank} on {report.host}" for report in sorted(reports)[:MOST_NAMED])
    return names if len(reports) <= MOST_NAMED else f"{names} and {len(reports) - MOST_NAMED} more"
