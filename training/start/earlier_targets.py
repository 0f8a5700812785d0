"""Resumes runs on raw conversations that were begun by an earlier release, which computed other loss masks."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...artifacts.checkpoint.folder import Manifest
from ...common.paths import user_path
from ...configs.schema import Config
from ...data.store.shards import is_prepared

log = logging.getLogger(__name__)


def warn_of_earlier_targets(saved: Manifest, config: Config, fingerprint: str) -> None:
    """Tells the user which loss masks such a run resumes with. `fingerprint` is that of the text it has opened."""
    if not has_earlier_targets(saved, config):
        return
    if saved.corpus == fingerprint:
        log.warning("This run keeps the targets that an earlier release found. A branch gets the corrected ones.")
    else:
        log.warning(
            "The corpus that an earlier release prepared for this run is not in the cache. The run goes on with "
            "corrected targets, in another order."
        )


def has_earlier_targets(saved: Manifest, config: Config) -> bool:
    """Returns whether a checkpoint trained on this config's raw conversations with an earlier release's loss masks."""
    if not saved.chat or "stop_ids" in saved.chat:
        return False
    paths = [source.path for source in config.data.sources.values()] or [config.data.path]
    has_raw_source = not all(path and is_prepared(user_path(path, "data.path")) for path in paths)
    return has_raw_source and _selection(saved.config["data"]) == _selection(asdict(config.data))


def _selection(data: dict[str, Any]) -> list[str]:
    """Returns the settings that select a run's conversations. Paths count by their last part, as a project may move."""
    keys = ("path", "weight", "text_column", "subset", "split", "max_tokens", "chat_template", "validation_fraction")
    return [Path(str(source.get(key))).name for source in (data, *data["sources"].values()) for key in keys]
