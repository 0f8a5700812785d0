"""`tnl generate`."""

from ..inference.options import GenerateOptions as Options
from .terminal.options import parse


def main(words: list[str]) -> None:
    options = parse(Options, words)
    from ..inference.generation import generate

    generate(options)
