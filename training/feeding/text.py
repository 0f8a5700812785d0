"""Opens the text that a run's `data` section names."""

import math
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from ...common.errors import ConfigError
from ...common.paths import user_path
from ...configs.schema import RETRIEVAL, SINGLE_SOURCE, STANDARD_LIBRARY, Config, Data, Source
from ...data.cache import check_tokenizer, open_corpus, read_by_earlier_releases
from ...data.errors import DataError, MayBeHeldOut
from ...data.origins.splits import ALL
from ...data.overlap import without_overlap
from ...data.sampling.mixture import Mixture
from ...data.sampling.recall import RecallTask
from ...data.store.corpus import Corpus
from ...data.store.shards import is_prepared
from ...data.tokenizer import Encoder

TokenSource = Mixture | RecallTask

TRIAL_TOKENS = 5_000_000  # This is less than half of the standard library, and enough for `experiment=tnl_tiny`.
# The presets name this tokenizer, and they must open a prepared folder on a machine that never downloaded it.
PRESET_TOKENIZER = "openai-community/gpt2"


class Text(NamedTuple):
    mixture: TokenSource  # The run trains on this.
    held_out: dict[str, Corpus]  # These give `val_loss`.
    sets: dict[str, Corpus] = {}  # These are the texts of `validation.sets`.


def check_data_is_named(config: Config, stored: dict[str, Any] | None) -> None:
    """Refuses to default to the standard library for anything but a short trial from random weights.

    Args:
        stored: the config of the checkpoint that the run continues. A run that began this way may finish as planned.
    """
    data, train = config.data, config.train
    if data.path or data.sources or data.recall_pairs:
        return
    tokens = train.steps * train.batch_size * train.seq_len
    allowed = 0 if config.run.init_from else TRIAL_TOKENS
    if stored and (stored["data"]["path"] or stored["data"]["sources"]):
        allowed = 0
    elif stored:
        allowed = max(allowed, math.prod(stored["train"][key] for key in ("steps", "batch_size", "seq_len")))
    if tokens > allowed:
        raise ConfigError(
            f"This run of {tokens:,} tokens names no data. Set data.path to your text, or to {STANDARD_LIBRARY} "
            "for Python's standard library, which is the default only for a short trial from random weights."
        )


def open_run_text(config: Config, trained_on: str | None) -> Text:
    """Opens everything that a run trains and validates on."""
    validating = config.validation.every > 0
    text = open_text(config.data, validating, trained_on)
    paths = config.validation.sets if validating else {}
    sets = {
        name: _open_validation(f"validation.sets.{name}", path, text.mixture, is_resumed=bool(trained_on))
        for name, path in paths.items()
    }
    return text._replace(sets={name: corpus for name, corpus in sets.items() if corpus})


def open_text(data: Data, validating: bool, trained_on: str | None = None) -> Text:
    """Opens every source. Raw text is tokenised on first use, which can take hours.

    Args:
        trained_on: the corpus fingerprint of a checkpoint that was trained with these same settings, if any.
    """
    if data.recall_pairs:
        return Text(RecallTask(data.recall_pairs, data.recall_vocabulary), {})
    mixture = (trained_on and _as_an_earlier_release_read(data, trained_on)) or _open_sources(data, bool(trained_on))
    corpora = mixture.corpora
    if not validating:
        return Text(mixture, {})
    if data.validation_path:
        column = _shared_column(data, data.validation_path)
        unseen = _open_validation("data.validation_path", data.validation_path, mixture, bool(trained_on), column)
        return Text(mixture, {"validation": unseen} if unseen else {})
    held_out = {}
    for name, corpus in corpora.items():
        others = [other for other in corpora.values() if _may_train_on_held_out(other, corpus)]
        if corpus.validation and (unseen := without_overlap(corpus.validation, others)):
            held_out[name] = unseen
    return Text(mixture, held_out)


def _open_validation(
    key: str, path: str, mixture: TokenSource, is_resumed: bool, text_column: str | None = None
) -> Corpus | None:
    """Opens the text that `key` names, without its documents that are in the training data. A new run needs some."""
    try:
        corpus = open_corpus(path, str(mixture.tokenizer_dir), text_column=text_column)
    except MayBeHeldOut:
        corpus = open_corpus(path, str(mixture.tokenizer_dir), text_column=text_column, split=ALL)
    unseen = without_overlap(corpus, list(mixture.corpora.values()) if isinstance(mixture, Mixture) else [])
    if unseen is None and not is_resumed:
        raise DataError(
            f"Every validation document of {path} is in the training data too. Take them out of the training data, "
            f"or set {key} to other text."
        )
    return unseen


