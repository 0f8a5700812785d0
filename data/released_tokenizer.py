"""Loads the tokenizer of a released TransNormerLLM from its data files, without running the code that comes with it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer, processors

from ..common.errors import one_line
from .errors import DataError
from .sentencepiece_model import read_sentencepiece

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MODEL_TYPE = "transnormer"
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
FIX = "Put the model's tokenizer into that folder as a tokenizer.json."


def is_transnormer_folder(folder: Path) -> bool:
    """Tells whether a folder holds a released TransNormerLLM."""
    try:
        return _settings(folder / "config.json").get("model_type") == MODEL_TYPE
    except (OSError, ValueError, AttributeError):  # transformers says what is wrong with it
        return False


def released_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """Loads the tokenizer from `tokenizer.json` or, without one, from SentencePiece's `tokenizer.model`."""
    from transformers import PreTrainedTokenizerFast

    try:
        backend = _backend(folder)
        settings = _settings(folder / "tokenizer_config.json")
        special = _special_tokens(backend, settings, model_settings=_settings(folder / "config.json"))
    except Exception as error:  # tokenizers, protobuf and json share no exception type
        raise DataError(f"Cannot load the tokenizer of {folder}: {one_line(error)}. {FIX}") from None
    if settings.get("add_bos_token") and (opening := special.get("bos_token")):
        backend.post_processor = processors.TemplateProcessing(
            single=[opening, "$A"], special_tokens=[(opening, backend.token_to_id(opening))]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, clean_up_tokenization_spaces=False, **special)


def _backend(folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").is_file():
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    if (folder / "tokenizer.model").is_file():
        return read_sentencepiece(folder / "tokenizer.model")
    raise ValueError("it has neither tokenizer.json nor tokenizer.model, and tnl runs no code from a model's folder")


def _special_tokens(backend: Tokenizer, settings: dict[str, Any], model_settings: dict[str, Any]) -> dict[str, str]:
    """Returns the token of each role: as the tokenizer's settings spell it, or else by its id in the model's."""
    tokens = {}
    for role in ROLES:
        token = settings.get(role)
        if isinstance(token, dict):
            token = token["content"]
        if token is None and (number := model_settings.get(f"{role}_id")) is not None:
            token = backend.id_to_token(number)
        if token is None:
            continue
        if backend.token_to_id(token) is None:
            raise ValueError(f"its {role}, {token!r}, is not in its vocabulary")
        tokens[role] = token
    return tokens


def _settings(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
