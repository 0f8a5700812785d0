"""Says what a file is when it is not text, so that the advice suits it."""

import re
from pathlib import Path

from ..errors import DataError
from .compression import format_suffix

SAVE_AS_IDS = "Token ids are read from an uncompressed .bin, .npy or .ds, or from a column input_ids."
KINDS = {  # This maps suffixes to the rest of a sentence that starts "The file is".
    (".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4"): "a {} archive. Unpack it, and name the folder.",
    (".xlsx", ".xls", ".ods"): "a spreadsheet. Save its table as .csv, and name that.",
    (".pdf", ".docx", ".doc", ".odt", ".epub"): "a {} document. Save its text as .txt, and name that.",
    (".bin", ".npy", ".npz", ".ds", ".pt", ".pth"): f"binary data, and not text. {SAVE_AS_IDS}",
}
POSING_AS_TEXT = {  # these can be valid UTF-8, so decoding does not catch them
    r"%PDF-\d\.\d\s": "a PDF. Save its text as .txt, and name that.",
    r"version https://git-lfs": "a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.",
}


def description_of(path: Path) -> str | None:
    """Returns what a file is and what to do with it, if its suffix names a format that is not read."""
    suffix = format_suffix(path) or path.suffix
    return next(
        (f"{path} is {kind.format(suffix[1:])}" for suffixes, kind in KINDS.items() if suffix in suffixes), None
    )


def refuse_posing_as_text(path: Path) -> None:
    with path.open("rb") as file:
        head = file.read(32).decode("latin-1")
    for pattern, kind in POSING_AS_TEXT.items():
        if re.match(pattern, head):
            raise DataError(f"{path} is {kind}")


def bad_byte(path: Path, line: int, byte: int) -> DataError:
    """Returns the error for a NUL, or for a byte that is not UTF-8."""
    return DataError(
        description_of(path)
        or f"{path}, line {line}: the byte {byte:#04x} is not UTF-8 text. If the file has another encoding, save it as "
        "UTF-8 (for example, iconv -f cp1252 -t utf-8). If it is cut short, copy it again. If only that byte is wrong, "
        "delete it. If the file is compressed or is not text, give it the suffix of its format, or leave it out."
    )
