"""Finds the folder of a model that the user names by its path or by its name on the hub."""

import functools
import os
import re
from pathlib import Path

from huggingface_hub import snapshot_download

from ...common.errors import RunError, one_line
from ...common.paths import user_path

HUB_MODEL = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*", re.ASCII)
# These leave out second copies of the weights. tnl compares `user_*.py` with the installed layers, and never runs them.
FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model", "model*.safetensors", "user_*.py"]
OLDER_WEIGHTS = "pytorch_model*.bin"


def is_hub_model(name: str) -> bool:
    """Tells whether a name has the form owner/model. If a folder has the owner's name, it is a mistyped path."""
    match = HUB_MODEL.fullmatch(name)
    return match is not None and not os.path.exists(match["owner"])


def model_folder(name: str, key: str) -> Path:
    """Returns the absolute path of a model or a run, which it downloads if need be. Errors name the option `key`."""
    return _download(name, key) if is_hub_model(name) else user_path(name, key).absolute()


@functools.cache
def _download(name: str, key: str) -> Path:
    try:
        folder = Path(snapshot_download(name, allow_patterns=FILES))
        if not any(folder.glob("model*.safetensors")):
            folder = Path(snapshot_download(name, allow_patterns=[*FILES, OLDER_WEIGHTS]))
    except Exception as error:  # the hub client passes on whatever its HTTP client raises
        raise RunError(
            f"{key}={name} is no folder, and reading it from the hub failed: {one_line(error)}. "
            "Check the name, and `hf auth login` for a gated model."
        ) from None
    return folder
