"""The rank's side of the watchdog, which starts the monitor process and sends it heartbeats."""

import json
import logging
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ...common.errors import RunError
from ..world import World, set_timeout_of_all_groups
from .diagnosis import SLOW_WORK_TIMEOUTS, Limits, Report, State
from .heartbeat import Heartbeat
from .link import encode

log = logging.getLogger(__name__)

# The monitor imports this folder as a top-level package, so that it starts without torch or site-packages.
MONITOR = "import sys; sys.path.insert(0, sys.argv[1]); from watchdog.monitor import main; main()"
LOOPBACK = ("127.0.0.1", "localhost")
CONNECT_SECONDS = 30
GLOO_ERROR = re.compile(r"gloo/|Connection (closed|reset) by peer")  # Gloo raises a plain RuntimeError.


class Coordinator(NamedTuple):
    """The address of rank 0's monitor, and what another monitor needs to connect to it."""

    address: tuple[str, int]
    token: str
    report: Report


class Watchdog:
    """A context in which a rank that hangs or dies ends all ranks within the timeout. All ranks enter together.

    A job of one rank is not watched, since it keeps no other waiting.
    """

    def __init__(self, world: World, timeout_minutes: float) -> None:
        self._world = world
        self._timeout_minutes = timeout_minutes
        self._limits = Limits(60 * timeout_minutes)
        self._report = Report(world.rank, socket.gethostname())
        self._monitor: subprocess.Popen | None = None
        self._allow_slow = False
        self._leaving = threading.Event()
        self._heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, args=(Heartbeat(),), name="watchdog", daemon=True
        )

    def __enter__(self) -> "Watchdog":
        if self._world.size == 1:
            return self
        try:
            coordinator = self._world.on_main(self._start_coordinator)
            self._world.on_all(lambda: None if self._world.is_main else self._join(coordinator))
        except RunError as error:
            self._leave(State.FINISHED)
            log.warning(
                "The watchdog is off, so a rank that hangs is not named, and may not end the job: %s. "
                "Let all nodes reach any TCP port of rank 0's node, at MASTER_ADDR.",
                error,
            )
        return self

    def __exit__(self, _: type | None, error: BaseException | None, __: object) -> None:
        if error is None:
            self._leave(State.FINISHED)
        elif isinstance(error, dist.DistError) or (type(error) is RuntimeError and GLOO_ERROR.search(str(error))):
            if self._monitor:
                log.error("Rank %d: %s", self._world.rank, str(error).partition("\n")[0])
            self._leave(State.COLLECTIVE_FAILED)  # The monitor kills this process once it has a diagnosis.
        else:
            self._leave(State.FAILED)

    @contextmanager
    def during(self, activity: str, allow_slow: bool = False) -> Iterator[None]:
        """Names the current activity for error messages, as in "step 7".

        With `allow_slow`, the other ranks wait beyond the timeout for a rank that is making progress.
        """
        self._send({"activity": activity})
        if not (allow_slow and self._monitor):
            yield
            return
        self._allow_slow = True
        set_timeout_of_all_groups(SLOW_WORK_TIMEOUTS * self._timeout_minutes)
        try:
            yield
        finally:
            self._allow_slow = False
            set_timeout_of_all_groups(self._timeout_minutes)

    def _start_coordinator(self) -> Coordinator:
        host = os.environ.get("MASTER_ADDR", self._report.host)
        token = secrets.token_hex()
        with _listening_socket(host, backlog=self._world.size) as listener:
            self._start_monitor(listener, token=token, ranks=self._world.size, coordinator=None)
            return Coordinator((host, listener.getsockname()[1]), token, self._report)

    def _join(self, coordinator: Coordinator) -> None:
        with socket.create_connection(coordinator.address, timeout=CONNECT_SECONDS) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(encode({"token": coordinator.token, "report": self._report}))
            welcome = encode({})
            if connection.recv(len(welcome)) != welcome:
                raise RunError(f"rank 0 is not what answers at {coordinator.address[0]}")
            self._start_monitor(connection, coordinator=coordinator.report)

    def _start_monitor(self, own_socket: socket.socket, **settings: Any) -> None:
        settings |= {
            "socket": own_socket.fileno(),
            "report": self._report,
            "pid": os.getpid(),
            "timeout": self._limits.timeout,
        }
        self._monitor = subprocess.Popen(
            [sys.executable, "-S", "-P", "-c", MONITOR, Path(__file__).parents[1]],
            env=os.environ | {"TNL_MONITOR": json.dumps(settings)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[own_socket.fileno()],
            bufsize=0,
            start_new_session=True,  # A signal to the rank's process group must not suspend the monitor too.
        )
        self._heartbeat_thread.start()

    def _send_heartbeats(self, heartbeat: Heartbeat) -> None:
        while not self._leaving.wait(self._limits.interval):
            self._send(heartbeat.sample(self._allow_slow))

    def _send(self, message: dict[str, Any]) -> None:
        if self._monitor and self._monitor.stdin:
            with suppress(BrokenPipeError):  # The other monitors treat a dead monitor as a dead rank.
                self._monitor.stdin.write(encode(message))

    def _leave(self, state: State) -> None:
        if self._monitor is None:
            return
        self._leaving.set()
        self._heartbeat_thread.join()
        self._send({"state": state, "busy": False})
        with self._monitor:  # The pipe closes only after the monitor has exited, or it would report a dead rank.
            self._monitor.wait()
        self._monitor = None


def _listening_socket(host: str, backlog: int) -> socket.socket:
    """Listens on a free port of every interface, as the process group's store does, unless the job is local."""
    if host in LOOPBACK:
        return socket.create_server(("127.0.0.1", 0), backlog=backlog)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=backlog)
    return socket.create_server(("", 0), backlog=backlog)
