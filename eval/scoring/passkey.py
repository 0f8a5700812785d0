"""Scores passkey retrieval, in which a model repeats five digits that it saw once within long filler text."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

from ...common.errors import ConfigError
from ...common.progress import progress_bar
from ...inference.generators import generator_for
from ...inference.requests import Sampling
from ...training.huggingface.pretrained import check_context

OPENING = "A pass key is hidden in this text. Remember it.\n"
FILLER = " The river runs to the sea. The wind turns the mill. Night follows day."
NEEDLE = " The pass key is {key}. Remember that {key} is the pass key."
QUESTION = "\nWhat is the pass key? The pass key is"
KEYS = range(10_000, 100_000)
SPARE_TOKENS = 2  # for a colon or a quotation mark before the answer


def passkey_prompt(tokenizer: Any, length: int, depth: float, key: int) -> list[int]:
    """Builds a prompt of exactly `length` ids. At depth 0 the key precedes all the filler, and at 1 it follows."""
    opening, filler, needle, question = (
        tokenizer.encode(text, add_special_tokens=False) for text in (OPENING, FILLER, NEEDLE.format(key=key), QUESTION)
    )
    room = length - len(opening) - len(needle) - len(question)
    if room < 0:
        raise ConfigError(f"A passkey prompt takes {length - room} tokens without filler. Set passkey above {length}.")
    haystack = list(itertools.islice(itertools.cycle(filler), room))
    fillers_before = int(depth * room) // len(filler)  # whole ones, so that the key stands between sentences
    at = room if depth == 1 else fillers_before * len(filler)
    return [*opening, *haystack[:at], *needle, *haystack[at:], *question]


def score_passkeys(
    model: Any, tokenizer: Any, lengths: Sequence[int], depths: Sequence[float], trials: int, seed: int
) -> list[dict[str, Any]]:
    """Measures how often the greedy continuation holds the key. Every length and depth gets the same keys."""
    keys = random.Random(seed).choices(KEYS, k=trials)
    longest = max(lengths, default=0) + max(_greedy(tokenizer, key).max_new_tokens for key in keys)
    check_context(model, longest, "passkey")
    generator = generator_for(model, tokenizer, batch_size=1, max_length=longest)  # Prefill takes most of the time.
    cells = []
    with progress_bar("lengths and depths") as progress:
        for length, depth in progress.track(list(itertools.product(lengths, depths))):
            jobs = (
                generator.job(passkey_prompt(tokenizer, length, depth, key), _greedy(tokenizer, key)) for key in keys
            )
            found = sum(str(key) in answer.text for key, answer in zip(keys, generator.run(jobs)))
            cells.append({"length": length, "depth": depth, "trials": trials, "accuracy": found / trials})
    return cells


def _greedy(tokenizer: Any, key: int) -> Sampling:
    return Sampling(max_new_tokens=len(tokenizer.encode(f" {key}", add_special_tokens=False)) + SPARE_TOKENS)
