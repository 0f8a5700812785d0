"""Finds the files that come with a file of token ids: indices, masks and descriptions."""

import json
import pickle
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ...common.errors import one_line
from ..errors import DataError
from .token_ids import LOSS_MASK, PER_TOKEN

TOKEN_SUFFIXES = (".bin", ".idx", ".npy", ".ds")
DESCRIPTIONS = ("meta.pkl", "meta.json", "metadata.json", "index.json")
# Megatron caches the order of its samples in these files. They say nothing about the documents.
MEGATRON_CACHE = re.compile(
    r".*(_(doc|sample|shuffle)_idx\.npy|(document|sample|shuffle|dataset|[0-9a-f]{32})_index\.npy|description\.txt|\.dsc)"
)
OTHER_ARRAYS = r"masks?|(doc_|seq_)?(offsets|lengths|lens)|sizes|starts|boundaries|cu_seqlens|index|indices|idx"
COLUMN_WORD = re.compile(rf"(?<![a-z])({'|'.join(PER_TOKEN)}|{LOSS_MASK.pattern}|{OTHER_ARRAYS})(?![a-z])")
IDS_WORD = re.compile(r"(?<![a-z])(input_ids|token_ids|inputs|tokens|ids|text)(?![a-z])")


class TokenFile(NamedTuple):
    path: Path
    index_path: Path | None  # the document boundaries: Megatron's .idx, datatrove's .ds.index or Dolma's .csv.gz
    columns: dict[str, Path]  # arrays with a value for each id, such as a loss mask
    descriptions: list[Path]

    @property
    def side_files(self) -> list[Path]:
        return [*filter(None, [self.index_path]), *self.columns.values(), *self.descriptions]


def token_files(named: list[Path]) -> list[TokenFile]:
    """Returns the files of ids among `named`, each with its side files, whether those are named or not."""
    for path in named:
        if path.suffix == ".idx" and not path.with_suffix(".bin").exists():
            raise DataError(f"{path} is the index of {path.with_suffix('.bin')}, which is missing. Copy both.")
    in_folder = {folder: _token_files_in(folder) for folder in {path.parent for path in named}}
    paths = dict.fromkeys(path.with_suffix(".bin") if path.suffix == ".idx" else path for path in named)
    files = [in_folder[path.parent][path] for path in paths if path in in_folder[path.parent]]
    if not files:
        raise DataError(f"By its name, {named[0]} is an index or a mask. Name the file of ids, or rename this one.")
    return files


def _token_files_in(folder: Path) -> dict[Path, TokenFile]:
    """Pairs each array such as `labels_0.npy` or `a_loss_mask.npy` with its ids, `input_ids_0.npy` or `a.npy`."""
    present = {path for path in folder.iterdir() if not path.name.startswith("._")}
    arrays = [path for path in present if path.suffix in (".bin", ".npy", ".ds") and not is_megatron_cache(path)]
    words = {path: COLUMN_WORD.search(path.stem.lower()) for path in sorted(arrays)}
    descriptions = [folder / name for name in DESCRIPTIONS if folder / name in present]
    files = {}
    by_key = defaultdict(list)
    for path in (path for path, word in words.items() if not word):
        index = {".bin": ".idx", ".ds": ".ds.index", ".npy": ".csv.gz"}[path.suffix]
        columns = {"loss_mask": loss} if (loss := path.with_name(f"{path.name}.loss")) in present else {}
        files[path] = TokenFile(path, next(iter({path.with_suffix(index)} & present), None), columns, descriptions)
        by_key[_key(path)].append(files[path])
    for path, word in words.items():
        if word and files:
            owners = by_key[_key(path)] or ([] if _key(path) else list(files.values()))
            if len(owners) != 1 or word[1] in owners[0].columns:
                raise DataError(
                    f"By its name, {path} is a mask or an index, but it belongs to no single file of ids. "
                    "Name the pair as input_ids_0.npy and labels_0.npy are named, or move it to another folder."
                )
            owners[0].columns[word[1]] = path
    return files


def _key(path: Path) -> str:
    return re.sub(r"[-_.]", "", IDS_WORD.sub("", COLUMN_WORD.sub("", path.stem.lower())))


def is_megatron_cache(path: Path) -> bool:
    return MEGATRON_CACHE.fullmatch(path.name) is not None


class _PlainDataUnpickler(pickle.Unpickler):
    """Loads dictionaries, lists, strings and numbers. It can import nothing, so it runs no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it holds {module}.{name}, and tnl runs no code from a file")


def check_description(path: Path, tokenizer: Any, dtype: str) -> None:
    """Refuses a tokenizer or a width of the ids that contradicts a file such as nanoGPT's `meta.pkl`."""
    try:
        with path.open("rb") as file:
            said = _PlainDataUnpickler(file).load() if path.suffix == ".pkl" else json.load(file)
    except Exception as error:  # a damaged pickle can raise any exception
        raise DataError(f"Cannot read {path}: {one_line(error)}. Move it to another folder.") from error
    if not isinstance(said, dict):
        return
    if path.name == "index.json" and "chunks" in said:
        raise DataError(f"{path} describes the chunks of litdata. Save their ids as .npy or Parquet.")
    if (said.get("dtype"), dtype) in (("uint16", "uint32"), ("uint32", "uint16")):
        raise DataError(f"{path} says that the ids are {said['dtype']}. Set token_dtype={said['dtype']}.")
    size, spellings = said.get("vocab_size"), said.get("itos")
    if isinstance(spellings, dict):
        fault = any(tokenizer.decode([int(id_)]) != text for id_, text in spellings.items()) and "vocabulary"
    else:
        fault = isinstance(size, int) and abs(size - len(tokenizer)) > size / 16 and f"vocabulary, of {size:,} ids"
    if fault:
        raise DataError(
            f"{path} describes another {fault}. Set tokenizer to the one that wrote the ids, or name the text."
        )
    end = said.get("eos_token_id", said.get("eot_token"))
    if isinstance(end, int) and end not in (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id):
        raise DataError(f"{path} says that the id {end} ends a document. Set end_token to that token.")
