"""Checkpoint folders on disk: their manifests and checksums. docs/formats.md describes them."""

import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from ...common.files import write_json
from ...configs.schema import with_defaults
from ..errors import RunError

FORMAT = "tnl-checkpoint"
VERSION = 3
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"  # the only other file of a checkpoint that holds no optimizer's state
READ_BYTES = 2**22  # at a time. For each read, a thread beside training has to take the interpreter's lock


@dataclass
class Manifest:
    step: int
    tokens: int  # trained on so far
    ranks: int
    config: dict[str, Any]  # with every choice made
    corpus: str  # fingerprints
    tokenizer: str
    files: dict[str, list]  # name: [bytes, xxh3_128]
    asked: dict[str, Any] | None = None  # the config before any choice. Older checkpoints lack this and the next
    cwd: str | None = None  # which its relative paths start from
    origin: dict[str, Any] = field(default_factory=dict)  # the fields of `Origin`, which make a position of `tokens`
    handover: dict[str, int] | None = None  # as `Feed.handover`
    chat: dict[str, Any] | None = None  # as the corpus has it, if the run trains on conversations
    lineage: dict[str, Any] | None = None  # the fields of `Lineage`: what the model keeps from earlier training


class DamagedCheckpoint(RunError):
    pass


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:08d}"


def weights_folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"weights_{step:08d}"


def partial_folder_of(run: Path, step: int) -> Path:
    """Where a checkpoint lies until it is whole."""
    final = folder_of(run, step)
    return final.parent / ".partial" / final.name


def saved_steps(run: Path, kind: str = "step") -> list[int]:
    """The steps that have a whole checkpoint or, with the kind `weights`, their weights alone. The oldest is first."""
    names = (re.fullmatch(rf"{kind}_(\d{{8,}})", path.name) for path in (run / "checkpoints").glob(f"{kind}_*"))
    return sorted(int(match[1]) for match in names if match)


def describe_file(path: Path, sync: bool = False) -> list:
    """A file's size and checksum. With `sync`, it is also flushed to the disk."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while data := file.read(READ_BYTES):
            digest.update(data)
        if sync:
            os.fsync(file.fileno())
    return [path.stat().st_size, digest.hexdigest()]


def commit(partial: Path, final: Path, manifest: Manifest) -> None:
    """Adds the manifest to a finished folder and renames it. The checkpoint exists from that moment."""
    record = {"format": FORMAT, "version": VERSION, **asdict(manifest)}
    write_json(partial / MANIFEST, record | {"checksum": _checksum(record)})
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
        if record.pop("checksum") != _checksum(record):
            raise ValueError("it does not match its checksum")
        record["config"] = with_defaults(record["config"])
        return Manifest(**{name: record[name] for name in Manifest.__dataclass_fields__ if name in record})
    except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{folder / MANIFEST} cannot be read: {error}") from None


def latest_manifest(run: Path) -> Manifest | None:
    """That of the newest checkpoint whose manifest can be read. Resuming reports the others."""
    for step in reversed(saved_steps(run)):
        with suppress(DamagedCheckpoint):
            return read_manifest(folder_of(run, step))
    return None


def find_damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with the manifest or with this rank's share of the files, if anything."""
    try:
        files = read_manifest(folder).files
    except DamagedCheckpoint as error:
        return str(error)
    for name in sorted(files)[rank::ranks]:
        if not (folder / name).is_file():
            return f"{folder / name} is missing"
        if describe_file(folder / name) != files[name]:
            return f"{folder / name} does not match its checksum"
    return None


def set_aside(folder: Path, reason: str = "damaged") -> None:
    """Frees a checkpoint's name, and keeps its files."""
    attempt = 1
    while (target := folder.with_name(f"{folder.name}.{reason}-{attempt}")).exists():
        attempt += 1
    folder.rename(target)


def remove_leftovers(run: Path) -> None:
    """Deletes what is left of saves and removals that were interrupted. No save may be in progress."""
    for folder in (run / "checkpoints").glob(".partial*"):
        shutil.rmtree(folder, ignore_errors=True)


def _checksum(record: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(record, sort_keys=True).encode())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
