"""Converts a SentencePiece BPE model into a tokenizer of the `tokenizers` library.

transformers' own converter can give other ids, because it ignores the model's prefix and white space settings.
"""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

SPACE = "▁"  # SentencePiece spells a space as this character.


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
