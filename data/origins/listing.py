"""Decides which files a folder or a glob stands for, in a fixed order. It refuses a folder whose meaning is unclear."""

import glob
import json
import logging
import mimetypes
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from ...common.errors import one_line
from ..errors import DataError
from ..formats.compression import DECOMPRESSORS, format_suffix
from ..formats.not_text import description_of
from ..formats.readers import TABLE_READERS
from ..formats.side_files import TOKEN_SUFFIXES, is_megatron_cache, token_files
from ..store.shards import is_prepared
from .splits import ALL, files_of_split, leak

log = logging.getLogger(__name__)

SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", *TABLE_READERS)
NOT_STANDARD_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
ABOUT_THE_DATA = re.compile(
    r"((readme|licen[sc]e)([-_][\w-]+|\.[a-z]{2}(-[a-z]+)?)?|copying|notice|changelog|citation|requirements|(md5|sha\d+|check)sums?)"
    r"(\.txt|\.text|\.md|\.markdown|\.rst)?|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
MEDIA = ("image", "audio", "video", "font")
UNREAD_BYTES = 1 << 20  # a folder may have this much in files that are not read, or a tenth of what is read


def folder_files(folder: Path, split: str, wants_tokens: bool = False) -> list[Path]:
    """Returns the folder's text files or token files of one split, without those that only describe the data."""
    if is_prepared(folder):
        raise DataError(f"{folder} is prepared already. Train on it with data.path={folder}, or prepare its source.")
    try:
        found = list(_walk(_saved_split(folder, split)))
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error}. Make it readable, or name the files with a glob.") from error
    files = [path for path in found if format_suffix(path) in SUFFIXES]
    texts = [path for path in files if not ABOUT_THE_DATA.fullmatch(path.name)]
    arrays = [path for path in found if path.suffix in TOKEN_SUFFIXES]
    if any(path.suffix != ".idx" or not texts for path in arrays):  # Tables of text may have indices too.
        files, found = _token_paths(arrays, found)
        if (texts := sorted({*texts} & {*found})) and not wants_tokens:
            raise DataError(
                f"{folder} holds both token ids, such as {files[0].name}, and text, such as {texts[0].name}. Name one "
                f"kind with a glob: '{folder}/**/*{files[0].suffix}' or '{folder}/**/*{texts[0].suffix}'."
            )
    else:
        _refuse_unread(folder, texts, unread=[path for path in found if format_suffix(path) not in SUFFIXES])
        files = texts if any(format_suffix(path) in TABLE_READERS for path in texts) else files
    if not files:
        raise DataError(f"{folder} has no file ending in {', '.join(SUFFIXES)}. Check data.path.")
    files = files_of_split(files, folder, split)
    _refuse_copies(files)
    if unused := sorted(set(found) - set(files)):
        some = ", ".join(str(path.relative_to(folder)) for path in unused[:5])
        log.warning("Leaving out %d file(s) of %s that are not %s text, such as %s", len(unused), folder, split, some)
    return files


def glob_files(pattern: Path, split: str = ALL) -> list[Path]:
    """Returns the files that match. Existing folders at the pattern's start are taken literally, even with `[`."""
    root = next((folder for folder in pattern.parents if os.path.isdir(folder)), Path())
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    files = sorted({root / match for match in matches if not os.path.isdir(root / match)})
    saved = {folder: set(_visible(folder)) for folder in {path.parent for path in files if path.suffix == ".arrow"}}
    files = [path for path in files if path.suffix != ".arrow" or path in saved[path.parent]]
    if arrays := [path for path in files if path.suffix in TOKEN_SUFFIXES]:
        of_tokens, others = _token_paths(arrays, files)
        files = sorted(of_tokens + others)
    data = [path for path in files if format_suffix(path) in SUFFIXES + TOKEN_SUFFIXES]  # test.py is no test set
    if split == "train" and (held_out := set(data) - set(files_of_split(data, root, split))):
        raise leak(min(held_out))
    return files if split in ("train", ALL) or not files else files_of_split(files, root, split)


