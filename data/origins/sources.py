"""Resolves a file, folder, glob or hub name into the parts that hold its documents, in a fixed order."""

import os
import tokenize
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...common.paths import user_path
from ..errors import DataError
from ..formats.compression import format_suffix
from ..formats.readers import kind_in_file, read_file
from ..formats.records import OTHER_COLUMNS, Record, expecting
from ..formats.side_files import TOKEN_SUFFIXES, TokenFile, token_files
from ..formats.token_files import TokenSettings, read_token_file
from ..formats.token_ids import Ids
from ..store.jobs import Job
from ..store.shards import digest
from .hub import HUB_NAME, read_hub
from .listing import SUFFIXES, folder_files, glob_files, standard_library
from .packages import SCHEME, find_packages
from .splits import ALL

PEEKED_PARTS = 100


class Part(NamedTuple):
    """A file, a package or a hub data set. `kind` tells the type of its records, if it can without the network."""

    identity: str  # This changes when the contents do, and is cheap to get.
    read: Callable[..., Iterator[Record]]  # for a hub data set, it also takes a job and a commit
    kind: Callable[[], type | None] = lambda: str
    name: str = "The source"  # the name that error messages use
    files: Sequence[Path] = ()

    def texts(self) -> Iterator[str]:
        """Yields the records, for a reader that takes only text."""
        return (expecting(str, record, self.name) or "" for record in self.read())

    @property
    def is_on_hub(self) -> bool:
        return self.identity.startswith("hub:")

    def at_commit(self, commit: str | None) -> "Part":
        """Pins a hub data set to a commit. Its identity stays, so a cached corpus is found without the hub."""
        return self._replace(read=partial(self.read, commit=commit)) if commit else self


def find_parts(
    source: str | None, text_column: str | None, subset: str | None, split: str, tokens: TokenSettings | None = None
) -> list[Part]:
    """Returns the parts of a source. A name that exists is never taken for a glob or a hub name.

    Without `tokens`, files of token ids are not read.
    """
    if source is None:
        _refuse_selection("The standard library", subset, split)
        return [Part(_identity(path), partial(_read_python, path)) for path in standard_library()]
    if not source.strip():
        raise DataError("The source is an empty string. Set data.path to a file, a folder, a glob or a hub name.")
    path = user_path(source, "source")
    if os.path.isdir(path):
        _refuse_selection(source, subset, "train")
        files = folder_files(path, split, wants_tokens=bool(tokens and tokens.dtype))
    elif files := [path] if _exists(path) else _megatron_files(path):
        _refuse_selection(source, subset, split)
    elif files := glob_files(path, split):
        _refuse_selection(source, subset, "train")
    elif source.startswith(SCHEME):
        _refuse_selection(source, subset, split)
        folder = source.removeprefix(SCHEME)
        packages = find_packages(user_path(folder, "source") if folder else None)
        return [
            Part(SCHEME + digest(list(map(_identity, package.files))), package.read, files=package.files)
            for package in packages
        ]
    elif HUB_NAME.fullmatch(source) and format_suffix(path) not in SUFFIXES and not Path(path.parts[0]).exists():
        read = partial(read_hub, source, text_column, subset, split)
        return [Part(f"hub:{source}", read, kind=partial(OTHER_COLUMNS.get, text_column or "", str), name=source)]
    else:
        raise DataError(
            f"No file matches {path.absolute()}. Set data.path (`source` in tnl prepare) to a file, a folder, "
            "a glob, or a hub name such as HuggingFaceFW/fineweb-edu."
        )
    if tokens is None or not (arrays := [file for file in files if file.suffix in TOKEN_SUFFIXES]):
        return [_file_part(file, text_column) for file in files]
    tables = [_file_part(file, text_column) for file in files if file.suffix not in TOKEN_SUFFIXES]
    return [_token_part(file, tokens) for file in token_files(arrays)] + tables


def kind_of(parts: list[Part]) -> type:
    """Returns the type of a source's records, judging by the first that is not empty."""
    return next(filter(None, (part.kind() for part in parts[:PEEKED_PARTS])), str)


def _file_part(path: Path, text_column: str | None) -> Part:
    read, kind = partial(read_file, path, text_column), partial(kind_in_file, path, text_column)
    return Part(_identity(path), read, kind, str(path), [path])


def _token_part(file: TokenFile, tokens: TokenSettings) -> Part:
    paths = [file.path, *file.side_files]
    identity = ":".join([*map(_identity, paths), str(tokens.dtype)])
    return Part(identity, partial(read_token_file, file, tokens), lambda: Ids, str(file.path), paths)


def _megatron_files(prefix: Path) -> list[Path]:
    """Finds a pair of files by its name without a suffix, which is how Megatron refers to it."""
    index = Path(f"{prefix}.idx")
    return [index] if os.path.isfile(index) else []


def parts_of_job(parts: list[Part], job: Job) -> list[Part]:
    """Returns a job's consecutive files or, if there are fewer files than jobs, every n-th document of each."""
    if len(parts) >= job.total:
        return [parts[index] for index in job.own_range(len(parts))]
    if parts[0].is_on_hub:
        return [part._replace(read=partial(part.read, job)) for part in parts]
    return [part._replace(read=partial(_every_nth, part, job, index)) for index, part in enumerate(parts)]


def _every_nth(part: Part, job: Job, index: int) -> Iterator[Record]:
    """Yields a job's records. Each file starts with another job, so that one-document files are spread too."""
    return islice(part.read(), (job.number - index) % job.total, None, job.total)


def _refuse_selection(source: str, subset: str | None, split: str) -> None:
    if subset is not None or split not in ("train", ALL):
        key = "data.split" if subset is None else "data.subset"
        raise DataError(f"{source} is no hub data set, so {key} selects nothing. Remove it, and name the files wanted.")


def _exists(path: Path) -> bool:
    try:
        return path.exists() or path.is_symlink()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Make its folder readable.") from error


def _identity(path: Path) -> str:
    if not os.path.isfile(path):
        raise DataError(
            f"{path} is missing, or is a broken link, a pipe or a device. Replace it with a file, or leave it out."
        )
    status = path.stat()
    return f"{path.resolve()}:{status.st_size}:{status.st_mtime_ns}"


def _read_python(path: Path) -> Iterator[str]:
    with tokenize.open(path) as file:
        yield file.read()
