"""Which files a folder or a glob stands for, in a fixed order."""

import glob
import logging
import os
import re
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError
from ..formats.compression import CORRUPT, format_suffix
from ..formats.not_text import refuse_other_formats
from ..formats.readers import TABLE_READERS
from ..formats.token_files import TOKEN_SUFFIXES
from ..store.shards import is_prepared

log = logging.getLogger(__name__)

SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", *TABLE_READERS)
NOT_STANDARD_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
METADATA = re.compile(r"(readme|licen[sc]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
SPLIT_NAME = r"(?:^|[-_./])({})(?:[-_.]?\d[^/]*|(?:\.\w+)*)(?:/|$)"  # train.csv, c4-train.00001.json.gz, test/a.txt
SPLIT_ALIASES = {"valid": "validation", "val": "validation", "dev": "validation"}


class _SplitName(NamedTuple):
    """What a name such as c4-train.00001.json.gz says."""

    stem: str  # "c4-"
    split: str  # "train"


def folder_files(folder: Path, split: str, wants_tokens: bool = False) -> list[Path]:
    """The folder's text files, without a data set's description and without the files of its other splits.

    With `wants_tokens`, or if it has no text but a description, they are its files of token ids.
    """
    if is_prepared(folder):
        raise DataError(f"{folder} is prepared already. Train on it with data.path={folder}, or prepare its source.")
    try:
        found = list(_walk(folder))
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error}. Make it readable, or name the files with a glob.") from error
    files = [path for path in found if format_suffix(path) in SUFFIXES]
    of_tokens = [path for path in found if path.suffix in TOKEN_SUFFIXES]
    if of_tokens and (wants_tokens or all(map(_is_metadata, files))):
        files = of_tokens
    if any(map(_is_table, files)):
        files = [path for path in files if not _is_metadata(path)]
    if not files:
        for path in found[:1]:  # such as an archive that is yet to be unpacked
            with suppress(OSError, *CORRUPT):
                refuse_other_formats(path, is_columnar=False)
        raise DataError(
            f"{folder} has no file ending in {', '.join(SUFFIXES)}. "
            f"To read other files as plain text, name them with a glob such as '{folder}/**/*.py'."
        )
    split = SPLIT_ALIASES.get(split, split)
    names = {path: name for path in files if (name := _split_name(path.relative_to(folder), split))}
    if split == "train":
        others = _other_splits(names)
        files = [path for path in files if path not in others]
    elif not (files := [path for path, name in names.items() if name.split == split]):
        raise DataError(f"No file in {folder} is named for data.split={split}. Remove it, and name the files wanted.")
    if unused := sorted(set(found) - set(files)):
        some = ", ".join(str(path.relative_to(folder)) for path in unused[:5])
        log.warning("Leaving out %d file(s) of %s that are not %s text, such as %s", len(unused), folder, split, some)
    return files


def _is_table(path: Path) -> bool:
    return format_suffix(path) in TABLE_READERS


def _is_metadata(path: Path) -> bool:
    if path.name.lower() == "state.json":  # a common word, so only where `datasets` saved it
        return path.with_name("dataset_info.json").exists()
    return METADATA.fullmatch(path.name) is not None


def _split_name(path: Path, wanted: str) -> _SplitName | None:
    words = "|".join([re.escape(wanted), "train", "validation", "test", *SPLIT_ALIASES])
    text = path.as_posix().lower()
    if not (match := re.search(SPLIT_NAME.format(words), text)):
        return None
    return _SplitName(stem=text[: match.start(1)].rpartition("/")[2], split=SPLIT_ALIASES.get(match[1], match[1]))


def _other_splits(names: dict[Path, _SplitName]) -> set[Path]:
    """The files that are a training file's validation or test set.

    A book's title may end in "train" or "test" too. So plain files must share their stem, as wiki.train.txt and
    wiki.test.txt do.
    """
    training = {path: name.stem for path, name in names.items() if name.split == "train"}
    stems = set(training.values())
    has_tables = any(map(_is_table, training))
    others = set()
    for path, name in names.items():
        if name.split == "train" or not training:
            continue
        if name.stem in stems or (has_tables and (_is_table(path) or not name.stem)):
            others.add(path)
        elif "" in {name.stem, *stems}:  # only one of the two has a title
            log.warning("Reading %s as training text. If it is a %s set, move it out of the folder.", path, name.split)
    return others


def glob_files(pattern: Path) -> list[Path]:
    """The files that match. The folders that exist at the pattern's start are names, even with a `[` in them."""
    root = next((folder for folder in pattern.parents if os.path.isdir(folder)), Path())
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return sorted({root / match for match in matches if not os.path.isdir(root / match)})


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The visible files under a folder, through links, but not inside prepared folders."""
    if folder.resolve() in ancestors:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$", "__MACOSX")):
            continue
        if not path.is_dir():
            yield path
        elif not is_prepared(path):
            yield from _walk(path, (*ancestors, folder.resolve()))


def standard_library() -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [name for name in subfolders if name not in NOT_STANDARD_LIBRARY]
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(path for path in files if path.is_file())
