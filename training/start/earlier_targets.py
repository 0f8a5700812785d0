"""Lets a run resume on the data that an earlier release prepared, and keeps new runs off its wrong chat targets."""

import logging
import os
from dataclasses import asdict
from typing import Any

from ...artifacts.run_files import TOKENIZER
from ...common.paths import user_path
from ...configs.load import settings_in
from ...configs.schema import Config
from ...data.errors import DataError
from ...data.sampling.mixture import Mixture
from ...data.store.shards import is_prepared
from ..feeding.text import Text, sources_of
from .finding import Start
from .inheriting import is_path, with_paths_found

log = logging.getLogger(__name__)

ORDER_KEYS = ("reset_documents", "shuffle", "shuffle_rows")  # These keys of `data` only arrange the tokens.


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


def check_targets(text: Text, config: Config, resumed: Start | None) -> None:
    """Refuses an earlier release's chat targets for a new run or branch, and tells a resumed run which ones it gets.

    They cannot be corrected from the stored ids, which lack the messages' weights and some tool calls and stop tokens.
    """
    training = text.mixture.corpora.values() if isinstance(text.mixture, Mixture) else ()
    corpora = [*training, *text.held_out.values(), *text.sets.values()]
    outdated = next((corpus for corpus in corpora if corpus.chat and "stop_ids" not in corpus.chat), None)
    if outdated and not resumed:
        raise DataError(
            f"An earlier release prepared {outdated.path}, and its targets can miss tool calls, stop tokens and an "
            f"opening <think>, and ignore `weight: 0`. Prepare {outdated.manifest['source']} again into a new folder "
            "with `tnl prepare`, and name that instead. Only a run that began on the old folder can resume on it."
        )
    if resumed and resumed.manifest.corpus != text.mixture.fingerprint:
        if has_earlier_targets(resumed, config):
            log.warning(
                "The corpus that an earlier release prepared for this run is not in the cache. The run goes on with "
                "corrected targets, in another order."
            )
    elif outdated:
        log.warning("This run keeps the targets that an earlier release found. A branch needs the corrected ones.")


def _deciding_settings(data: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that decide the training tokens. Of `validation_path`, only whether it is set does."""
    others = {"validation_path": bool(data["validation_path"]), **dict.fromkeys(ORDER_KEYS)}
    return dict(settings_in(data | others))


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))
