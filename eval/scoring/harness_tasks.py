"""Tasks of lm-evaluation-harness in which no prompt holds its own answer.

`tnl eval` copies this file beside its task files, for the `lm_eval` command. So it imports nothing of tnl.
"""

import itertools
import json
import logging
import re
from collections import Counter
from pathlib import Path
from typing import Any

import datasets
from lm_eval.api.task import ConfigurableTask

log = logging.getLogger(__name__)

FIELDS = ("query", "choices", "gold")

Item = dict[str, Any]


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Returns the lines of a JSON Lines file that are not blank, with their numbers."""
    data = path.read_bytes()
    lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data)))
    return [(number, line.lstrip("\ufeff")) for number, line in enumerate(lines, 1) if line.strip()]


class QuestionTask(ConfigurableTask):
    """A file of questions, read as text. The harness's own reader would take 1969-07-20 for a date."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config={key: value for key, value in config.items() if key != "class"})
        OtherExamples.install(self)

    def download(self, dataset_kwargs: dict[str, Any], **_: Any) -> None:
        items = [json.loads(line) for _, line in read_lines(Path(dataset_kwargs["data_files"]["test"]))]
        self.dataset = {"test": datasets.Dataset.from_dict({name: [item[name] for item in items] for name in FIELDS})}


class OtherExamples:
    """Draws a task's solved examples with its own sampler, and replaces those that give the answer away.

    The harness leaves out only exact copies of the question, and only if the examples' split is the test split.
    """

    def __init__(self, task: Any) -> None:
        self.task = task
        self.sampler = task.sampler
        self.asked: Item = {}

    @classmethod
    def install(cls, task: Any) -> None:
        examples = cls(task)
        build_prompt = task.fewshot_context

        def fewshot_context(doc: Item, *args: Any, **kwargs: Any) -> Any:
            examples.asked = doc  # the harness does not always tell its sampler
            return build_prompt(doc, *args, **kwargs)

        task.sampler = examples
        task.fewshot_context = fewshot_context

    def set_rnd(self, seed: int | None) -> None:
        self.sampler.set_rnd(seed)

    def sample(self, n: int, eval_doc: Item | None = None) -> list[Item]:
        pool = self.sampler.df
        drawn = self.sampler.sample(n=n, eval_doc=eval_doc if len(pool) > n else None)  # it would draw a spare one
        asked = self._gist(self.asked)
        candidates = itertools.chain(drawn, (item for item in pool if item not in drawn))
        others = list(itertools.islice((item for item in candidates if self._example_gist(item) != asked), n))
        if len(others) < n:
            log.warning("A question of %s is among its examples, and gets only the other ones.", self.task.config.task)
        return others

    def available(self, wanted: int) -> int:
        """Returns how many of the `wanted` examples the task can give."""
        pool = self.sampler.df
        copies: Counter[tuple[str, str]] = Counter()
        for item in pool:
            copies[self._example_gist(item)] += 1
            if copies.total() - max(copies.values()) >= wanted:
                return wanted
        are_the_questions = len(pool) == len(self.task.eval_docs) and pool == list(self.task.eval_docs)
        return len(pool) - max(copies.values()) if are_the_questions else min(len(pool), wanted)

    def _example_gist(self, item: Item) -> tuple[str, str]:
        formats = self.task.fewshot_cfg
        return self._gist(item, formats.doc_to_text, formats.doc_to_choice, formats.doc_to_target)

    def _gist(self, item: Item, text: Any = None, choice: Any = None, target: Any = None) -> tuple[str, str]:
        """Returns the question and its answer, with their case and spacing normalised."""

        def spelt(part: Any) -> str:
            if isinstance(part, int) and (choice or self.task.config.doc_to_choice):
                part = dict(enumerate(self.task.doc_to_choice(item, choice))).get(part, part)
            return " ".join(str(part).casefold().split())

        return spelt(self.task.doc_to_text(item, text)), spelt(self.task.doc_to_target(item, target))
