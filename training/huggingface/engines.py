"""Adds to a saved native model what serving engines and llama.cpp's converter need, and transformers does not write."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ...common.files import write_json
from ...data.sentencepiece_model import prepends_space, write_sentencepiece
from ...data.tokenizer import is_byte_tokenizer
from ...model.convert.native import of_config


def adapt_to_engines(folder: Path) -> None:
    adapt_config(folder)
    _add_sentencepiece(folder)


def adapt_config(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    if foreign := of_config(config):
        _update(folder / "config.json", foreign.stored_settings(config))


def _add_sentencepiece(folder: Path) -> None:
    """Writes the tokenizer as a SentencePiece model too, if it can be one.

    llama.cpp's converter takes any such model. It takes a `tokenizer.json` only if it knows it by its hash.
    """
    if not (folder / "tokenizer.json").is_file():
        return
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    is_bytes = is_byte_tokenizer(tokenizer)
    if is_bytes or getattr(tokenizer.model, "byte_fallback", False):
        write_sentencepiece(tokenizer, folder / "tokenizer.model", is_bytes)
        # llama.cpp assumes the opposite of these. Its converter reads the second one only for a LLaMA.
        spacing = {} if prepends_space(tokenizer) else {"add_prefix_space": False}
        _update(folder / "tokenizer_config.json", {"add_bos_token": False} | spacing)


def _update(path: Path, entries: dict[str, Any]) -> None:
    write_json(path, json.loads(path.read_bytes()) | entries)
