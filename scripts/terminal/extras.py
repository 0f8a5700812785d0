"""The optional packages that some verbs need."""

import importlib.util

from ...common.errors import ConfigError


def require_server() -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise ConfigError("The server needs Starlette and Uvicorn. In the repository, run `pip install -e '.[serve]'`.")
