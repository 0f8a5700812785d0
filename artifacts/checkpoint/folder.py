"""Checkpoint folders: their names, their manifests and their checksums. This module does not import PyTorch."""

import json
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from ...common.errors import RunError
from ...configs.schema import with_defaults
from ..records import checksum, write_record

FORMAT = "tnl-checkpoint"
VERSION = 4
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"  # A weights-only checkpoint has just this file and the manifest.
FOLDER_NAME = re.compile(r"(?P<kind>step|weights)_(?P<step>\d{8,})")
READ_BYTES = 2**22  # Reads are large because each one takes the GIL from the training thread.

FileEntry = list  # A file's size in bytes, and its XXH3-128.


@dataclass
class Manifest:
    """What a checkpoint records beside its tensors. docs/reference/formats.md explains each field."""

    step: int
    tokens: int
    ranks: int
    config: dict[str, Any]  # the run's config, with every `auto` resolved
    corpus: str  # the fingerprint of the training data
    tokenizer: str  # the fingerprint of the tokenizer
    files: dict[str, FileEntry]
    asked: dict[str, Any] | None = None  # the config before it was resolved, from version 3 on
    cwd: str | None = None  # the working folder, from which the config's relative paths start
    origin: dict[str, Any] = field(default_factory=dict)  # a `DataOffset`: where a branch's data stream begins
    handover: dict[str, int] | None = None  # the tokens read from each source, where a branch on new data resumes
    chat: dict[str, Any] | None = None  # the corpus's `chat` record and `truncates`, for a run on conversations
    lineage: dict[str, Any] | None = None  # the fields of `Lineage`: what the model keeps from earlier training
    frozen: str | None = None  # the fingerprint of the objective's frozen models
    callbacks: dict[str, Any] = field(default_factory=dict)  # each callback's state, by the name of its class
    ends_early: bool = False  # whether a callback ended the run at this step


class DamagedCheckpoint(RunError):
    """A checkpoint's files are not those that were written."""


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:08d}"


def weights_folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"weights_{step:08d}"


def partial_folder_of(final: Path) -> Path:
    """Returns the hidden folder that holds a checkpoint while it is being written or deleted."""
    return final.parent / ".partial" / final.name


def saved_steps(run: Path, kind: str = "step") -> list[int]:
    """Lists the steps of a run's full checkpoints in order or, with the kind `weights`, of its weights-only ones."""
    names = (FOLDER_NAME.fullmatch(path.name) for path in (run / "checkpoints").glob(f"{kind}_*"))
    return sorted(int(match["step"]) for match in names if match)


def commit(partial: Path, final: Path, manifest: Manifest) -> None:
    """Adds the manifest to a finished folder and renames the folder. The checkpoint exists from that moment on."""
    for name, (size, _) in manifest.files.items():
        if not (partial / name).is_file() or (partial / name).stat().st_size != size:
            raise RunError(f"{partial / name} was written, but is not there. All nodes must share the run folder")
    write_record(partial / MANIFEST, {"format": FORMAT, "version": VERSION, **asdict(manifest)})
    _sync_folder(partial)
    partial.rename(final)
    _sync_folder(final.parent)


def read_manifest(folder: Path) -> Manifest:
    try:
        record = json.loads((folder / MANIFEST).read_bytes())
        if record["version"] > VERSION:
            raise RunError(
                f"{folder} has format version {record['version']}, but this tnl reads up to {VERSION}. Upgrade tnl."
            )
        if record["checksum"] != checksum(record):
            raise ValueError("it does not match its checksum")
        if (named := FOLDER_NAME.fullmatch(folder.name)) and int(named["step"]) != record["step"]:
            raise ValueError(f"it holds step {record['step']}, so its folder was renamed")
        record["config"] = with_defaults(record["config"])
        return Manifest(**{name: record[name] for name in Manifest.__dataclass_fields__ if name in record})
    except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{folder / MANIFEST} cannot be read: {error}") from None


def latest_manifest(run: Path) -> Manifest | None:
    """Returns the newest manifest that can be read. A resume reports the damaged ones."""
    for step in reversed(saved_steps(run)):
        with suppress(DamagedCheckpoint):
            return read_manifest(folder_of(run, step))
    return None


def verify(folder: Path, manifest: Manifest, names: Iterable[str]) -> None:
    """Raises `DamagedCheckpoint` unless each of these files matches its entry in the manifest."""
    for name in names:
        digest = xxhash.xxh3_128()
        try:
            with (folder / name).open("rb") as file:
                while data := file.read(READ_BYTES):
                    digest.update(data)
                found = [file.tell(), digest.hexdigest()]
        except (FileNotFoundError, IsADirectoryError):
            raise DamagedCheckpoint(f"{folder / name} is missing") from None
        if found != manifest.files.get(name):
            raise DamagedCheckpoint(f"{folder / name} does not match its checksum")


def find_damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """Describes what is wrong with a checkpoint, if anything. Each of several `ranks` checks a part of the files."""
    try:
        manifest = read_manifest(folder)
        verify(folder, manifest, sorted(manifest.files)[rank::ranks])
    except DamagedCheckpoint as error:
        return str(error)
    return None


def set_aside(folder: Path, reason: str) -> None:
    """Renames a checkpoint, so that no command finds it any more although its files are kept."""
    attempt = 1
    while (target := folder.with_name(f"{folder.name}.{reason}-{attempt}")).exists():
        attempt += 1
    folder.rename(target)


def set_aside_after(run: Path, step: int, reason: str) -> None:
    """Sets aside every checkpoint after `step`, including the weights-only ones, because the run goes back there."""
    for path in sorted((run / "checkpoints").glob("*"), reverse=True):
        if (named := FOLDER_NAME.fullmatch(path.name)) and int(named["step"]) > step:
            set_aside(path, reason)


def remove_leftovers(run: Path) -> None:
    """Deletes what is left of interrupted saves and deletions. No save may be in progress."""
    for folder in (run / "checkpoints").glob(".partial*"):
        shutil.rmtree(folder, ignore_errors=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