def _token_paths(arrays: list[Path], found: list[Path]) -> tuple[list[Path], list[Path]]:
    """Returns the files of ids, and those among `found` that are neither ids nor their side files."""
    files = token_files(arrays)
    used = {path for file in files for path in (file.path, *file.side_files)}
    used |= set(arrays)  # a mask may have an index of its own
    others = [
        path
        for path in found
        if path not in used and not is_megatron_cache(path) and not path.name.endswith(".ds.metadata")
    ]
    return [file.path for file in files], others


def _refuse_unread(folder: Path, texts: list[Path], unread: list[Path]) -> None:
    """Refuses a folder in which much of the data has suffixes that are not read, such as a repository of code."""
    unread = [
        path
        for path in unread
        # `mimetypes` takes TypeScript for video.
        if not (mimetypes.guess_type(path)[0] or "").startswith(MEDIA) or path.suffix == ".ts"
        if not ABOUT_THE_DATA.fullmatch(path.name) and os.path.isfile(path)
    ]
    size, unread_size = (
        sum(path.stat().st_size for path in paths if os.path.isfile(path)) for paths in (texts, unread)
    )
    is_outnumbered = len(unread) > 10 * len(texts) and unread_size > size / 10
    if unread_size > min(size, max(size / 10, UNREAD_BYTES)) or is_outnumbered:
        largest = max(unread, key=os.path.getsize)
        as_text = f"To read such files as plain text, name them with a glob such as '{folder}/**/*{largest.suffix}'."
        raise DataError(
            f"Reading {folder} would leave out {len(unread):,} file(s) with {unread_size:,} bytes, because only "
            f"{' '.join(SUFFIXES)} are read from a folder. "
            + (description_of(largest) or f"{largest} is one of them. {as_text}")
            + (f" To read only the others, use a glob such as '{folder}/**/*{texts[0].suffix}'." if texts else "")
        )


def _refuse_copies(files: list[Path]) -> None:
    """Refuses a file that is there twice: packed and unpacked, in two table formats, or through a linked folder."""
    folders = {folder: folder.resolve() for folder in {path.parent for path in files}}
    seen: dict[tuple[Path, str], Path] = {}
    for path in files:
        name = path.stem if path.suffix.lower() in DECOMPRESSORS else path.name
        name = Path(name).stem if format_suffix(path) in TABLE_READERS else name
        if (first := seen.setdefault((folders[path.parent], name), path)) != path:
            raise DataError(
                f"{first} and {path} seem to hold the same text. Remove one, or name the files with a glob."
            )


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the visible files under a folder. It follows links, and passes over prepared folders."""
    if folder.resolve() in ancestors:
        return
    for path in _visible(folder):
        if not path.is_dir():
            yield path
        elif not is_prepared(path):
            yield from _walk(path, (*ancestors, folder.resolve()))


def _visible(folder: Path) -> list[Path]:
    """Lists a folder without its hidden files, and without the results that `datasets` caches beside a data set."""
    paths = sorted(
        path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__MACOSX", "__pycache__"))
    )
    if folder / "dataset_info.json" not in paths:
        return paths
    if folder / "state.json" not in paths:
        return [path for path in paths if not re.fullmatch(r"cache-\w+\.arrow|tmp\w{8}", path.name)]
    own = [folder / Path(str(file.get("filename"))).name for file in _listed(folder / "state.json", "_data_files")]
    return own + [path for path in paths if path.suffix != ".arrow" and path.name != "state.json"]


def _saved_split(folder: Path, split: str) -> Path:
    """Returns the folder of one split if `DatasetDict.save_to_disk` wrote this folder, and otherwise the folder."""
    if split == ALL or not (folder / "dataset_dict.json").is_file():
        return folder
    splits = _listed(folder / "dataset_dict.json", "splits")
    chosen = [split] if split in splits else splits if split == "train" else []
    if len(chosen) != 1:
        raise DataError(f"{folder} has the splits {splits}. Set data.split (`split` in tnl prepare) to one of them.")
    return folder / chosen[0]


def _listed(path: Path, key: str) -> list:
    try:
        return list(json.loads(path.read_bytes())[key])
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} is damaged ({one_line(error)}). Save the data set again.") from error


def standard_library() -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [name for name in subfolders if name not in NOT_STANDARD_LIBRARY]
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(path for path in files if path.is_file())
