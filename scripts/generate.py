"""Implements `tnl generate`, which continues prompts, or chats."""

from ..common.imports import without_garbage_collection
from ..inference.options import GenerateOptions as Options
from .terminal.options import parse


def main(words: list[str]) -> None:
    options = parse(Options, words)
    with without_garbage_collection():
        from ..inference.generation import generate

    generate(options)
