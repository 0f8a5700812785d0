"""The monitor process, which watches its parent rank and kills it once the job is lost."""

import json
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .diagnosis import EXITED, Diagnosis, Limits, Report, State, diagnose, is_lost
from .link import Link
from .peers import Listener, Peer

REPORTING_SECONDS = 2.0  # The rank is killed after this time even if the diagnosis could not be written.
PAUSE = 0.005  # Reports collect for this many seconds, so that the coordinator handles them in batches.


class WatchedRank:
    """Tracks the parent rank through the heartbeats that it writes to the monitor's standard input."""

    def __init__(self, report: Report, pid: int) -> None:
        self.link = Link(sys.stdin.fileno())
        self.activity = "its start"
        self._report = report
        self._pid = pid
        self._position = 0
        self._last_message = 0.0
        self._last_progress = 0.0

    def latest(self, now: float) -> Report:
        for heartbeat in self.link.receive():
            before = (self.activity, self._position, self._report.state)
            self.activity = heartbeat.pop("activity", self.activity)
            self._position = heartbeat.pop("position", self._position)
            self._report = self._report._replace(**heartbeat)
            self._last_message = now
            if (self.activity, self._position, self._report.state) != before:
                self._last_progress = now
        return self._report._replace(
            state=self._state(), since_heartbeat=now - self._last_message, since_progress=now - self._last_progress
        )

    def kill(self) -> None:
        """Sends SIGKILL, the only signal that ends a process that is suspended or blocked in a collective."""
        if os.getppid() == self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def _state(self) -> str:
        if self._report.state in EXITED:
            return self._report.state
        if self.link.is_closed or os.getppid() != self._pid:
            return State.DEAD
        with suppress(OSError), open(f"/proc/{self._pid}/stat", "rb") as stat:  # Without /proc, it counts as frozen.
            if stat.read().rpartition(b") ")[2].startswith(b"T"):
                return State.STOPPED
        return self._report.state


class Monitor:
    """Decides when the job is lost. The coordinator has a `listener`, and is the only peer of every other monitor."""

    def __init__(self, rank: WatchedRank, limits: Limits, listener: Listener | None, peers: list[Peer]) -> None:
        self._rank = rank
        self._limits = limits
        self._listener = listener
        self._peers = peers
        self._first_exit: Report | None = None  # Once any rank has exited, each monitor decides alone.
        self._now = 0.0
        self._clock = time.monotonic()
        self._last_busy = 0.0
        self._last_broadcast = 0.0

    def watch(self) -> Diagnosis | None:
        """Blocks until the job is lost and returns the diagnosis, or returns None once the rank has exited the run."""
        while True:
            self._poll()
            own = self._rank.latest(self._now)
            others = self._peer_reports()
            if own.state in EXITED:
                self._broadcast({"report": own})
                return None
            if diagnosis := self._diagnose(own, others):
                self._broadcast({"diagnosis": diagnosis})
                return diagnosis
            if self._now - self._last_broadcast >= self._limits.interval:
                self._broadcast({"report": own})

    def _poll(self) -> None:
        """Waits for a message and advances the clock, by a bounded step so that suspending the job is no timeout."""
        time.sleep(PAUSE)
        poller = select.poll()
        listening = self._listener.sources if self._listener else []
        for source in (self._rank.link, *(peer.link for peer in self._peers), *listening):
            poller.register(source, select.POLLIN)
        poller.poll(1000 * self._limits.interval)
        earlier, self._clock = self._clock, time.monotonic()
        self._now += min(self._clock - earlier, 5 * self._limits.interval)

    def _peer_reports(self) -> list[Report]:
        """Returns the peers' reports. If a rank has exited, it passes that on and drops all peers."""
        if self._listener:
            self._peers += self._listener.accept(self._now)
        reports = [peer.latest(self._now, self._limits) for peer in self._peers]
        if exited := next((report for report in reports if report.state in EXITED), None):
            self._first_exit = exited
            self._broadcast({"report": exited})
            self._peers = []
            return []
        return reports

    def _diagnose(self, own: Report, others: list[Report]) -> Diagnosis | None:
        if diagnosis := next((peer.diagnosis for peer in self._peers if peer.diagnosis), None):
            return diagnosis
        if self._listener or self._first_exit:
            known = [own, *others]
        else:  # The coordinator decides, unless it is lost itself or this rank has died.
            known = [report for report in (own, *others) if report.state in (State.DEAD, State.UNREACHABLE)]
        if any(report.busy for report in known):
            self._last_busy = self._now
        if not is_lost(known, self._limits, since_busy=self._now - self._last_busy):
            return None
        if self._first_exit and self._first_exit.state == State.FAILED:
            known.append(self._first_exit)
        return diagnose(known, self._limits, self._rank.activity)

    def _broadcast(self, message: dict[str, Any]) -> None:
        self._last_broadcast = self._now
        for peer in self._peers:
            peer.link.send(message)


def main() -> None:
    """Runs the monitor. Its settings hold a secret, so they come in the environment, which is private."""
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):  # These make the rank save, which needs watching.
        signal.signal(number, signal.SIG_IGN)
    settings = json.loads(os.environ["TNL_MONITOR"])
    rank = WatchedRank(Report(*settings["report"]), settings["pid"])
    listener, peers = None, []
    if settings["coordinator"] is None:
        listener = Listener(settings["socket"], settings["token"], expected=settings["ranks"] - 1)
    else:
        peers = [Peer(Link(settings["socket"]), Report(*settings["coordinator"]), now=0.0)]
    if diagnosis := Monitor(rank, Limits(settings["timeout"]), listener, peers).watch():
        _end(rank, diagnosis)


def _end(rank: WatchedRank, diagnosis: Diagnosis) -> None:
    """Tells the user and the batch script why the job ends, and only then kills the rank, which ends the launcher."""
    fallback = threading.Timer(REPORTING_SECONDS, rank.kill)  # The disk or the terminal may be what hangs.
    fallback.start()
    with suppress(OSError):
        os.write(sys.stderr.fileno(), f"Error: {diagnosis.message}\n".encode())
    if diagnosis.retry and (path := os.environ.get("TNL_LOST_RANK_FILE")):
        with suppress(OSError):
            Path(path).touch()
    rank.kill()
    fallback.cancel()
