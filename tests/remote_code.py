"""Remembers the imports of each source file that an export carries, since hundreds of exports have the same files.

Writing an export searches each file for its imports, and transformers does so several times as it loads one. Every
result is stored under the file's contents, so a file that a test has edited is searched again.
"""

import copy
import functools
from pathlib import Path

from transformers import dynamic_module_utils

from tnl.model.convert import standalone


def remembered(function, key_of):
    results = {}

    @functools.wraps(function)
    def lookup(*arguments):
        if (key := key_of(*arguments)) not in results:
            results[key] = function(*arguments)
        return copy.deepcopy(results[key])

    return lookup


def source_of(module, sources):
    path = sources.find(module)
    return module, path, path and path.read_bytes(), frozenset(sources.packages)


@functools.cache
def speed_up():
    for name in ("get_imports", "get_relative_imports"):
        search = remembered(getattr(dynamic_module_utils, name), lambda path: Path(path).read_bytes())
        setattr(dynamic_module_utils, name, search)
    standalone._flatten = remembered(standalone._flatten, source_of)


def search_our_files(folder):
    """Fills the memory with the files of all our mixers, for the processes that fork from this one."""
    for name, text in standalone.standalone_files().items():
        Path(folder, name).write_text(text)
        dynamic_module_utils.get_imports(Path(folder, name))
        dynamic_module_utils.get_relative_imports(Path(folder, name))
