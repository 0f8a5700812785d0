"""Resumes runs that an earlier release began on raw data, which this release may turn into other tokens or targets."""

import logging
import os
from dataclasses import asdict
from typing import Any

from ...artifacts.run_files import TOKENIZER
from ...common.paths import user_path
from ...configs.load import settings_in
from ...configs.schema import Config
from ...data.store.shards import is_prepared
from ..feeding.text import sources_of
from .finding import Start
from .inheriting import is_path, with_paths_found

log = logging.getLogger(__name__)


def names_same_data(start: Start, config: Config) -> bool:
    """Tells whether a config names the files that a checkpoint's run read, with the same options for reading them."""
    stored = _deciding_settings(start.manifest.config["data"])
    found = _deciding_settings(with_paths_found(start.manifest.config, start)["data"])
    now = _deciding_settings(asdict(config.data))

    def is_same(key: str) -> bool:
        if key == "tokenizer" and now[key] == str(start.run / TOKENIZER):  # This is the run's copy of its tokenizer.
            return True
        if not (is_path(key) and isinstance(now[key], str) and isinstance(stored[key], str)):
            return now[key] == stored[key]
        return _real(now[key]) in map(_real, [found[key], *start.places_of(stored[key])])

    return now.keys() == stored.keys() and all(map(is_same, now))


def has_earlier_targets(start: Start, config: Config) -> bool:
    """Tells whether a checkpoint trained on this config's raw conversations, with the targets of an earlier release."""
    chat = start.manifest.chat
    if not chat or "stop_ids" in chat or not names_same_data(start, config):
        return False
    paths = (source.path for source in sources_of(config.data).values())
    return not all(path and is_prepared(user_path(path, "data.path")) for path in paths)


def warn_of_earlier_targets(start: Start, config: Config, fingerprint: str) -> None:
    """Says which targets such a run resumes on, given the fingerprint of the text that it has opened."""
    if not has_earlier_targets(start, config):
        return
    if start.manifest.corpus == fingerprint:
        log.warning("This run keeps the targets that an earlier release found. A branch gets the corrected ones.")
    else:
        log.warning(
            "The corpus that an earlier release prepared for this run is not in the cache. The run goes on with "
            "corrected targets, in another order."
        )


def _deciding_settings(data: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that decide the training tokens. Of `validation_path`, only whether it is set does."""
    others = {"validation_path": bool(data["validation_path"]), "reset_documents": None, "shuffle_rows": None}
    return dict(settings_in(data | others))


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))
