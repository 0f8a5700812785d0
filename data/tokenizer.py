"""Loads tokenizers, and turns documents into the ids that are stored."""

from __future__ import annotations

import json
import os
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ..common.errors import one_line
from ..common.paths import user_path
from .errors import DataError
from .released_tokenizer import is_transnormer_folder, released_tokenizer
from .store.shards import digest
from .windows import encode_in_windows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

END_OF_TEXT = "<|endoftext|>"
PADDING_TOKEN = "<|tnl_padding_{}|>"  # A native export gives this name to an id that only pads the vocabulary.
PIECE_CHARS = 1 << 15  # a tokenizer needs over 100 bytes a character, so long documents go through it in pieces
UNCUT_CHARS = 1 << 17  # a piece that is still longer goes through it in overlapping windows
CUT_CONTEXT = 128
UTF8_BLOCK = 1 << 16  # `bytes.join` needs 80 bytes for each token, so it gets this many at a time.
HUB_MODEL = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
WORD_END = re.compile(r"(?<=\S)[ \n]")
# Stored fingerprints depend on this text, so it never changes.
PROBE = "  The QUICK fox's 1234567 jumps,\tdon't\r\n\n    def f(x_1): Ünïcode cafe\u0301 \ufb01 数据 данные 🙂 "


def load_tokenizer(name: str, end_token: str | None = None) -> PreTrainedTokenizerBase:
    """Loads `bytes`, a hub name, a folder or a tokenizer.json, and runs no code from it.

    The result has an end-of-text token, which is `end_token` if that is given.
    """
    tokenizer = _load_as_saved(name)
    if end_token is not None and end_token not in tokenizer.get_vocab():
        raise DataError(f"The tokenizer {name!r} has no token {end_token!r}. {_end_token_advice(tokenizer)}")
    if end_token is not None:
        tokenizer.add_special_tokens({"eos_token": end_token})
    elif tokenizer.eos_token is None:
        if tokenizer.sep_token is None:
            raise DataError(f"The tokenizer {name!r} has no end-of-text token. {_end_token_advice(tokenizer)}")
        tokenizer.eos_token = tokenizer.sep_token
    return tokenizer


def _end_token_advice(tokenizer: PreTrainedTokenizerBase) -> str:
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    examples = f", such as one of {' '.join(special[:8])}" if special else ""
    return f"Set data.end_token (`end_token` in tnl prepare) to the one that ends a document{examples}."


