"""`tnl bench serving`."""

from dataclasses import dataclass

from ...common.markdown import read_plain
from ...common.options import REQUIRED, between, option
from ...common.paths import output_folder
from ...configs.presets import preset_config
from ...inference.options import LENGTH
from ..terminal.extras import require_server
from ..terminal.options import parse


@dataclass
class Options:
    """Measures the server's tokens a second beside the bare decoder's, and two questions about one long document."""

    out: str = option(REQUIRED, "the folder for serving.json and serving.md")
    preset: str | None = option(None, "by default tnl_0.4b, or tnl_tiny on a CPU")
    clients: int = option(64, "each of which streams one answer after another", between(1, 1024))
    tokens: int = option(256, "of an answer, on average", between(2, 100_000))
    document: int = option(65_000, "its tokens", LENGTH)


def main(words: list[str]) -> None:
    options = parse(Options, words)
    out = output_folder(options.out, "out")
    require_server()
    import torch

    from ...eval.benchmarks.serving import run_benchmark

    name = options.preset or ("tnl_0.4b" if torch.cuda.is_available() else "tnl_tiny")
    run_benchmark(name, preset_config(name).model, options.clients, options.tokens, options.document, out)
    print(read_plain(out / "serving.md"))
