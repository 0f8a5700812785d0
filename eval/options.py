"""The options of `tnl eval`. They are apart from the code, so that --help needs no PyTorch."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ..common.options import FRACTION, NOT_NEGATIVE, POSITIVE, Allowed, between, one_of, option
from ..inference.options import DEVICE, DTYPE, LENGTH, MODEL

STEP_OR_ALL = Allowed("0 or more, or all", lambda x: x == "all" or (isinstance(x, int) and x >= 0))
RULER_TASKS = (
    "niah_single_1", "niah_single_2", "niah_single_3", "niah_multikey_1", "niah_multikey_2", "niah_multikey_3",
    "niah_multivalue", "niah_multiquery", "vt", "cwe", "fwe",
)  # fmt: skip
IN_REAL_TEXT = ("niah_single_2", "niah_single_3", "niah_multikey_1", "niah_multivalue", "niah_multiquery")


class ContextRange(NamedTuple):
    """A token's context has more than `least` tokens, and at most `most`."""

    least: int
    most: int

    @classmethod
    def parse(cls, text: str) -> "ContextRange | None":
        """Reads a range such as 2048-4096 or 2K-4K. It returns None for other text, and for an empty range."""
        if not (match := re.fullmatch(r"([0-9]{1,9})(K?)-([0-9]{1,9})(K?)", text.upper())):
            return None
        least, most = (int(match[group]) * (1024 if match[group + 1] else 1) for group in (1, 3))
        return cls(least, most) if least < most else None


CONTEXT_RANGE = Allowed("a range of tokens such as 2048-4096 or 8K-32K", lambda x: ContextRange.parse(x) is not None)


@dataclass
class EvalOptions:
    """Scores a model on text, on retrieval or on tasks. Prints tables, and saves them with JSON and figures."""

    model: str = option(*MODEL)
    data: list[str] = option([], "for perplexity: files, folders, globs or hub names")
    passkey: list[int] = option([], "prompt lengths for passkey retrieval", LENGTH)
    tasks: list[str] = option([], "of lm-evaluation-harness: names, paper, or .jsonl and .yaml files")
    out: str | None = option(None, "the folder for the results; by default a new one under runs/")
    overwrite: bool = option(False, "replace the results in out")
    window: int | None = option(
        None, "truncate the context for data and tasks; by default a fixed state reads all", POSITIVE
    )
    limit: int | None = option(None, "score only the first documents of each source, and items of each task", POSITIVE)
    text_column: str | None = option(None, "of data's tables and records")
    depths: list[float] = option([0.0, 0.25, 0.5, 0.75, 1.0], "of the passkey or the needle", FRACTION)
    trials: int = option(10, "prompts at each length, and each depth or RULER task", between(1, 100_000))
    seed: int = option(0, "of the passkeys, needles, passages and RULER's tasks")
    shots: int | None = option(None, "solved examples before a question; by default each task's own", NOT_NEGATIVE)
    batch_size: int = option(8, "for tasks and ruler", POSITIVE)
    include_path: str | None = option(None, "a folder of task files")
    step: int | str | None = option(
        None, "of a run; by default the latest. all draws score against tokens", STEP_OR_ALL
    )
    dtype: str = option(*DTYPE)
    device: str = option(*DEVICE)
    needle: list[int] = option([], "prompt lengths for needle retrieval", LENGTH)
    haystack: str | None = option(None, "the text that hides the needles: a source, as in data")
    needles: int = option(4, "in each prompt, of which one is asked for", between(1, 16))
    unseen_needle: list[int] = option([], "as needle, in a wording that synthetic training data never has", LENGTH)
    context: list[str] = option([], "score the same tokens of data after each of these contexts", CONTEXT_RANGE)
    passages: int = option(32, "of data that context scores, each as long as the longest context", POSITIVE)
    ruler: list[int] = option([], "lengths of a prompt and its answer for RULER's synthetic tasks", LENGTH)
    ruler_tasks: list[str] = option([], "the tasks for ruler; by default all", one_of(*RULER_TASKS))

    @property
    def context_ranges(self) -> list[ContextRange]:
        """The ranges of `context`, from the shortest on."""
        return sorted(set(filter(None, map(ContextRange.parse, self.context))))

    @property
    def ruler_names(self) -> list[str]:
        return [name for name in RULER_TASKS if name in (self.ruler_tasks or RULER_TASKS)]

    @property
    def haystack_lengths(self) -> list[int]:
        """The lengths of all prompts that are made of `haystack`."""
        needs_text = any(name in IN_REAL_TEXT for name in self.ruler_names)
        return [*self.needle, *self.unseen_needle, *(self.ruler if needs_text else [])]
