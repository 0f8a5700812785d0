"""Declares the options of `tnl bench data`."""

from dataclasses import dataclass

from ...common.options import NOT_NEGATIVE, REQUIRED, between, option


@dataclass
class Options:
    """Times preparation against the bare tokenizer, on a source and on a multiple of it, and then the loader."""

    out: str = option(REQUIRED, "the folder for data.json and data.md, and meanwhile for the shards")
    source: str | None = option(None, "a file, folder or glob; by default Python's standard library")
    tokenizer: str = option("openai-community/gpt2", "a hub name or a folder")
    text_column: str | None = option(None, "the column or key that holds the text")
    workers: int | None = option(None, "tokenising threads; by default one for each core", between(1, 4096))
    scale: int = option(10, "the larger run reads the source this many times", between(2, 10_000))
    seconds: float = option(1.0, "time each loader for this long", NOT_NEGATIVE)
