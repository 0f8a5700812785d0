"""Implements `tnl batch`, which shows the text of a run's step."""

from ..common.imports import without_garbage_collection
from ..common.paths import user_path
from ..training.replay import BatchOptions as Options
from .terminal.options import parse


def main(words: list[str]) -> None:
    options = parse(Options, words)
    run = user_path(options.run, "run")
    with without_garbage_collection():
        from ..training.replay.report import describe_step

    for line in describe_step(run, options):
        print(line)
