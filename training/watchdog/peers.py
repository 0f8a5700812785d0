"""Connects the monitors. Rank 0's is the coordinator: the others report to it, and it sends them its diagnosis.

They cannot use the process group's store, because that stops together with the rank that hosts it.
"""

import socket
from contextlib import suppress
from typing import Any

from .diagnosis import EXITED, Diagnosis, Limits, Report, State
from .link import Link


class Peer:
    """The connection to another rank's monitor."""

    def __init__(self, link: Link, report: Report, now: float) -> None:
        self.link = link
        self.diagnosis: Diagnosis | None = None
        self._report = report
        self._last_message = now

    def latest(self, now: float, limits: Limits) -> Report:
        """Returns the peer's latest report. A monitor that is gone or silent counts as a dead or unreachable rank."""
        for message in self.link.receive():
            self._last_message = now
            if "diagnosis" in message:
                self.diagnosis = Diagnosis(*message["diagnosis"])
            if "report" in message:
                self._report = Report(*message["report"])
        if self._report.state in EXITED:
            return self._report
        if self.link.is_closed:
            return self._report._replace(state=State.DEAD)
        if now - self._last_message >= limits.stall / 2:
            return self._report._replace(state=State.UNREACHABLE, since_heartbeat=now - self._last_message, busy=False)
        return self._report


class Listener:
    """Accepts the monitors that know the run's `token`, and closes once the `expected` number have connected."""

    def __init__(self, listener: int, token: str, expected: int) -> None:
        self._listener = socket.socket(fileno=listener)
        self._listener.setblocking(False)
        self._token = token
        self._expected = expected
        self._pending: list[Link] = []

    @property
    def sources(self) -> list[Any]:
        """The sockets to poll for new connections and their tokens."""
        return [self._listener, *self._pending] if self._expected else []

    def accept(self, now: float) -> list[Peer]:
        """Acknowledges and returns the monitors that have connected since the last call."""
        if not self._expected:
            return []
        with suppress(OSError):  # `accept` raises when no connection is waiting.
            while True:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._pending.append(Link(connection.detach()))
        accepted = []
        pending, self._pending = self._pending, []
        for link in pending:
            messages = link.receive()
            if messages and messages[0].get("token") == self._token:
                link.send({})
                accepted.append(Peer(link, Report(*messages[0]["report"]), now))
            elif messages or link.is_closed:
                link.close()
            else:
                self._pending.append(link)
        self._expected -= len(accepted)
        if not self._expected:
            self._listener.close()
        return accepted
