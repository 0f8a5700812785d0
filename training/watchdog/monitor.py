"""The process that watches one rank, which is its parent, and kills it once the job is lost."""

import json
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from .diagnosis import Diagnosis, Limits, Report, State, diagnose, is_lost
from .link import Link
from .peers import LEFT, Listener, Peer

LOST_FILE = "TNL_LOST_RANK_FILE"
RANKS_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)  # at which a rank saves, and so is still watched
TELLING_SECONDS = 2.0
PAUSE = 0.005  # seconds in which news gathers, so that a coordinator of many ranks does not judge each report alone


class WatchedRank:
    """The monitored rank, as its heartbeats on standard input show it."""

    def __init__(self, report: Report, pid: int) -> None:
        self.link = Link(sys.stdin.fileno())
        self.activity = "its start"
        self._report = report
        self._pid = pid
        self._position = 0
        self._heard = 0.0
        self._moved = 0.0

    def latest(self, now: float) -> Report:
        for heartbeat in self.link.receive():
            before = (self.activity, self._position, self._report.state)
            self.activity = heartbeat.pop("activity", self.activity)
            self._position = heartbeat.pop("position", self._position)
            self._report = self._report._replace(**heartbeat)
            self._heard = now
            if (self.activity, self._position, self._report.state) != before:
                self._moved = now
        return self._report._replace(state=self._state(), silent=now - self._heard, still=now - self._moved)

    def kill(self) -> None:
        """No gentler signal reaches a process that is stopped, or that waits in a collective."""
        if os.getppid() == self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def _state(self) -> str:
        if self._report.state in LEFT:
            return self._report.state
        if self.link.has_ended or os.getppid() != self._pid:
            return State.DEAD
        with suppress(OSError), open(f"/proc/{self._pid}/stat", "rb") as stat:  # without it, the rank only "froze"
            if stat.read().rpartition(b") ")[2].startswith(b"T"):
                return State.STOPPED
        return self._report.state


class Monitor:
    """Rank 0's has a `listener`, and judges for all. Every other has that one as its only peer."""

    def __init__(self, rank: WatchedRank, limits: Limits, listener: Listener | None, peers: list[Peer]) -> None:
        self._rank = rank
        self._limits = limits
        self._listener = listener
        self._peers = peers
        self._leaver: Report | None = None  # the first rank to leave the run. From then on each monitor is alone
        self._now = 0.0
        self._clock = time.monotonic()
        self._last_busy = 0.0
        self._last_told = 0.0

    def watch(self) -> Diagnosis | None:
        """Returns once the job is lost, or with None once the rank has left the run."""
        while True:
            self._wait_for_news()
            own = self._rank.latest(self._now)
            others = self._listen()
            if own.state in LEFT:
                self._tell({"report": own})
                return None
            if diagnosis := self._judge(own, others):
                self._tell({"diagnosis": diagnosis})
                return diagnosis
            if self._now - self._last_told >= self._limits.tick:
                self._tell({"report": own})

    def _wait_for_news(self) -> None:
        """Also advances the clock, on which a time with the whole job suspended counts for little."""
        time.sleep(PAUSE)
        news = select.poll()
        for source in (
            self._rank.link,
            *(peer.link for peer in self._peers),
            *(self._listener.sources if self._listener else ()),
        ):
            news.register(source, select.POLLIN)
        news.poll(1000 * self._limits.tick)
        earlier, self._clock = self._clock, time.monotonic()
        self._now += min(self._clock - earlier, 5 * self._limits.tick)

    def _listen(self) -> list[Report]:
        """The peers' reports. If one has left, the coordinator passes that on, and the monitors part."""
        if self._listener:
            self._peers += self._listener.admit(self._now)
        reports = [peer.latest(self._now, self._limits) for peer in self._peers]
        if leaver := next((report for report in reports if report.state in LEFT), None):
            self._leaver = leaver
            self._tell({"report": leaver})
            self._peers = []
            return []
        return reports

    def _judge(self, own: Report, others: list[Report]) -> Diagnosis | None:
        if diagnosis := next((peer.diagnosis for peer in self._peers if peer.diagnosis), None):
            return diagnosis
        if self._listener or self._leaver:
            known = [own, *others]
        else:  # the coordinator decides, unless it is itself what is missing, or this rank is
            known = [report for report in (own, *others) if report.state in (State.DEAD, State.UNREACHABLE)]
        if any(report.busy for report in known):
            self._last_busy = self._now
        if not is_lost(known, self._limits, since_busy=self._now - self._last_busy):
            return None
        if self._leaver and self._leaver.state == State.FAILED:
            known.append(self._leaver)
        return diagnose(known, self._limits, self._rank.activity)

    def _tell(self, message: dict[str, Any]) -> None:
        self._last_told = self._now
        for peer in self._peers:
            peer.link.send(message)


def main() -> None:
    """Takes the settings that `watch.py` gives it in the environment, which other users cannot read."""
    for number in RANKS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    settings = json.loads(os.environ["TNL_MONITOR"])
    rank = WatchedRank(Report(*settings["report"]), settings["pid"])
    limits = Limits(settings["timeout"])
    if settings["coordinator"] is None:
        listener = Listener(settings["socket"], settings["token"], expected=settings["ranks"] - 1)
        monitor = Monitor(rank, limits, listener, peers=[])
    else:
        coordinator = Peer(Link(settings["socket"]), Report(*settings["coordinator"]), now=0.0)
        monitor = Monitor(rank, limits, listener=None, peers=[coordinator])
    if diagnosis := monitor.watch():
        _end(rank, diagnosis)


def _end(rank: WatchedRank, diagnosis: Diagnosis) -> None:
    """Says why, to the user and to a batch script, before the launcher learns of the rank's end and clears up."""
    in_any_case = threading.Timer(TELLING_SECONDS, rank.kill)  # the disk or the terminal may be what hangs
    in_any_case.start()
    with suppress(OSError):
        os.write(sys.stderr.fileno(), f"Error: {diagnosis.message}\n".encode())
    if diagnosis.retry and (path := os.environ.get(LOST_FILE)):
        with suppress(OSError), open(path, "a"):
            pass
    rank.kill()
    in_any_case.cancel()
