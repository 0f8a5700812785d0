"""Opening whatever `data.path` names: a prepared folder as it is, raw text through the cache."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..common.paths import user_path
from .errors import DataError
from .ingest.prepare import Preparation
from .store.corpus import Corpus
from .store.shards import MANIFEST, VERSION, digest, is_prepared, read_record
from .tokenizer import Encoder, downloaded_fingerprint, is_hub_name

log = logging.getLogger(__name__)


def open_corpus(
    path: str | None,
    tokenizer: str | None = None,
    *,
    text_column: str | None = None,
    subset: str | None = None,
    split: str = "train",
    max_tokens: int | None = None,
    validation_fraction: float = 0.0,
    workers: int | None = None,
    end_token: str | None = None,
    chat_template: str | None = None,
) -> Corpus:
    """Open a prepared folder, or prepare raw text once into `$TNL_CACHE`. The options are those of `prepare`.

    `tokenizer=None` means the folder's own, or `bytes` for raw text. Any number of processes may call this at once:
    one prepares, and the others wait on a file lock that has no timeout. What is prepared opens without the network.
    """
    if not path or not is_prepared(user_path(path, "data.path")):
        with_tokenizer = partial(
            Preparation,
            path,
            text_column=text_column,
            subset=subset,
            split=split,
            max_tokens=max_tokens,
            validation_fraction=validation_fraction,
            workers=workers,
            end_token=end_token,
            chat_template=chat_template,
        )
        return _through_cache(with_tokenizer, str(tokenizer or "bytes"))

    corpus = Corpus(path)
    if tokenizer is not None:
        check_tokenizer(corpus, str(tokenizer), end_token)
    recipe = corpus.manifest["recipe"]
    asked = {"text_column": text_column, "subset": subset, "max_tokens": max_tokens}
    for key, value in (asked | {"split": None if split == "train" else split}).items():
        if value is not None and value != recipe[key]:
            raise DataError(
                f"{path} was prepared with {key}={recipe[key]}, so data.{key}={value} cannot apply. "
                f"Remove data.{key}, or prepare the text again with it."
            )
    if chat_template and corpus.chat:
        log.warning("%s keeps the template that it was prepared with: data.chat_template is for raw files", path)
    if validation_fraction and corpus.validation is None:
        log.warning("%s has no held-out documents: data.validation_fraction applies only when text is prepared", path)
    return corpus


def check_tokenizer(corpus: Corpus, name: str, end_token: str | None = None) -> None:
    """Refuse a tokenizer that is not the corpus's own, as far as that can be told without the network."""
    own_name = corpus.manifest["tokenizer"]["name"]
    if name == str(corpus.tokenizer_dir):
        return
    if not is_hub_name(name):
        is_same = Encoder(name, end_token).fingerprint == corpus.tokenizer_fingerprint
    elif name == own_name or own_name == "bytes":
        is_same = name == own_name
    elif fingerprint := downloaded_fingerprint(name, end_token):
        is_same = fingerprint == corpus.tokenizer_fingerprint
    else:
        log.warning(
            "Using the tokenizer that %s was prepared with, %r. data.tokenizer=%s is not downloaded, so the two were "
            "not compared.",
            corpus.path,
            own_name,
            name,
        )
        return
    if not is_same:
        raise DataError(
            f"{corpus.path} was prepared with the tokenizer {own_name!r}, and {name!r} is a different one. "
            f"Set data.tokenizer=null to use the folder's own, or prepare the text again with {name!r}."
        )


def _through_cache(with_tokenizer: Callable[[str], Preparation], tokenizer: str) -> Corpus:
    """The cache's corpus for some text. A hub's tokenizer is fetched only if there is none yet."""
    corpora = user_path(os.environ.get("TNL_CACHE") or "~/.cache/tnl", "TNL_CACHE") / "corpora"

    def folder_of(preparation: Preparation) -> Path:
        return corpora / digest([VERSION, preparation.recipe()])[:24]

    for copy in _stored_copies(corpora, tokenizer) if is_hub_name(tokenizer) else []:
        folder = folder_of(with_tokenizer(str(copy)))
        if os.path.exists(folder / MANIFEST):
            return Corpus(folder)
    preparation = with_tokenizer(tokenizer)
    return preparation.run(folder_of(preparation))


def earlier_preparations(corpus: Corpus) -> Iterator[Corpus]:
    """The cache's corpora of the same files and options as a cached one, from before targets had their present rule."""
    recipe = corpus.manifest["recipe"]
    for manifest in sorted(corpus.path.parent.glob(f"*/{MANIFEST}")) if "chat_encoding" in recipe else []:
        with suppress(DataError):  # a damaged corpus is reported to those who ask for it
            stored = read_record(manifest)["recipe"]
            is_same = all(recipe.get(key) == value for key, value in stored.items() if key != "chat_template")
            if is_same and "chat_encoding" not in stored:
                yield Corpus(manifest.parent)


def _stored_copies(corpora: Path, name: str) -> list[Path]:
    """The cached corpora's copies of a tokenizer, one for each version of it."""
    copies = {}
    for manifest in sorted(corpora.glob(f"*/{MANIFEST}")):
        with suppress(DataError):  # a damaged corpus is reported to those who ask for it
            record = read_record(manifest)
            stored = record["tokenizer"]
            is_as_published = record.get("chat", {}).get("own_template", True)
            if stored["name"] == name and is_as_published and stored["fingerprint"] not in copies:
                copies[stored["fingerprint"]] = Corpus(manifest.parent).tokenizer_dir
    return list(copies.values())
