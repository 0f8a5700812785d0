"""`tnl generate`."""

from ..eval.options import GenerateOptions as Options
from .terminal.options import parse


def main(words: list[str]) -> None:
    options = parse(Options, words)
    from ..eval.generation import generate

    generate(options)
