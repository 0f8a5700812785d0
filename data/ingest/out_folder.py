"""Guards the folder that jobs fill together: checks whose it is, locks it, and cleans it up at the end."""

import logging
import os
import re
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...common.errors import one_line
from ..errors import DataError
from ..store.checksums import checksum
from ..store.jobs import JOB_FILES, Job
from ..store.shards import MANIFEST, PROGRESS, TOKENIZER, Shard, is_prepared
from ..tokenizer import Encoder

log = logging.getLogger(__name__)

LOCK = ".tnl-lock"
SHARD_FILE = re.compile(r"(train|validation)(-rest|-chosen|-job\d{5,})?-\d{5,}\.(tokens|offsets)(\.crc32)?")
# A kill can leave a record half written. Earlier releases gave such a file the suffix .tmp.
HALF_WRITTEN = re.compile(r"\.(tnl-[\w-]+|manifest)\.json\.partial|(tnl-[\w-]+|manifest)\.tmp")


def locked(path: Path) -> Any:
    """Holds a lock in a `with` block, after any wait. The system frees the lock of a process that dies."""
    lock = FileLock(path)
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another process that is preparing %s", path.parent)
        return lock.acquire()


def refuse_foreign(out: Path) -> None:
    """Raises unless `out` is new, empty, or a prepared folder, finished or not."""
    names = set(os.listdir(out)) if out.is_dir() else set()
    is_empty = all(name == LOCK or HALF_WRITTEN.fullmatch(name) for name in names)
    is_ours = PROGRESS in names or (MANIFEST in names and is_prepared(out))
    if out.is_file() or not (is_empty or is_ours):
        raise DataError(f"{out} exists and holds no prepared corpus. Set `out` to a new or empty folder.")


def refuse_different(out: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Raises if the recipe that `out` has stored differs in any of the `wanted` keys."""
    if changed := [key for key in wanted if stored.get(key) != wanted[key]]:
        is_earlier = "importer" in changed or ("chat_template" in stored and "chat_encoding" not in stored)
        cause = "an earlier release" if is_earlier else f"a different {' and '.join(changed)}"
        raise DataError(f"{out} holds a corpus made with {cause}. Choose another `out`, or delete it.")


def source_changed(record: Path, job: Job) -> DataError:
    what = "it" if job.total == 1 else f"job={job.number}"
    return DataError(
        f"The source or an option has changed since {record.parent} was begun, in the part that is done. "
        f"Undo that, or delete {record} to start {what} again."
    )


def save_tokenizer(encoder: Encoder, out: Path) -> dict[str, Any]:
    """Writes the folder's copy of the tokenizer, and returns the manifest's entry for it."""
    folder = out / TOKENIZER
    shutil.rmtree(folder, ignore_errors=True)
    try:
        encoder.tokenizer.save_pretrained(folder)
    except Exception as error:  # `tokenizers` reports a full disk as a bare Exception
        raise OSError(one_line(error)) from error
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {
        "name": encoder.name,
        "fingerprint": encoder.fingerprint,
        "vocab_size": encoder.vocab_size,
        "eos_token_id": encoder.eos_token_id,
        "files": {path.relative_to(folder).as_posix(): checksum(path) for path in files},
    }


def remove_leftovers(out: Path, kept: list[Shard]) -> None:
    """Deletes the jobs' records, and the shards that the manifest does not list."""
    kept_names = {shard.name for shard in kept}
    for path in list(out.iterdir()):
        is_unused_shard = SHARD_FILE.fullmatch(path.name) and path.name.partition(".")[0] not in kept_names
        is_record = path.name == PROGRESS or re.fullmatch(JOB_FILES, path.name) or HALF_WRITTEN.fullmatch(path.name)
        if is_unused_shard or is_record:
            path.unlink(missing_ok=True)
