"""Non-blocking messages between processes, as lines of JSON."""

import json
import os
from contextlib import suppress
from typing import Any

LONGEST_LINE = 2**16


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Link:
    """Sends and receives messages on the file descriptor of a pipe or a socket."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._partial_line = b""
        self.is_closed = False

    def fileno(self) -> int:
        return self._descriptor

    def send(self, message: dict[str, Any]) -> None:
        """Sends a message, or drops it if the other end is closed or its buffer is full."""
        with suppress(OSError):
            os.write(self._descriptor, encode(message))

    def receive(self) -> list[dict[str, Any]]:
        """Returns the messages that have arrived. It drops malformed lines, which an incomplete send can leave."""
        try:
            data = os.read(self._descriptor, 16 * LONGEST_LINE)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        self.is_closed = not data or len(self._partial_line) > LONGEST_LINE
        messages = []
        for line in lines:
            with suppress(ValueError, RecursionError):
                messages.append(json.loads(line))
        return [message for message in messages if isinstance(message, dict)]

    def close(self) -> None:
        os.close(self._descriptor)
