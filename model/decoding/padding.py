"""Bans the ids that only pad the vocabulary. They have no text, so an export's `suppress_tokens` ends with them."""

from transformers import GenerationConfig


def ban_padding(config: GenerationConfig, tokens: int, vocab_size: int) -> None:
    """Bans the ids from `tokens`, which is how many the tokenizer has, up to the model's `vocab_size`."""
    config.suppress_tokens = [*(config.suppress_tokens or []), *range(tokens, vocab_size)] or None


def lift_padding_ban(config: GenerationConfig, vocab_size: int) -> int | None:
    """Lifts the ban on the last ids of the vocabulary, and on any beyond. Returns the first, if there was one."""
    banned = set(config.suppress_tokens or [])
    first = vocab_size
    while first - 1 in banned:
        first -= 1
    config.suppress_tokens = sorted(token for token in banned if token < first) or None
    return first if first < vocab_size else None
