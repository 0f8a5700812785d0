"""Declares the options for tokenising a source, which `tnl prepare`, `prepare` and `open_corpus` share."""

from dataclasses import dataclass

from ...common.options import BELOW_ONE, at_least, between, one_of, option


@dataclass
class PrepareOptions:
    source: str | None = option(None, "a file, folder, glob or hub name; by default Python's standard library")
    tokenizer: str = option("bytes", "or a hub name, a folder or a tokenizer.json")
    text_column: str | None = option(None, "of the source's tables and records")
    subset: str | None = option(None, "of a hub data set")
    split: str = option("train", "of a hub data set, or among files named for their splits; all reads every file")
    max_tokens: int | None = option(None, "stop after this many, validation included", at_least(2))
    validation_fraction: float = option(0.0, "the share of documents to hold out", BELOW_ONE)
    workers: int | None = option(None, "tokenising threads; by default one for each core", between(1, 4096))
    end_token: str | None = option(None, "the token that ends a document, for a tokenizer that names none")
    token_dtype: str | None = option(None, "of a file of ids that has no header", one_of("uint16", "uint32"))
    chat_template: str | None = option(None, "a Jinja file for conversations; by default the tokenizer's own")
