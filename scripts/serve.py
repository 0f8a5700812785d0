"""Implements `tnl serve`, which answers requests in OpenAI's format."""

from ..common.imports import without_garbage_collection
from ..inference.options import ServeOptions as Options
from ..inference.options import require_server
from .terminal.options import parse


def main(words: list[str]) -> None:
    options = parse(Options, words)
    require_server()
    with without_garbage_collection():
        from ..inference.server.running import serve

    serve(options)
