"""Implements `tnl tokenizer`, which trains a byte-level BPE tokenizer."""

from dataclasses import dataclass

from ..common.errors import ConfigError
from ..common.options import REQUIRED, at_least, between, option
from ..common.paths import output_folder, path_or_name, user_path
from ..configs.schema import STANDARD_LIBRARY
from .terminal.options import as_argument, parse


@dataclass
class Options:
    """Trains a byte-level BPE tokenizer, with ChatML's chat tokens and template."""

    source: str = option(REQUIRED, "a file, folder, glob or hub name, of text or conversations")
    out: str = option(REQUIRED, "a new or empty folder")
    size: int = option(32_768, "the number of tokens, with 256 bytes and 9 special ones", between(265, 2**20))
    max_chars: int = option(1_000_000_000, "read about this many characters, from all over the source", at_least(1))
    text_column: str | None = option(None, "the column or key that holds the text")
    subset: str | None = option(None, "the subset of a hub data set")
    split: str = option("train", "the split of a hub data set, or of files named for theirs; all reads every file")


def main(words: list[str]) -> None:
    options = parse(Options, words)
    out = output_folder(options.out, "out")
    source = None if options.source == STANDARD_LIBRARY else path_or_name(options.source, "source")
    from ..data.bpe import train_tokenizer
    from ..data.origins.sources import find_parts
    from ..data.store.shards import is_prepared

    if source and is_prepared(user_path(source, "source")):
        raise ConfigError(f"{source} holds tokens already. Set source to the text that it was prepared from.")
    parts = find_parts(source, options.text_column, options.subset, options.split)
    chars = train_tokenizer(parts, options.size, options.max_chars, out)
    print(f"Trained {options.size:,} tokens on {chars:,} characters.")
    print(f"Use them with data.tokenizer={as_argument(out)}")
