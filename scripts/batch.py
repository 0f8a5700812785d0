"""`tnl batch`."""

from ..common.paths import user_path
from ..training.replay import BatchOptions as Options
from .terminal.options import parse


def main(words: list[str]) -> None:
    options = parse(Options, words)
    run = user_path(options.run, "run")
    from ..training.replay.report import describe_step

    for line in describe_step(run, options):
        print(line)
