"""Decides who may use the server: it checks the API key, and that no web page sent the request."""

import ipaddress
import secrets
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from .errors import Refusal


class Settings(NamedTuple):
    names: tuple[str, ...]  # the names that the model answers to, of which replies give the first
    api_key: str | None
    body_bytes: int
    sequences: int  # the most sequences that may be running or waiting
    hosts: tuple[str, ...] = ()  # names that clients may use beyond the machine's own, in lower case
    is_loopback: bool = True  # whether the server listens on a loopback address
    share_cache: bool = False


def check_site(headers: Headers, settings: Settings) -> None:
    """Refuses what a browser sends for a web page: a foreign Origin or, after DNS rebinding, a foreign Host."""
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    if not _is_own_host(_hostname(f"//{host}"), settings):
        raise Refusal(403, f"The Host {host[:100]!r} is not this server's. Add its name to the server's allowed_hosts.")
    if origin is not None and origin.partition("://")[2] != host and _hostname(origin) not in settings.hosts:
        raise Refusal(403, f"The Origin {origin[:100]!r} is refused. Add its name to the server's allowed_hosts.")


def has_key(headers: Headers, settings: Settings) -> bool:
    """Returns whether the request bears the server's API key, or the server has none."""
    if settings.api_key is None:
        return True
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), settings.api_key.encode())


def _is_own_host(name: str, settings: Settings) -> bool:
    """Tells whether to accept a Host. A non-local server takes any IP address, and any name if it demands a key."""
    if name in ("localhost", socket.gethostname().lower(), *settings.hosts):
        return True
    try:
        return ipaddress.ip_address(name).is_loopback or not settings.is_loopback
    except ValueError:
        return not settings.is_loopback and settings.api_key is not None


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
