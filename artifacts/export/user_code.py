"""Checks the code that a saved model names. tnl runs only installed code, and none from the model's folder."""

import ast
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...common.errors import RunError
from ...common.files import write_text
from ...common.plugins import refuse_code_inside
from ...model.convert.standalone import CannotCarry, standalone_files


def refuse_named_code(settings: dict[str, Any], folder: Path) -> None:
    """Refuses a model's settings if loading them would import a file of its folder, or fetch a kernel from the hub.

    `import_class` refuses a package that contains a model's folder. This covers the folder being on `sys.path`.
    """
    for key, value in settings.items():
        if "_implementation" in key and "/" in str(value):
            raise RunError(f"The config of {folder} names code to download, in {key}. Remove that key.")
        if isinstance(value, dict):
            refuse_named_code(value, folder)
    refuse_code_inside(_user_classes(settings), folder)


def save_user_code(settings: dict[str, Any], folder: Path) -> None:
    """Replaces `folder` with a copy of the user's layers as an export would carry them, for `check_user_code`."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(CannotCarry):  # Such a layer can still be trained. Exporting it reports the cause.
        for name, source in _installed_code(settings).items():
            write_text(folder / name, source)


def check_user_code(settings: dict[str, Any], folder: Path) -> None:
    """Refuses a model whose copy of a user's layer differs from the installed one, which tnl would run instead."""
    copies = sorted(folder.glob("user_*.py")) if _user_classes(settings) else []
    installed = _installed_code(settings) if copies else {}
    for path in copies:
        if _statements(path.read_text(encoding="utf-8")) != _statements(installed.get(path.name, "")):
            raise RunError(
                f"The installed code of {', '.join(_user_classes(settings))} is not the code that this model was "
                f"saved with, which is in {path}. Install that version or, to run the new code on these weights, "
                f"delete {folder / 'user_*.py'}."
            )


def _user_classes(settings: dict[str, Any]) -> list[str]:
    """Returns the layers that a model's settings name by an import path."""
    mixers = settings.get("mixers")
    names = [*(mixers if isinstance(mixers, list | tuple) else ()), settings.get("feed_forward")]
    return [name for name in map(str, names) if "." in name]


def _installed_code(settings: dict[str, Any]) -> dict[str, str]:
    if not _user_classes(settings):
        return {}
    files = standalone_files(mixers=settings.get("mixers"), feed_forwards=[settings.get("feed_forward", "glu")])
    return {name: source for name, source in files.items() if name.startswith("user_")}


def _statements(source: str) -> str:
    """Returns a module's syntax tree without comments, docstrings and the names of tnl's files, which may move."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level and not (node.module or "").startswith("user_"):
            node.module = None
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)
