"""Declares the options of `tnl bench serving`."""

from dataclasses import dataclass

from ...common.options import REQUIRED, between, option
from ...inference.options import LENGTH


@dataclass
class Options:
    """Measures the server's tokens a second beside the bare decoder's, and two questions about one long document."""

    out: str = option(REQUIRED, "the folder for serving.json and serving.md")
    preset: str | None = option(None, "by default tnl_0.4b, or tnl_tiny on a CPU")
    clients: int = option(64, "concurrent clients, each of which streams one answer after another", between(1, 1024))
    tokens: int = option(256, "the mean length of an answer", between(2, 100_000))
    document: int = option(65_000, "the document's length in tokens", LENGTH)
