"""A rank's side of the watchdog: it starts its guard, and keeps it told of what it does."""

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
from .link import encode
from .pulse import Pulse
from .verdict import PATIENCE, Limits, Report, State

log = logging.getLogger(__name__)

# The guard finds this folder as a package of its own, and so starts without torch or site-packages.
GUARD = "import sys; sys.path.insert(0, sys.argv[1]); from watchdog.guard import main; main()"
LOOPBACK = ("127.0.0.1", "localhost")
CONNECT_SECONDS = 30
GLOOS_ERROR = re.compile(r"gloo/|Connection (closed|reset) by peer")  # it has no type of its own


class Hub(NamedTuple):
    """Where rank 0's guard listens."""

    address: tuple[str, int]
    token: str
    report: Report


class Watchdog:
    """Within its block, a rank that hangs or dies ends every rank within the timeout. All ranks enter together.

    A single rank keeps nobody waiting, and is not watched.
    """

    def __init__(self, world: World, timeout_minutes: float) -> None:
        self._world = world
        self._timeout_minutes = timeout_minutes
        self._limits = Limits(60 * timeout_minutes)
        self._report = Report(world.rank, socket.gethostname())
        self._guard: subprocess.Popen | None = None
        self._patient = False
        self._leaving = threading.Event()
        self._beating = threading.Thread(target=self._beat, args=(Pulse(),), name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        if self._world.size == 1:
            return self
        try:
            hub = self._world.on_main(self._open_hub)
            self._world.on_all(lambda: None if self._world.is_main else self._join(hub))
        except RunError as error:
            self._leave(State.FINISHED)
            log.warning(
                "The watchdog is off, so a rank that hangs is not named, and may not end the job: %s. "
                "Let all nodes reach any TCP port of rank 0's at MASTER_ADDR.",
                error,
            )
        return self

    def __exit__(self, _: type | None, error: BaseException | None, __: object) -> None:
        if error is None:
            self._leave(State.FINISHED)
        elif _is_from_a_collective(error):
            if self._guard:
                log.error("Rank %d: %s", self._world.rank, str(error).partition("\n")[0])
            self._leave(State.CUT_OFF)  # the guard ends this process, once it knows which rank is to blame
        else:
            self._leave(State.FAILED)

    @contextmanager
    def during(self, activity: str, patient: bool = False) -> Iterator[None]:
        """Names what all ranks do from now on, as in "step 7".

        In a `patient` block, ranks may wait beyond the timeout for one that is seen to be working.
        """
        self._send({"activity": activity})
        if not (patient and self._guard):
            yield
            return
        self._patient = True
        set_timeout_of_all_groups(PATIENCE * self._timeout_minutes)
        try:
            yield
        finally:
            self._patient = False
            set_timeout_of_all_groups(self._timeout_minutes)

    def _open_hub(self) -> Hub:
        host = os.environ.get("MASTER_ADDR", self._report.host)
        token = secrets.token_hex()
        with _listener(host, backlog=self._world.size) as listener:
            self._start_guard(listener, token=token, ranks=self._world.size, hub=None)
            return Hub((host, listener.getsockname()[1]), token, self._report)

    def _join(self, hub: Hub) -> None:
        with socket.create_connection(hub.address, timeout=CONNECT_SECONDS) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(encode({"token": hub.token, "report": self._report}))
            welcome = encode({})
            if connection.recv(len(welcome)) != welcome:
                raise RunError(f"rank 0 is not what answers at {hub.address[0]}")
            self._start_guard(connection, hub=hub.report)

    def _start_guard(self, own_socket: socket.socket, **settings: Any) -> None:
        settings |= {
            "socket": own_socket.fileno(),
            "report": self._report,
            "pid": os.getpid(),
            "timeout": self._limits.timeout,
        }
        self._guard = subprocess.Popen(
            [sys.executable, "-S", "-P", "-c", GUARD, Path(__file__).parents[1]],
            env=os.environ | {"TNL_GUARD": json.dumps(settings)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[own_socket.fileno()],
            bufsize=0,
            start_new_session=True,  # a signal to the rank's process group must not stop it too
        )
        self._beating.start()

    def _beat(self, pulse: Pulse) -> None:
        while not self._leaving.wait(self._limits.tick):
            self._send(pulse.take(self._patient))

    def _send(self, message: dict[str, Any]) -> None:
        if self._guard and self._guard.stdin:
            with suppress(BrokenPipeError):  # the other guards take a lost guard for a lost rank
                self._guard.stdin.write(encode(message))

    def _leave(self, state: State) -> None:
        if self._guard is None:
            return
        self._leaving.set()
        self._beating.join()
        self._send({"state": state, "busy": False})
        with self._guard:  # which closes the pipe, but only after the guard has ended
            self._guard.wait()
        self._guard = None


def _listener(host: str, backlog: int) -> socket.socket:
    """A free port on every interface, like the process group's store, unless the job stays on one machine."""
    if host in LOOPBACK:
        return socket.create_server(("127.0.0.1", 0), backlog=backlog)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=backlog)
    return socket.create_server(("", 0), backlog=backlog)


def _is_from_a_collective(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and bool(GLOOS_ERROR.search(str(error))))
