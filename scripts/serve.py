"""`tnl serve`."""

from ..inference.options import ServeOptions as Options
from ..inference.options import require_server
from .terminal.options import parse


def main(words: list[str]) -> None:
    options = parse(Options, words)
    require_server()
    from ..inference.server.running import serve

    serve(options)
