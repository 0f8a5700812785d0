"""Opens whatever `data.path` names: a prepared folder as it is, and raw text through the cache."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..common.paths import user_path
from .chat.sources import with_fixed_date
from .errors import DataError
from .formats.text_files import read_text
from .ingest.options import PrepareOptions
from .ingest.prepare import Preparation
from .store.checksums import cache_folder
from .store.corpus import Corpus
from .store.shards import MANIFEST, READER_VERSION, digest, is_prepared, read_record
from .tokenizer import Encoder, downloaded_fingerprint, is_hub_name, load_tokenizer

log = logging.getLogger(__name__)


def open_corpus(path: str | None, tokenizer: str | None = None, **options: Any) -> Corpus:
    """Opens a prepared folder, or prepares raw text once into `$TNL_CACHE`. The options are those of `prepare`.

    `tokenizer=None` means the folder's own, or `bytes` for raw text. Any number of processes may call this at once:
    one prepares, and the others wait on a file lock that has no timeout. What is prepared opens without the network.
    """
    asked = PrepareOptions(path, str(tokenizer or "bytes"), **options)
    if not path or not is_prepared(user_path(path, "data.path")):
        return _through_cache(asked)
    corpus = Corpus(path)
    if tokenizer is not None:
        check_tokenizer(corpus, asked.tokenizer, asked.end_token)
    _check_options(corpus, asked)
    return corpus


def _check_options(corpus: Corpus, asked: PrepareOptions) -> None:
    """Refuses an option that is set to another value than a folder was prepared with."""
    made_with = corpus.manifest["recipe"]
    if asked.end_token is not None:
        made_with = made_with | {"end_token": load_tokenizer(str(corpus.tokenizer_dir)).eos_token}
    for key in ("text_column", "subset", "split", "max_tokens", "end_token"):
        if (value := getattr(asked, key)) not in (getattr(PrepareOptions, key), made_with.get(key)):
            raise DataError(
                f"{asked.source} was prepared with {key}={made_with[key]}, so data.{key}={value} cannot apply. "
                f"Remove data.{key}, or prepare the text again with it."
            )
    if asked.chat_template and corpus.chat:
        template = user_path(asked.chat_template, "data.chat_template")
        text = read_text(template) if template.is_file() else ""
        if made_with.get("chat_template") not in (digest(text), digest(with_fixed_date(text))):
            raise DataError(
                f"{asked.source} was not prepared with the template in {template}. Remove data.chat_template, or "
                "prepare the conversations again with it."
            )
    if asked.validation_fraction and corpus.validation is None:
        log.warning("%s has no held-out documents: data.validation_fraction applies only to raw text", asked.source)


def check_tokenizer(corpus: Corpus, name: str, end_token: str | None = None, may_be_absent: bool = False) -> None:
    """Refuses a tokenizer that is not the corpus's own, without using the network.

    One from the hub that is not downloaded cannot be compared. It is refused too, unless it `may_be_absent`.
    """
    own_name = corpus.manifest["tokenizer"]["name"]
    if name == str(corpus.tokenizer_dir):
        return
    if not is_hub_name(name):
        fingerprint: str | None = Encoder(name, end_token).fingerprint
    elif name == own_name.partition(" with the end token ")[0]:
        return
    else:
        fingerprint = downloaded_fingerprint(name, end_token)
    if fingerprint == corpus.tokenizer_fingerprint:
        return
    is_unknown = fingerprint is None and own_name != "bytes"
    fault = "is not downloaded, so the two cannot be compared" if is_unknown else "is a different one"
    message = f"{corpus.path} was prepared with the tokenizer {own_name!r}, and {name!r} {fault}."
    if not (is_unknown and may_be_absent):
        raise DataError(f"{message} Set data.tokenizer=null to use the folder's own, or prepare the text again.")
    log.warning("%s The folder's own is used.", message)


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


def _through_cache(options: PrepareOptions) -> Corpus:
    """Returns the cached corpus of some text. A hub tokenizer is downloaded only if there is none yet."""
    for copy in _stored_copies(options.tokenizer) if is_hub_name(options.tokenizer) else []:
        folder = _folder_of(Preparation(replace(options, tokenizer=str(copy))))
        if os.path.exists(folder / MANIFEST):
            return Corpus(folder)
    preparation = Preparation(options)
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
