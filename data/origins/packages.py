"""Reads installed Python packages as a corpus. A package is one document, so a long context has something to find."""

import logging
import re
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError

log = logging.getLogger(__name__)

SCHEME = "packages:"
COPIES_OF_OTHERS = {"_vendor", "vendor", "vendored", "_vendored", "extern", "third_party", "thirdparty"}
LARGEST_FILE = 200_000  # Files with more bytes are mostly generated tables.
INDENT = re.compile(r"^(?: {4})+", re.MULTILINE)


class Package(NamedTuple):
    folder: Path
    files: list[Path]  # the package's source files, sorted by path

    def read(self) -> Iterator[str]:
        """Yields one document, in which each file follows a comment with its path."""
        yield "".join(f"# {path.relative_to(self.folder.parent)}\n{_source(path)}\n" for path in self.files)


def find_packages(folder: Path | None) -> list[Package]:
    """Returns the packages in a folder, which is by default the running Python's site-packages."""
    root = folder or Path(sysconfig.get_path("purelib"))
    folders = sorted(path for path in root.glob("*/") if path.name.isidentifier())
    packages = [Package(path, files) for path in folders if (files := _own_files(path))]
    if not packages:
        raise DataError(f"{root.absolute()} has no folder with .py files. After {SCHEME} name a site-packages folder.")
    return packages


def _own_files(package: Path) -> list[Path]:
    """Lists a package's files without vendored packages, which would carry held-out code into training."""
    files = (path for path in package.rglob("*.py") if COPIES_OF_OTHERS.isdisjoint(path.relative_to(package).parts))
    return sorted(path for path in files if path.is_file() and 0 < path.stat().st_size <= LARGEST_FILE)


def _source(path: Path) -> str:
    """Returns the code indented by tabs, since GPT-2 spends a token on each space and those would dominate the loss."""
    try:
        with tokenize.open(path) as file:
            return INDENT.sub(lambda spaces: "\t" * (len(spaces[0]) // 4), file.read())
    except (SyntaxError, UnicodeError) as error:  # some packages ship such files to test their own readers
        log.warning("Leaving out %s, which Python cannot decode: %s", path, error)
        return ""