def _open_sources(data: Data, is_resumed: bool) -> Mixture:
    sources = sources_of(data)
    tokenizer = data.tokenizer
    if prepared := _first_prepared(data):
        if tokenizer is not None:
            check_tokenizer(
                prepared, tokenizer, data.end_token, may_be_absent=is_resumed or tokenizer == PRESET_TOKENIZER
            )
        tokenizer = str(prepared.tokenizer_dir)  # Raw sources then need no access to the hub either.
    corpora = {
        name: open_corpus(
            None if source.path == STANDARD_LIBRARY else source.path,
            tokenizer,
            text_column=source.text_column or _shared_column(data, source.path),
            subset=source.subset,
            split=source.split,
            max_tokens=source.max_tokens,
            validation_fraction=0.0 if data.validation_path else data.validation_fraction,
            end_token=data.end_token,
            chat_template=data.chat_template,
        )
        for name, source in sources.items()
    }
    retrieval = next((name for name, source in data.sources.items() if source.path == RETRIEVAL), None)
    return Mixture(corpora, {name: source.weight for name, source in (sources | data.sources).items()}, retrieval)


def _as_an_earlier_release_read(data: Data, fingerprint: str) -> Mixture | None:
    """Finds a run's tokens in the cache of an earlier release, which may have parsed the same text differently."""
    sources, prepared = sources_of(data), _which_are_prepared(data)
    if all(prepared[source.path] for source in sources.values()):
        return None
    choices = [
        [Corpus(source.path)] if source.path and prepared[source.path] else read_by_earlier_releases(source.path)
        for source in sources.values()
    ]
    for corpora in product(*choices):
        with suppress(DataError):
            mixture = Mixture(dict(zip(sources, corpora)), {name: source.weight for name, source in sources.items()})
            if mixture.fingerprint == fingerprint:
                return mixture
    return None


def _may_train_on_held_out(other: Corpus, corpus: Corpus) -> bool:
    """Tells whether `other` can train on a document that `corpus` holds out, by a smaller fraction or another hash."""
    theirs, own = other.manifest["recipe"], corpus.manifest["recipe"]
    has_other_hash = theirs.get("holdout_hash") != own.get("holdout_hash")
    return has_other_hash or theirs["validation_fraction"] < own["validation_fraction"]


def tokenizer_size(data: Data) -> int:
    """Returns the data's vocabulary size, without tokenising any text."""
    if data.recall_pairs:
        return data.recall_vocabulary
    prepared = _first_prepared(data)
    return prepared.vocab_size if prepared else Encoder(data.tokenizer or "bytes", data.end_token).vocab_size


def data_tokenizer(data: Data) -> str:
    """Returns the name or the folder of the text's tokenizer."""
    prepared = _first_prepared(data)
    return str(prepared.tokenizer_dir) if prepared else data.tokenizer or "bytes"


def sources_of(data: Data) -> dict[str, Source]:
    """Returns the sources of a mixture that hold text, or the single source that `data.path` names."""
    if data.sources:
        return {name: source for name, source in data.sources.items() if source.path != RETRIEVAL}
    return {SINGLE_SOURCE: Source(path=data.path, subset=data.subset, split=data.split, max_tokens=data.max_tokens)}


def _shared_column(data: Data, path: str | None) -> str | None:
    """Returns `data.text_column` for a path, or None for a prepared folder that is mixed with raw text."""
    prepared = _which_are_prepared(data)
    return None if prepared[path] and not all(prepared.values()) else data.text_column


def _first_prepared(data: Data) -> Corpus | None:
    prepared = _which_are_prepared(data)
    paths = (source.path for source in sources_of(data).values())
    corpora = [Corpus(path) for path in paths if path and prepared[path]]
    return max(corpora, key=lambda corpus: corpus.chat is not None, default=None)  # Raw chats use its template.


def _which_are_prepared(data: Data) -> dict[str | None, bool]:
    """Returns whether each training and validation path is a prepared folder."""
    paths = {f"data.sources.{name}.path": source.path for name, source in sources_of(data).items()}
    paths = paths if data.sources else {"data.path": data.path}
    if data.validation_path:
        paths["data.validation_path"] = data.validation_path
    return {path: path is not None and is_prepared(user_path(path, key)) for key, path in paths.items()}
