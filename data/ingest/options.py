"""Declares the options for tokenising a source, which `tnl prepare`, `prepare` and `open_corpus` share."""

from dataclasses import dataclass

from ...common.options import BELOW_ONE, at_least, between, one_of, option


@dataclass
class PrepareOptions:
    source: str | None = option(None, "a file, folder, glob or hub name; by default Python's standard library")
    tokenizer: str = option("bytes", "bytes, a hub name, a folder or a tokenizer.json")
    text_column: str | None = option(None, "the column or key that holds the text")
    subset: str | None = option(None, "the subset of a hub data set")
    split: str = option("train", "the split of a hub data set, or of files named for theirs; all reads every file")
    max_tokens: int | None = option(None, "stop after this many tokens, validation included", at_least(2))
    validation_fraction: float = option(0.0, "the share of documents to hold out", BELOW_ONE)
    workers: int | None = option(None, "tokenising threads; by default one for each core", between(1, 4096))
    end_token: str | None = option(None, "the token that ends a document, for a tokenizer that names none")
    token_dtype: str | None = option(None, "the type of the ids in a headerless file", one_of("uint16", "uint32"))
    chat_template: str | None = option(None, "a Jinja file for conversations; by default the tokenizer's own")
