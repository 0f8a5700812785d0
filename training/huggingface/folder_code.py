"""Checks on the code that a model's folder names. tnl runs only installed code, and none from the folder."""

import ast
import importlib.util
from pathlib import Path
from typing import Any

from ...common.errors import RunError
from ...model.convert.standalone import standalone_files


def refuse_named_code(settings: dict[str, Any], folder: Path) -> None:
    """Refuses a model's settings if loading them would import a file of its folder, or fetch a kernel from the hub."""
    for key, value in settings.items():
        if "_implementation" in key and "/" in str(value):
            raise RunError(f"The config of {folder} names code to download, in {key}. Remove that key.")
        if isinstance(value, dict):
            refuse_named_code(value, folder)
    mixers = settings.get("mixers")
    for mixer in (*(mixers if isinstance(mixers, list | tuple) else ()), settings.get("feed_forward")):
        *module, _ = str(mixer).split(".")
        if "__main__" in module[1:] or any(path.is_relative_to(folder.resolve()) for path in _locations(module)):
            raise RunError(
                f"The class {mixer} would run a program, or code inside {folder}. If you trust that code, move it out "
                "of the model's folder and install it."
            )


def check_mixer_code(mixers: list[str], feed_forward: str, folder: Path) -> None:
    """Refuses an export whose copy of a user's layer differs from the installed one, which tnl would run instead."""
    carried = {path.name: path for path in folder.glob("user_*.py")}
    own = [name for name in (*mixers, feed_forward) if "." in name]
    if not carried or not own:
        return
    installed = standalone_files(mixers=mixers, feed_forward=feed_forward)
    for name, path in sorted(carried.items()):
        if name not in installed or _statements(path.read_text(encoding="utf-8")) != _statements(installed[name]):
            raise RunError(
                f"The installed code of {', '.join(own)} is not the code that "
                f"{folder} was exported with, which is in {name}. Install that version or, to run the new code on "
                "these weights, delete the folder's user_*.py."
            )


def _locations(module: list[str]) -> list[Path]:
    """The paths that importing a module would pass through. Nothing is imported to find them."""
    if not module or not module[0].isidentifier() or module[0] == "__main__":
        return []
    if (spec := importlib.util.find_spec(module[0])) is None:
        return []
    roots = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return [Path(root, *module[1:depth]).resolve() for root in roots for depth in range(1, len(module) + 1)]


def _statements(source: str) -> str:
    """A module's syntax tree, without comments, docstrings and the names of tnl's files, which releases may move."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level and not (node.module or "").startswith("user_"):
            node.module = None
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)
