"""Implements `tnl fit`, which fits a scaling law to finished runs."""

from dataclasses import dataclass

from ..common.errors import ConfigError
from ..common.markdown import read_plain
from ..common.options import LARGEST_INTEGER, between, one_of, option
from ..common.paths import output_folder, user_path
from ..configs.catalogue import sizes
from ..configs.counts import read_count
from .terminal.options import parse

KEYS = ("out=", "size=", "parameters=", "tokens=", "loss=", "-")  # Other words are folders, whose names may have = too.


@dataclass
class Options:
    """`tnl fit RUN_DIR...` fits a scaling law to the final losses of each family and recipe among the runs."""

    out: str = option("scaling", "the folder for fit.json, fit.md and fit.png")
    size: str | None = option(None, "the size of a planned run whose loss to predict", one_of(*sizes()))
    parameters: str | None = option(None, "its active parameters, instead of size, such as 380M")
    tokens: str | None = option(None, "its tokens, such as 8B")
    loss: list[float] = option(
        [], "find the least compute for these; by default the lowest that all families reached", between(0, 1e6)
    )


def main(words: list[str]) -> None:
    options = parse(Options, [word for word in words if word.startswith(KEYS)])
    runs = [user_path(word, "RUN_DIR") for word in words if not word.startswith(KEYS)]
    out = output_folder(options.out, "out")
    if not runs:
        raise ConfigError("Name the folders of runs: `tnl fit runs/ladder/*`.")
    parameters, tokens = _count("parameters", options.parameters), _count("tokens", options.tokens)
    if (options.size is not None) + (parameters is not None) != (tokens is not None):
        raise ConfigError("A planned run takes tokens, and either size or parameters, as in size=0.4b tokens=8B.")
    from ..eval.scaling.study import Planned, fit_runs

    fit_runs(runs, out, Planned(options.size, parameters, tokens) if tokens else None, options.loss)
    print(f"{read_plain(out / 'fit.md')}\nThe figure is {out / 'fit.png'}")


def _count(key: str, text: str | None) -> int | None:
    if text is None:
        return None
    if not 0 < (count := read_count(key, text)) <= LARGEST_INTEGER:
        raise ConfigError(f"{key} must be from 1 to {LARGEST_INTEGER:.0e}, not {text}.")
    return count
