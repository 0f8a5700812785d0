"""Writes an export's folder atomically, and replaces nothing but an earlier export."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...common.errors import RunError
from .record import read_record

STAGE_NAME_CHARS = 40  # The hidden folder takes only this much of the export's name, which may be at the length limit.


def check_replaceable(out: Path, overwrite: bool) -> None:
    """Refuses an `out` that holds anything but an export, or that holds one without `overwrite`."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if (record := read_record(out)) is None:
        raise RunError(f"{out} exists and is not an export, so it is never replaced. Set another out.")
    if not overwrite:
        raise RunError(f"{out} holds an export already. Set another out, or overwrite=true to replace it.")
    if added := sorted({path.name for path in out.iterdir()} - {*record.get("files", []), "__pycache__"}):
        raise RunError(f"Replacing {out} would delete {', '.join(added)}. Move that away, or set another out.")


@contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a hidden folder that becomes `out` if the block succeeds, and is removed if not."""
    out.parent.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=f".{out.name[:STAGE_NAME_CHARS]}.partial-", dir=out.parent))
    folder = stage / "new" / out.name  # transformers imports the code under the folder's name.
    replaced = stage / "replaced"
    try:
        folder.mkdir(parents=True)
        yield folder
        for path in filter(Path.is_file, folder.rglob("*")):
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask, which locks other users out.
            with path.open("rb") as file:
                os.fsync(file.fileno())
        check_replaceable(out, overwrite)
        if out.exists():
            out.rename(replaced)
        folder.rename(out)
    finally:
        if replaced.exists() and not out.exists():
            replaced.rename(out)
        shutil.rmtree(stage, ignore_errors=True)
