"""Scores needle retrieval, in which a model completes a sentence that it saw once, in real text among similar ones.

It needs copying and no instructions, so a small base model can pass, and the answer's loss shows progress before that.
"""

import itertools
import random
from collections.abc import Iterable, Sequence
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import ConfigError
from ...common.progress import progress_bar
from ...training.huggingface.pretrained import check_context
from .likelihood import Text, score_texts
from .perplexity import Document

NAMES = (
    "amber", "birch", "coral", "dune", "ember", "fern", "glass", "harbor", "iron", "jade", "kelp", "lemon", "maple",
    "north", "olive", "pearl",
)  # fmt: skip
QUESTION = "\nThe code of {name} is"  # The synthetic source of training data has this wording too.
UNSEEN_QUESTION = "\nLocker {name} opens with"  # None of that source's wordings shares a word with this one.
CODES = range(10_000, 100_000)


class Trial(NamedTuple):
    prompt: list[int]
    answer: list[int]


def gather_haystack(documents: Iterable[Document], longest: int) -> np.ndarray:
    """Concatenates the first documents' ids, up to twice the longest prompt, so that trials differ."""
    parts, count = [], 0
    for ids, _ in documents:
        parts.append(ids)
        count += len(ids)
        if count >= 2 * longest:
            break
    if count < longest:
        raise ConfigError(f"The haystack has {count:,} tokens, and a prompt needs {longest:,}. Name a longer text.")
    return np.concatenate(parts)


def needle_trial(
    tokenizer: Any, haystack: np.ndarray, length: int, depth: float, needles: int, seed: str, wording: str = QUESTION
) -> Trial:
    """Builds a prompt of exactly `length` ids that asks for the needle at `depth`. The other needles lie anywhere."""
    generator = random.Random(seed)
    questions = [wording.format(name=name) for name in generator.sample(NAMES, needles)]
    statements = [f"{question} {code}" for question, code in zip(questions, generator.sample(CODES, needles))]
    depths = [depth, *(generator.random() for _ in range(needles - 1))]

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    question = encode(questions[0])
    sentences = [encode(f"{statement}.\n") for statement in statements]
    room = length - len(question) - sum(map(len, sentences))
    if room < 0:
        raise ConfigError(f"{needles} needles and the question take {length - room} tokens. Raise needle={length}.")
    start = int(generator.random() * (len(haystack) - room))
    prompt = haystack[start : start + room].tolist()
    for at, sentence in sorted(zip((int(x * room) for x in depths), sentences), reverse=True):
        prompt[at:at] = sentence
    return Trial(prompt + question, answer=encode(statements[0])[len(question) :])


def score_needles(
    model: Any,
    tokenizer: Any,
    haystack: np.ndarray,
    lengths: Sequence[int],
    depths: Sequence[float],
    needles: int,
    trials: int,
    seed: int,
    wording: str = QUESTION,
) -> list[dict[str, Any]]:
    """Measures, at each length and depth, how often greedy decoding gives the code, and its mean loss in nats."""
    cells = []
    with progress_bar("lengths and depths") as progress:
        for length, depth in progress.track(list(itertools.product(lengths, depths))):
            drawn = (
                needle_trial(tokenizer, haystack, length, depth, needles, f"{seed} {n}", wording) for n in range(trials)
            )
            answers = score_texts(model, (_text(model, trial) for trial in drawn))
            hits, losses = zip(*((bool(x.is_greedy.all()), -float(x.logprobs.sum())) for x in answers))
            scores = {"accuracy": sum(hits) / trials, "loss": mean(losses)}
            cells.append({"length": length, "depth": depth, "needles": needles, "trials": trials, **scores})
    return cells


def _text(model: Any, trial: Trial) -> Text:
    ids = np.array(trial.prompt + trial.answer)
    check_context(model, len(ids), "needle")
    return Text.of(ids, context=len(trial.prompt))
