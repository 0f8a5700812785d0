"""Validates the paths that users type."""

import os
from pathlib import Path

from .errors import ConfigError

LONGEST_NAME = 255  # Both limits are Linux's, in bytes.
LONGEST_PATH = 4095


def user_path(text: str | Path, key: str) -> Path:
    """Returns a typed path with `~` expanded. `key` is the option that an error message names."""
    typed = str(text)
    if not typed:
        raise ConfigError(f"{key} is empty. Set it to a path.")
    if "\0" in typed:
        raise ConfigError(f"{key} holds a NUL character, which no path can. Remove it.")
    expanded = os.path.expanduser(typed)
    if expanded.startswith("~"):
        home = typed.partition("/")[0]
        raise ConfigError(
            f"{key}={typed}: {home} is no user's home folder. Correct it, or write ./{typed} if that is the name."
        )
    path = Path(expanded)
    if len(os.fsencode(path)) > LONGEST_PATH or any(len(os.fsencode(name)) > LONGEST_NAME for name in path.parts):
        raise ConfigError(
            f"{key} is too long for a path. Keep each name to {LONGEST_NAME} bytes, and all to {LONGEST_PATH:,}."
        )
    if str(path).startswith("~"):  # Path drops the ./ that kept this name from being read as a home folder.
        return path.absolute()
    return path


def path_or_name(text: str, key: str) -> str:
    """Validates a path that may also be a glob or a hub name, and returns it as a string."""
    path = user_path(text, key)
    return str(path) if "~" in text else text


def output_folder(text: str | Path, key: str) -> Path:
    """Returns a typed path after checking that a folder can be written there. It creates nothing."""
    path = user_path(text, key)
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise ConfigError(f"{key}={text} cannot be a folder, because a file is in the way. Set another {key}.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(f"{key}={text} cannot be written, because {nearest} is read-only. Set another {key}.")
    return path