def _load_as_saved(name: str) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if name == "bytes":
        special = dict.fromkeys(("eos_token", "bos_token", "pad_token"), END_OF_TEXT)
        return PreTrainedTokenizerFast(tokenizer_object=_byte_backend(), clean_up_tokenization_spaces=False, **special)
    fix = "Set data.tokenizer to `bytes`, a hub name such as openai-community/gpt2, a folder or a tokenizer.json."
    path = user_path(name, "data.tokenizer")
    is_file = path.suffix == ".json" and os.path.isfile(path)
    if not is_hub_name(name) and not os.path.isdir(path) and not is_file:
        raise DataError(f"Cannot load the tokenizer {name!r}: {path.absolute()} is no folder. {fix}")
    try:
        if is_file:
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path))
        elif is_transnormer_folder(path):
            tokenizer = released_tokenizer(path)
        else:
            tokenizer = AutoTokenizer.from_pretrained(str(path), trust_remote_code=False)
    except DataError:
        raise
    except Exception as error:  # the hub client, transformers and tokenizers share no exception type
        cause = "" if is_hub_name(name) else "its files are missing or damaged. "
        raise DataError(f"Cannot load the tokenizer {name!r}: {cause}{one_line(error)}. {fix}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DataError(f"The tokenizer {name!r} has no vocabulary. {fix}")
    return tokenizer


def is_hub_name(name: str) -> bool:
    """Tells whether loading this tokenizer would ask the hub."""
    return name != "bytes" and HUB_MODEL.fullmatch(name) is not None and not os.path.exists(name)


def downloaded_fingerprint(name: str, end_token: str | None = None) -> str | None:
    """Returns the fingerprint of a hub's tokenizer, if all of it is in the hub's local cache."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # The name may be invalid, or the download incomplete.
        if isinstance(settings := try_to_load_from_cache(name, "tokenizer_config.json"), str):
            return Encoder(os.path.dirname(settings), end_token).fingerprint
    return None


def _byte_vocabulary() -> dict[str, int]:
    """Maps ByteLevel's characters to bytes. It spells a printable byte as itself, and the others from U+0100 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (char for char in alphabet if ord(char) > 255)
    return {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}


def is_byte_tokenizer(tokenizer: Tokenizer) -> bool:
    """Returns whether a tokenizer is the built-in `bytes`, whatever tokens have been added to it."""
    return tokenizer.get_vocab(with_added_tokens=False) == _byte_vocabulary()


def _byte_backend() -> Tokenizer:
    backend = Tokenizer(models.BPE(_byte_vocabulary(), merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT])
    return backend


class Encoder:
    """Encodes documents as plain text and closes each with the end-of-text token, which occurs nowhere else."""

    def __init__(self, name: str, end_token: str | None = None) -> None:
        self.name = name if end_token is None else f"{name} with the end token {end_token}"
        self.tokenizer = tokenizer = load_tokenizer(name, end_token)
        vocabulary = {name: id_ for name, id_ in tokenizer.get_vocab().items() if name != PADDING_TOKEN.format(id_)}
        self.eos_token_id: int = tokenizer.eos_token_id
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.dtype = np.dtype("<u2" if self.vocab_size <= 1 << 16 else "<u4")

        self.backend: Tokenizer | None = None
        merges = []
        if tokenizer.is_fast:  # The backend is a copy, so that the tokenizer is saved unchanged.
            spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
            if spec["model"]["type"] == "BPE":
                spec["model"]["dropout"] = None
                merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"]["merges"]]
            self.backend = Tokenizer.from_str(json.dumps(spec))
            self.backend.encode_special_tokens = True

        # Libraries change how they serialise a tokenizer, so this hashes what it holds and does instead of its files.
        probe = self._ids([PROBE])[0]
        self.fingerprint = digest([sorted(vocabulary.items()), merges, self.eos_token_id, probe])
        self._is_bytes = vocabulary == _byte_vocabulary() | {END_OF_TEXT: 256} and probe == list(PROBE.encode())
        reserved = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id} | {self.eos_token_id}
        self._is_reserved = np.isin(np.arange(self.vocab_size), list(reserved))
        spellings = tokenizer.convert_ids_to_tokens(sorted(reserved))
        self._inside_special = re.compile("|".join(f"(?<={re.escape(s[0])})(?={re.escape(s[1:])})" for s in spellings))

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Returns one array of ids for each text. Several threads may call this at once."""
        end = np.array([self.eos_token_id], self.dtype)
        if self._is_bytes:
            return [np.concatenate([np.frombuffer(text.encode(), np.uint8), end]) for text in texts]
        short = iter(self._arrays([text for text in texts if len(text) <= PIECE_CHARS]))
        documents = []
        for text in texts:
            if len(text) <= PIECE_CHARS:
                parts = [next(short)]
            else:
                parts = [self._piece_array(piece) for piece in self.pieces(text, PIECE_CHARS)]
            documents.append(np.concatenate([*parts, end]))
        return documents

    def utf8(self, document: np.ndarray) -> bytes:
        """Turns a stored document back into its text's bytes. It needs a byte-level BPE that normalises nothing."""
        blocks = (document[:-1][start : start + UTF8_BLOCK] for start in range(0, len(document), UTF8_BLOCK))
        return b"".join(b"".join(self._token_bytes[block].tolist()) for block in blocks)

    @cached_property
    def _token_bytes(self) -> np.ndarray:
        """Holds each id's bytes. Looking them up is many times faster than the tokenizer's own `decode`."""
        byte_of, added = _byte_vocabulary(), self.tokenizer.get_added_vocab()
        table = np.full(self.vocab_size, b"", object)
        for token, id_ in self.tokenizer.get_vocab().items():
            if id_ < self.vocab_size:
                table[id_] = token.encode() if token in added else bytes(byte_of[char] for char in token)
        return table

    def _ids(self, texts: list[str]) -> list[list[int]]:
        with self._as_data_errors():
            if self.backend is not None:
                return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
            return [self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) for text in texts]

    @contextmanager
    def _as_data_errors(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise DataError(
                f"The tokenizer {self.name!r} cannot encode every text: {one_line(error)}. "
                "Give it an unk_token that is in its vocabulary, or set another data.tokenizer."
            ) from error

    def _arrays(self, texts: list[str]) -> list[np.ndarray]:
        """Returns the ids of short texts, with no special token among them."""
        # NumPy is slower to convert a list than an `array`.
        arrays = [np.array(array("I", ids), self.dtype) for ids in self._ids(texts)]
        return [self._spell_out(text) if self._is_reserved[ids].any() else ids for text, ids in zip(texts, arrays)]

    def _piece_array(self, piece: str) -> np.ndarray:
        """Returns the ids of a text of any length, with no special token among them."""
        ids = self._in_bounded_memory(piece)
        return self._spell_out(piece) if self._is_reserved[ids].any() else ids

    def _in_bounded_memory(self, text: str) -> np.ndarray:
        if len(text) <= UNCUT_CHARS or self.backend is None:
            return np.array(array("I", self._ids([text])[0]), self.dtype)
        with self._as_data_errors():
            return encode_in_windows(self.backend, text, self.dtype)

    def _spell_out(self, text: str) -> np.ndarray:
        """Encodes a text cut inside each special token's spelling, which a Unigram model would otherwise match."""
        ids = np.concatenate([self._in_bounded_memory(piece) for piece in self._inside_special.split(text)])
        if self.eos_token_id in ids:
            raise DataError(
                f"The tokenizer {self.name!r} gives its end-of-text token for the ordinary text {text[:60]!r}. "
                "Give it an eos_token of its own, or set another data.tokenizer."
            )
        return ids

    def pieces(self, text: str, size: int) -> Iterator[str]:
        """Cuts a text at a word's end every `size` characters, if the cut leaves the tokens around it as they were."""
        start = cut = 0
        while match := WORD_END.search(text, cut + size):
            cut = match.start()
            before = text[cut - CUT_CONTEXT : cut]
            after = text[cut : cut + CUT_CONTEXT]
            left, right, whole = self._ids([before, after, before + after])
            if left + right == whole:
                yield text[start:cut]
                start = cut
        yield text[start:]
