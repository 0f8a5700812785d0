"""Starts the server. It binds the address first, which fails quickly, and then loads the model."""

import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from tokenizers.models import BPE, Unigram

from ...common.errors import ConfigError, RunError
from ..engine import Engine
from ..loading import load_fused
from ..models import NoDecoder, is_recurrent
from ..options import SERVED_LENGTH, ServeOptions
from .access import Settings
from .app import Service

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 10  # Requests that are under way get this long to finish.


def serve(options: ServeOptions) -> None:
    """Serves until SIGINT or SIGTERM."""
    settings = settings_of(options)
    with listening_socket(options.host, options.port) as listener:
        engine = load_engine(options)
        engine.warm_up()
        host, port, *_ = listener.getsockname()
        if not ipaddress.ip_address(host).is_loopback:
            settings = settings._replace(is_loopback=False)
        if settings.api_key is None and not settings.is_loopback:
            log.warning("Anyone who reaches %s may use the model. Set TNL_API_KEY, or host=127.0.0.1.", host)
        log.info("Decoding with %s.", engine.scheduler.decoder.describe())
        log.info(
            f"Limits: {engine.max_length:,} tokens a sequence, {options.batch_size:,} sequences at once and "
            f"{options.queue:,} waiting, {options.max_body_mib:g} MiB a body."
        )
        log.info("Serving %s at http://%s:%d/v1", settings.names[0], f"[{host}]" if ":" in host else host, port)
        http_server(engine, settings).run(sockets=[listener])


def settings_of(options: ServeOptions) -> Settings:
    api_key = os.environ.get("TNL_API_KEY") if options.api_key is None else options.api_key
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable() and " " not in api_key):
        raise ConfigError(
            "api_key, or TNL_API_KEY, must be printable ASCII without spaces, and not empty. Set another."
        )
    names = (options.name or Path(options.model).name or options.model, options.model)
    return Settings(
        names,
        api_key,
        body_bytes=int(options.max_body_mib * 2**20),
        sequences=options.batch_size + options.queue,
        hosts=tuple(name.lower() for name in options.allowed_hosts),
        share_cache=options.share_cache,
    )


def listening_socket(host: str, port: int) -> socket.socket:
    if not host:
        raise ConfigError("host is empty. Set 127.0.0.1, or 0.0.0.0 to let other machines in.")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family, backlog=2048)
        return socket.socket(family, kind, protocol, bound.detach())  # asyncio sets TCP_NODELAY only if it names TCP
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot listen on host={host} port={port}: {error}. Set another.") from None


def http_server(engine: Engine, settings: Settings) -> uvicorn.Server:
    words = engine.tokenizer.backend_tokenizer.model
    if isinstance(words, BPE | Unigram):
        words._resize_cache(0)  # Otherwise timing could reveal the clients' cached words.
    app = Service(engine, settings).app()
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS))


@contextmanager
def in_background(engine: Engine, settings: Settings) -> Iterator[int]:
    """Serves from another thread on the loopback address, and yields the free port that it took."""
    server = http_server(engine, settings)
    with listening_socket("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def load_engine(options: ServeOptions) -> Engine:
    loaded = load_fused(options.model, options.step, options.dtype, options.device)
    try:
        return Engine(
            loaded.model,
            loaded.tokenizer,
            batch_size=options.batch_size,
            max_length=options.max_length or (SERVED_LENGTH if is_recurrent(loaded.model) else None),
            cache_bytes=int(options.cache_gib * 2**30),
        )
    except NoDecoder as reason:
        raise RunError(f"tnl cannot serve {options.model}: {reason}. Name a model that tnl trained.") from None
