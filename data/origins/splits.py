"""Chooses among files by the split in their names, so that a validation or test set is never trained on."""

import re
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, MayBeHeldOut
from ..formats.compression import format_suffix
from ..formats.readers import TABLE_READERS
from ..formats.side_files import TOKEN_SUFFIXES

ALL = "all"
ALIASES = {
    **dict.fromkeys(("valid", "val", "dev", "eval", "heldout", "held_out", "held-out", "holdout"), "validation"),
    "training": "train",
    "testing": "test",
}
MARKUP = (".md", ".markdown", ".rst")  # in a manual, training.md and testing.md are chapters
# This finds the split in train.csv, c4-train.00001.json.gz or test/a.txt.
AT_END = r"(?:^|[-_./])({})(?:[-_.]?\d[^/]*|(?:\.\w+)*)(?:/|$)"
ANYWHERE = r"(?:^|[-_./])({})(?=[-_.])"  # This finds it in test_sft-00000.parquet or pile_val_text_document.bin.


class _Name(NamedTuple):
    """What a name such as c4-train.00001.json.gz says."""

    split: str  # the split, here "train"
    title: str  # the rest of the name without its numbers and suffixes, here "c4"
    is_clear: bool  # False if other words follow the split


def files_of_split(files: list[Path], root: Path, split: str) -> list[Path]:
    """Returns the files for a split. Those that name no split count as training data."""
    if split == ALL:
        return files
    split = ALIASES.get(split, split)
    names = {path: name for path in files if (name := _name_of(path, root, split))}
    if split != "train":
        if chosen := [path for path, name in names.items() if name.split == split]:
            return chosen
        raise DataError(f"No file in {root} is named for data.split={split}. Remove it, and name the files wanted.")

    training = {path: name for path, name in names.items() if name.split == "train"}
    titles = {name.title for name in training.values()}
    has_training_data = any(map(_is_data_set, training))
    left_out = set()
    for path, name in names.items():
        if name.split == "train":
            continue
        is_plainly_named = name.is_clear and (_is_data_set(path) or not name.title)
        is_beside_others = len(names) < len(files) and format_suffix(path) not in MARKUP
        # A book's title may end in "train" or "test" too, so plain files must have the same title.
        if name.title in titles or (has_training_data and is_plainly_named):
            left_out.add(path)
        elif "" in titles or (has_training_data and _is_data_set(path)) or (is_plainly_named and is_beside_others):
            raise leak(path, name.split)
    return [path for path in files if path not in left_out]


def leak(path: Path, split: str = "validation or test") -> DataError:
    return MayBeHeldOut(
        f"By its name, {path} may be a {split} set, which must not be trained on. Leave it out by moving it or with a "
        f"narrower glob, or set data.split={ALL} (`split` in tnl prepare) to read every file."
    )


def _is_data_set(path: Path) -> bool:
    return format_suffix(path) in TABLE_READERS or path.suffix in TOKEN_SUFFIXES


def _name_of(path: Path, root: Path, wanted: str) -> _Name | None:
    aliases = ("valid", "val", "dev") if format_suffix(path) in MARKUP else ALIASES
    words = "|".join(map(re.escape, [wanted, "train", "validation", "test", *aliases]))
    text = path.relative_to(root).as_posix().lower()
    if match := re.search(AT_END.format(words), text):
        return _Name(ALIASES.get(match[1], match[1]), text[: match.start(1)].rpartition("/")[2], is_clear=True)
    if _is_data_set(path) and (match := re.search(ANYWHERE.format(words), text)):
        title = text[: match.start(1)].rpartition("/")[2] + re.split(r"[./]|[-_]?\d", text[match.end(1) :])[0]
        return _Name(ALIASES.get(match[1], match[1]), title, is_clear=False)
    return None
