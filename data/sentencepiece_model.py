"""Converts between a SentencePiece BPE model and a tokenizer of the `tokenizers` library.

transformers' own converter can give other ids, because it ignores the model's prefix and white space settings.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

SPACE = "▁"  # SentencePiece spells a space as this character.
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def read_sentencepiece(path: Path) -> Tokenizer:
    """Returns the tokenizer, or raises a `ValueError` if it would not give the ids that SentencePiece does."""
    from transformers.convert_slow_tokenizer import import_protobuf

    model = import_protobuf().ModelProto.FromString(path.read_bytes())
    training, spelling = model.trainer_spec, model.normalizer_spec
    kinds = model.SentencePiece
    special = [piece.piece for piece in model.pieces if piece.type in (kinds.UNKNOWN, kinds.CONTROL)]
    symbols = [piece.piece for piece in model.pieces if piece.type == kinds.USER_DEFINED]
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == kinds.NORMAL}
    if training.model_type != training.BPE or training.treat_whitespace_as_suffix:
        raise ValueError(f"its {path.name} is not a BPE model whose words begin with their space")
    if symbols and spelling.add_dummy_prefix:
        raise ValueError(f"its {path.name} has both symbols of its own and a space before each text")

    bpe = models.BPE(
        {piece.piece: number for number, piece in enumerate(model.pieces)},
        _merges(scores),
        unk_token=model.pieces[training.unk_id].piece,
        fuse_unk=True,
        byte_fallback=training.byte_fallback,
    )
    tokenizer = Tokenizer(bpe)
    tokenizer.normalizer = _normalizer(spelling)
    tokenizer.decoder = _decoder(spelling)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(symbol, normalized=True) for symbol in symbols])
    return tokenizer


def write_sentencepiece(tokenizer: Tokenizer, path: Path, is_bytes: bool) -> None:
    """Writes a model with the pieces and the ids of a BPE tokenizer that falls back on bytes.

    With `is_bytes`, the tokenizer is instead one whose first 256 ids are the bytes, and which has no merges.
    """
    from transformers.convert_slow_tokenizer import import_protobuf

    model, bpe = import_protobuf().ModelProto(), json.loads(tokenizer.to_str())["model"]
    kinds = model.SentencePiece
    pieces = [
        tokenizer.id_to_token(token) or f"<unused_{token}>" for token in range(max(tokenizer.get_vocab().values()) + 1)
    ]
    if is_bytes:
        pieces[:256] = [SPACE if byte == ord(" ") else BYTES[byte] for byte in range(256)]
    unknown = bpe["unk_token"] or "<unk>"
    pieces += sorted({unknown, *BYTES} - set(pieces))  # SentencePiece insists on these. No text needs them.
    kind_of = {added.content: kinds.CONTROL for added in tokenizer.get_added_tokens_decoder().values() if added.special}
    kind_of |= dict.fromkeys(BYTES, kinds.BYTE) | {unknown: kinds.UNKNOWN}
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(bpe["merges"])))}  # Its first merge counts.
    for piece in pieces:
        model.pieces.add(
            piece=piece, score=-ranks.get(piece, len(bpe["merges"])), type=kind_of.get(piece, kinds.NORMAL)
        )
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.trainer_spec.unk_id = pieces.index(unknown)
    model.normalizer_spec.add_dummy_prefix = not is_bytes and prepends_space(tokenizer)
    model.normalizer_spec.remove_extra_whitespaces = False
    path.write_bytes(model.SerializeToString())


def prepends_space(tokenizer: Tokenizer) -> bool:
    """Returns whether a tokenizer puts a space before each text, as SentencePiece does by default."""
    return tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE)


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Lists every way to join two pieces into a third. SentencePiece first makes the piece with the highest score."""
    best_first = sorted(scores, key=lambda piece: -scores[piece])
    pairs = ((piece[:cut], piece[cut:]) for piece in best_first for cut in reversed(range(1, len(piece))))
    return [(left, right) for left, right in pairs if left in scores and right in scores]


def _normalizer(spelling: Any) -> normalizers.Normalizer:
    steps: list[Any] = []
    if spelling.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spelling.precompiled_charsmap))
    if spelling.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spelling.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])


def _decoder(spelling: Any) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spelling.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)
