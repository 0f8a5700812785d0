"""Writes the record of an export, `tnl-export.json`, and verifies the export's files against it."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from ...common.errors import RunError, one_line
from ...common.files import write_json
from ...data.store.shards import digest
from ...model.configuration import OPTIONS

FORMAT = "tnl-export"
VERSION = 1
RECORD = "tnl-export.json"
CARD = "README.md"
WEIGHTS = "model.safetensors"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
# transformers silently uses defaults if one of these is missing, and for some of them if it is damaged.
SETTINGS_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja")
COPY_AGAIN = "Copy or export the folder again."


class _Vocabulary(BaseModel, strict=True):
    size: int
    digest: str


class _Record(BaseModel, strict=True):
    """The keys of a record that readers use, beside `version` and `model`."""

    step: int | None = None
    files: list[str] = []
    vocabulary: _Vocabulary | None = None
    checksums: dict[str, str] = {}
    tokenizer_outline: dict[str, Any] | None = None


def stamp_weights(folder: Path) -> None:
    """Marks the weight files in their headers. Saving them anew drops the mark, while damage to a tensor leaves it."""
    for path in list(folder.glob("*.safetensors")):
        stamped = path.with_suffix(".stamped")
        save_file(load_file(path), stamped, {"format": "pt", FORMAT: str(VERSION)})
        stamped.replace(path)


def write_record(folder: Path, facts: dict[str, Any]) -> None:
    files = sorted({RECORD, *(path.name for path in folder.iterdir())})
    written = sorted(path for path in folder.rglob("*") if path.is_file())
    checksums = {path.relative_to(folder).as_posix(): _checksum(path) for path in written}
    record = {"format": FORMAT, "version": VERSION, **facts, "files": files}
    record |= {"checksums": checksums, "tokenizer_outline": _tokenizer_outline(folder)}
    write_json(folder / RECORD, record)


def read_record(folder: Path) -> dict[str, Any] | None:
    """Reads `tnl-export.json`. Returns None if the folder has none, such as a model that transformers saved."""
    if not (folder / RECORD).is_file():
        return None
    try:
        record = json.loads((folder / RECORD).read_text())
        if record["version"] > VERSION:
            raise RunError(
                f"{folder} has format version {record['version']}, but this tnl reads up to {VERSION}. Upgrade tnl."
            )
        if unknown := sorted(set(record["model"]) - set(OPTIONS)):
            raise RunError(f"{folder} has model options that this tnl lacks: {', '.join(unknown)}. Upgrade tnl.")
        _Record.model_validate(record)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{folder / RECORD} cannot be read: {one_line(error)}. {COPY_AGAIN}") from None
    return record


def verify_export(folder: Path, is_partial: bool = False) -> None:
    """Refuses an export whose files are not those that were written. With `is_partial`, any may be missing.

    A user may edit the model card and the code, add tokens, and save a fine-tuned model over the exported one. A folder
    without checksums passes.
    """
    record = read_record(folder) or {}
    checksums = record.get("checksums", {})
    if checksums and (saved_anew := {path.name for path in folder.glob("model*.safetensors") if _lacks_stamp(path)}):
        # transformers has then also rewritten the settings, and deleted the shards that it no longer needs.
        left = {path.name for path in folder.glob("*.safetensors")} - saved_anew
        checksums = {name: checksums[name] for name in left & checksums.keys()}
    for name, expected in checksums.items():
        path = folder / name
        # tnl does not run an export's code. It only compares a user's layers with the installed ones.
        is_unused = name == CARD or (path.suffix == ".py" and not (name.startswith("user_") and path.exists()))
        if is_unused or (is_partial and not path.exists()):
            continue
        if not path.is_file():
            fault = "is missing"
        elif _checksum(path) == expected or (name in TOKENIZER_FILES and _has_gained_tokens(folder, record)):
            continue
        else:
            fault = "does not match its checksum"
        raise RunError(
            f"{path} {fault}. {COPY_AGAIN} If you changed that file on purpose, remove its line "
            f'from "checksums" in {RECORD}.'
        )
    if f"{WEIGHTS}.index.json" in checksums and (folder / WEIGHTS).exists():
        raise RunError(f"{folder / WEIGHTS} would be loaded in place of the exported weights. Move it to a new folder.")


def _lacks_stamp(path: Path) -> bool:
    try:
        with safe_open(path, framework="pt") as file:
            return (file.metadata() or {}).keys() <= {"format"}
    except (OSError, SafetensorError):  # The file is damaged, which its checksum will show.
        return False


def _checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise RunError(f"{path} cannot be read: {one_line(error)}. {COPY_AGAIN}") from None


def _tokenizer_outline(folder: Path) -> dict[str, Any] | None:
    """Returns the number of a tokenizer's added tokens, and a digest of the parts that adding one does not change."""
    try:
        spec = json.loads((folder / "tokenizer.json").read_bytes())
        rest = [spec[part] for part in ("normalizer", "pre_tokenizer", "model", "decoder")]
        return {"added_tokens": len(spec["added_tokens"]), "digest": digest(rest)}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _has_gained_tokens(folder: Path, record: dict[str, Any]) -> bool:
    then, now = record.get("tokenizer_outline"), _tokenizer_outline(folder)
    return bool(then and now and now["digest"] == then["digest"] and now["added_tokens"] > then["added_tokens"])


def check_settings_files(folder: Path, fix: str = COPY_AGAIN) -> None:
    """Refuses a folder in which a file of settings is damaged, or is missing though its record lists it."""
    written = (read_record(folder) or {}).get("files", [])
    for name in SETTINGS_FILES:
        path = folder / name
        if name not in written and not path.exists():
            continue
        try:
            text = path.read_text(encoding="utf-8")
            if path.suffix == ".json" and not isinstance(json.loads(text), dict):
                raise ValueError("it holds no settings")
        except (OSError, ValueError) as error:
            raise RunError(f"{path} cannot be read: {one_line(error)}. {fix}") from None
