"""Resumes runs that an earlier release began on raw conversations, for which it found other targets."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...common.paths import user_path
from ...configs.schema import Config
from ...data.cache import earlier_preparations
from ...data.sampling.mixture import Mixture
from ...data.store.shards import is_prepared
from ..feeding.text import Text
from .checkpoint_files import Manifest, latest_manifest

log = logging.getLogger(__name__)


def as_first_prepared(text: Text, config: Config) -> Text:
    """Gives a run that an earlier release began on raw conversations the corpora that it has been reading."""
    mixture = text.mixture
    saved = latest_manifest(user_path(config.run.dir, "run.dir")) if config.run.dir and mixture.chat else None
    if not (saved and isinstance(mixture, Mixture) and has_earlier_targets(saved, config)):
        return text
    if saved.corpus == mixture.fingerprint:
        return text
    read = {key.partition(":")[0] for key in saved.handover or [saved.corpus]}
    corpora = {
        name: next((earlier for earlier in earlier_preparations(corpus) if earlier.fingerprint in read), corpus)
        for name, corpus in mixture.corpora.items()
    }
    if not any(corpus.chat and "stop_ids" in corpus.chat for corpus in corpora.values()):
        earlier = Mixture(corpora, mixture.shares)
        if earlier.fingerprint == saved.corpus:
            log.warning("This run keeps the targets that an earlier release found. A branch gets the corrected ones.")
            held_out = {name: corpora[name].validation if name in corpora else None for name in text.held_out}
            return Text(earlier, {name: held_out[name] or corpus for name, corpus in text.held_out.items()})
    log.warning(
        "The corpus that an earlier release prepared for this run is not in the cache. The run goes on with corrected "
        "targets, in another order."
    )
    return text


def has_earlier_targets(saved: Manifest, config: Config) -> bool:
    """Whether a checkpoint trained on this config's raw conversations, with the targets of an earlier release."""
    if not saved.chat or "stop_ids" in saved.chat:
        return False
    paths = [source.path for source in config.data.sources.values()] or [config.data.path]
    has_raw_source = not all(path and is_prepared(user_path(path, "data.path")) for path in paths)
    return has_raw_source and _selection(saved.config["data"]) == _selection(asdict(config.data))


def _selection(data: dict[str, Any]) -> list[str]:
    """The settings that choose a run's conversations. A path counts by its last part, since a project may move."""
    keys = ("path", "weight", "text_column", "subset", "split", "max_tokens", "chat_template", "validation_fraction")
    return [Path(str(source.get(key))).name for source in (data, *data["sources"].values()) for key in keys]
