"""Opens whatever `data.path` names: a prepared folder as it is, and raw text through the cache."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..common.paths import user_path
from .errors import DataError
from .formats.text_files import read_text
from .ingest.prepare import Preparation
from .store.checksums import cache_folder
from .store.corpus import Corpus
from .store.shards import MANIFEST, READER_VERSION, digest, is_prepared, read_record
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
    """Opens a prepared folder, or prepares raw text once into `$TNL_CACHE`. The options are those of `prepare`.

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
        template = user_path(chat_template, "data.chat_template")
        if not template.is_file() or digest(read_text(template)) != recipe.get("chat_template"):
            raise DataError(
                f"{path} was not prepared with the template in {chat_template}. Remove data.chat_template, or prepare "
                "the conversations again with it."
            )
    if validation_fraction and corpus.validation is None:
        log.warning("%s has no held-out documents: data.validation_fraction applies only when text is prepared", path)
    return corpus


def check_tokenizer(corpus: Corpus, name: str, end_token: str | None = None) -> None:
    """Refuses a tokenizer that is not the corpus's own, as far as that can be told without the network."""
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


def read_by_earlier_releases(source: str | None) -> list[Corpus]:
    """Returns the cached corpora of a source that an earlier release made. Only a run that began on one may use it."""
    corpora = []
    for folder, manifest in _cached_manifests():
        # A run that resumes in another directory puts a folder before its relative paths.
        shorter, longer = sorted((Path(str(name)).parts for name in (manifest["source"], source)), key=len)
        if longer[len(longer) - len(shorter) :] == shorter and manifest.get("reader", 1) < READER_VERSION:
            with suppress(DataError):  # the run then prepares the source again
                corpora.append(Corpus(folder))
    return corpora


def _through_cache(with_tokenizer: Callable[[str], Preparation], tokenizer: str) -> Corpus:
    """Returns the cached corpus of some text. A hub tokenizer is downloaded only if there is none yet."""
    for copy in _stored_copies(tokenizer) if is_hub_name(tokenizer) else []:
        folder = _folder_of(with_tokenizer(str(copy)))
        if os.path.exists(folder / MANIFEST):
            return Corpus(folder)
    preparation = with_tokenizer(tokenizer)
    return preparation.run(_folder_of(preparation))


def _folder_of(preparation: Preparation) -> Path:
    """Names a cached corpus by all that could change its tokens, or its copy of the tokenizer."""
    # `cp -p`, `tar` and `rsync` can replace a file and keep its size and modification time, but not its change time.
    changed_at = [path.stat().st_ctime_ns for part in preparation.parts for path in part.files]
    tokenizer, backend = preparation.encoder.tokenizer, preparation.encoder.backend
    steps = json.loads(backend.to_str()) if backend else {}
    roles = [tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id]
    settings = [roles, tokenizer.chat_template, steps.get("normalizer"), steps.get("pre_tokenizer")]
    return cache_folder() / "corpora" / digest([READER_VERSION, preparation.recipe(), changed_at, settings])[:24]


def _stored_copies(name: str) -> list[Path]:
    """Returns the cached corpora's copies of a tokenizer, one for each version of it."""
    copies = {}
    for folder, manifest in _cached_manifests():
        stored = manifest["tokenizer"]
        is_as_published = manifest.get("chat", {}).get("own_template", True)
        if stored["name"] == name and is_as_published and digest(stored["files"]) not in copies:
            with suppress(DataError):
                copies[digest(stored["files"])] = Corpus(folder).tokenizer_dir
    return list(copies.values())


def _cached_manifests() -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted(cache_folder().glob(f"corpora/*/{MANIFEST}")):
        with suppress(DataError):  # a damaged corpus is reported only to those who ask for it
            yield path.parent, read_record(path)
