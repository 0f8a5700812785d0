"""Imports a class that a config names by its import path, such as `my_package.MyMixer`.

A config may come with a stranger's model, and opening a model must not run its code. So a path is followed only into
code that was written for tnl and that is no part of a saved model or run. Only a subclass of the expected base is
returned, and nothing is called.
"""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from .errors import ConfigError, RunError

T = TypeVar("T")

IMPORTS_TNL = re.compile(rb"^\s*(from|import)\s+tnl\b", re.MULTILINE)
SAVED_FILES = {"config.json", "manifest.json", ".lock"}  # These mark an export, a checkpoint and a run folder.


def import_class(path: str, base: type[T], key: str) -> type[T]:
    """Returns the subclass of `base` at an import path. `key` is the config key that holds the path, for messages."""
    module, _, name = path.rpartition(".")
    if not module or not all(part.isidentifier() and not part.startswith("__") for part in path.split(".")):
        raise ConfigError(f"{key} must name a class by its import path, as in my_package.MyClass, not {path!r}.")
    try:
        packages = accumulate(module.split("."), lambda parent, part: f"{parent}.{part}")
        if outermost := next((package for package in packages if package not in sys.modules), None):
            _check_safe_to_import(outermost, subject=f"{path} in {key}")
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{path} in {key} cannot be imported: {error}. Install its package, or add its folder to PYTHONPATH."
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{path} in {key} must be a subclass of {base.__module__}.{base.__name__}.")
    return found


def refuse_code_inside(classes: Iterable[str], folder: Path) -> None:
    """Refuses import paths that lead into the folder of a model or a run."""
    for name in classes:
        package = name.partition(".")[0]
        spec = importlib.util.find_spec(package) if package.isidentifier() and package != "__main__" else None
        places = (
            [*(spec.submodule_search_locations or []), *([spec.origin] if spec.has_location else [])] if spec else []
        )
        if any(Path(str(place)).resolve().is_relative_to(folder.resolve()) for place in places):
            raise RunError(
                f"The class {name} would run code inside {folder}. If you trust that code, move it out of the "
                "folder and install it."
            )


def _check_safe_to_import(module: str, subject: str) -> None:
    """Reads the files of a module or package whose parent is imported already, and runs none of them."""
    spec = importlib.util.find_spec(module)
    if spec is None:
        raise ImportError(f"No module named {module!r}")
    folders = spec.submodule_search_locations or []
    files = [file for folder in folders for file in Path(folder).rglob("*")] if folders else [Path(spec.origin or "")]
    if saved := next((file for file in files if file.name in SAVED_FILES), None):
        raise ConfigError(
            f"{subject} is not imported, because {saved} looks like part of a saved model or run, and tnl runs no "
            "code that came with one. If the package is your own, move that file out of it."
        )
    sources = (file.read_bytes() for file in files if file.suffix == ".py" and file.is_file())
    if not module.startswith("tnl.") and not any(IMPORTS_TNL.search(source) for source in sources):
        raise ConfigError(
            f"{subject} is not imported, because no file of {module} imports tnl, so it is no plug-in. "
            "If the package is your own, add `import tnl` to it."
        )
