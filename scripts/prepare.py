"""`tnl prepare`."""

from dataclasses import asdict, dataclass
from pathlib import Path

from .options import parse


@dataclass
class Options:
    """Tokenises text into a folder of shards. The same command again goes on where a killed one stopped."""

    out: str  # a new or empty folder
    source: str | None = None  # a file, folder, glob or hub name; by default Python's standard library
    tokenizer: str = "bytes"  # or a hub name, or a folder
    text_column: str | None = None
    subset: str | None = None  # of a hub data set
    split: str = "train"
    max_tokens: int | None = None
    validation_fraction: float = 0.0  # the share of documents to hold out
    workers: int | None = None  # by default one for each core


def main(words: list[str]) -> None:
    options = parse(Options, words)
    from ..data.prepare import prepare

    corpus = prepare(**asdict(options) | {"out": Path(options.out)})
    for name, part in (("train", corpus), ("validation", corpus.validation)):
        if part is not None:
            print(f"{name}: {part.num_tokens:,} tokens in {part.num_documents:,} documents")
    print(f"Train on it with data.path={options.out}")
