"""Connects the monitors. Rank 0's is the coordinator: the others report to it, and it sends them its diagnosis.

They cannot use the process group's store, because that stops together with the rank that hosts it.
"""

import socket
from contextlib import suppress
from typing import Any

from .diagnosis import Diagnosis, Limits, Report, State
from .link import Link

LEFT = (State.FINISHED, State.FAILED)


class Peer:
    """Another monitor, and its latest report."""

    def __init__(self, link: Link, report: Report, now: float) -> None:
        self.link = link
        self.diagnosis: Diagnosis | None = None  # if it has sent one
        self._report = report
        self._heard = now

    def latest(self, now: float, limits: Limits) -> Report:
        """Takes in its messages. A monitor that is gone or mute stands for a rank that is."""
        for message in self.link.receive():
            self._heard = now
            if "diagnosis" in message:
                self.diagnosis = Diagnosis(*message["diagnosis"])
            if "report" in message:
                self._report = Report(*message["report"])
        if self._report.state in LEFT:
            return self._report
        if self.link.has_ended:
            return self._report._replace(state=State.DEAD)
        if now - self._heard >= limits.waiting / 2:
            return self._report._replace(state=State.UNREACHABLE, silent=now - self._heard, busy=False)
        return self._report


class Listener:
    """Accepts the monitors that know the run's `token`, and closes once the `expected` number have connected."""

    def __init__(self, listener: int, token: str, expected: int) -> None:
        self._listener = socket.socket(fileno=listener)
        self._listener.setblocking(False)
        self._token = token
        self._expected = expected
        self._callers: list[Link] = []

    @property
    def sources(self) -> list[Any]:
        """On which news may come."""
        return [self._listener, *self._callers] if self._expected else []

    def admit(self, now: float) -> list[Peer]:
        """The monitors that have come since the last call. Each gets an answer."""
        if not self._expected:
            return []
        with suppress(OSError):  # until nobody else is calling
            while True:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._callers.append(Link(connection.detach()))
        admitted = []
        callers, self._callers = self._callers, []
        for link in callers:
            messages = link.receive()
            if messages and messages[0].get("token") == self._token:
                link.send({})
                admitted.append(Peer(link, Report(*messages[0]["report"]), now))
            elif messages or link.has_ended:
                link.close()
            else:
                self._callers.append(link)
        self._expected -= len(admitted)
        if not self._expected:
            self._listener.close()
        return admitted
