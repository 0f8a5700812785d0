"""Writes files atomically, so that a kill or a full disk leaves the previous version intact."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .errors import WriteError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` if the block succeeds, and is removed otherwise."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except WriteError:  # Writing another file failed inside the block.
        raise
    except OSError as error:
        cause = error.strerror or error
        raise WriteError(f"Cannot write {path}: {cause}. Make room there, or choose another folder.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def writing_together(texts: Mapping[Path, str]) -> Iterator[None]:
    """Writes several files, and replaces none of them until all are written and the block has succeeded."""
    with ExitStack() as stack:
        for path, text in texts.items():
            file = stack.enter_context(replacing(path))
            file.write(_encoded(text))
            file.flush()
        yield


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(_encoded(text))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(value, indent=1) + "\n"


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # A file name that is not UTF-8 keeps its bytes.
