"""Fits RULER's synthetic tasks to a length, and scores a model's greedy answers with RULER's metric."""

import itertools
from collections.abc import Iterator, Sequence
from random import Random
from statistics import mean
from typing import Any

import numpy as np

from ...common.errors import ConfigError
from ...common.progress import progress_bar
from ...inference.generators import generator_for
from ...inference.requests import Sampling
from ...training.huggingface.pretrained import check_context
from .ruler_tasks import TASKS, Setting

FIRST_GROWTH = 64  # The first size to try is this much above a task's smallest.
MOST_GUESSES = 6  # After these, the first prompt that fits is good enough.
SLACK = 0.01  # A prompt may leave this share of its room unused without another guess.


class Ruler:
    """Some tasks at some lengths. It refuses a length that is too short or too long before anything is scored.

    Args:
        haystack: the ids of the real text for the tasks that need one.
    """

    def __init__(
        self, model: Any, tokenizer: Any, names: Sequence[str], lengths: Sequence[int], haystack: np.ndarray | None
    ) -> None:
        check_context(model, max(lengths), "ruler")
        self._model = model
        self._tokenizer = tokenizer
        self._names = names
        self._lengths = lengths
        self._essay = "" if haystack is None else tokenizer.decode(haystack[: max(lengths)].tolist())
        for name, length in itertools.product(names, lengths):
            self._smallest_prompt(name, length, seed="")

    def scores(self, trials: int, seed: int, batch_size: int) -> Iterator[list[dict[str, Any]]]:
        """Yields the scores of all tasks at each length. A score is the mean `recall` of the trials."""
        generator = generator_for(self._model, self._tokenizer, min(batch_size, trials), max(self._lengths))
        for length in self._lengths:
            cells = []
            with progress_bar(f"tasks at {length:,} tokens") as progress:
                for name in progress.track(self._names):
                    problems = [self.problem(name, length, f"{seed} {trial}") for trial in range(trials)]
                    sampling = Sampling(max_new_tokens=TASKS[name].new_tokens)
                    written = generator.run(generator.job(prompt, sampling) for prompt, _ in problems)
                    score = mean(recall(x.text, answers) for x, (_, answers) in zip(written, problems))
                    cells.append({"task": name, "length": length, "trials": trials, "score": score})
            yield cells

    def problem(self, name: str, length: int, seed: str) -> tuple[list[int], list[str]]:
        """Returns a prompt that nearly fills `length` together with the tokens to be written, and its answers.

        A prompt's tokens are about linear in the task's size, so each guess is a secant from the smallest prompt.
        """
        task = TASKS[name]
        room = length - task.new_tokens
        best = self._smallest_prompt(name, length, seed)
        least, growth = len(best[0]), FIRST_GROWTH
        for guesses in itertools.count(1):
            prompt, answers = self._build(name, task.smallest + growth, length, seed)
            if len(best[0]) < len(prompt) <= room:
                best = prompt, answers
            guess = int(growth * (room * (1 - SLACK / 2) - least) / max(1, len(prompt) - least))
            is_settled = len(prompt) >= room * (1 - SLACK) or guess == growth or guesses >= MOST_GUESSES
            if guess <= 0 or (len(prompt) <= room and is_settled):
                break
            growth = guess
        return best

    def _smallest_prompt(self, name: str, length: int, seed: str) -> tuple[list[int], list[str]]:
        prompt, answers = self._build(name, TASKS[name].smallest, length, seed)
        if (needed := len(prompt) + TASKS[name].new_tokens) > length:
            raise ConfigError(
                f"At ruler={length}, the task {name} takes at least {needed:,} of this model's tokens. "
                "Raise that length, or leave the task out of ruler_tasks."
            )
        return prompt, answers

    def _build(self, name: str, size: int, length: int, seed: str) -> tuple[list[int], list[str]]:
        prompt, answers = TASKS[name].build(Random(f"{name} {seed}"), size, Setting(length, self._essay))
        return self._tokenizer.encode(prompt, verbose=False), answers


def recall(text: str, answers: Sequence[str]) -> float:
    """Returns the share of the answers that occur in a text, in any case. This is RULER's `string_match_all`."""
    return mean(answer.lower() in text.lower() for answer in answers)
