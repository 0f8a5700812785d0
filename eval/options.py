"""The options of `tnl eval`. They are apart from the code, so that --help needs no PyTorch."""

from dataclasses import dataclass

from ..common.options import FRACTION, NOT_NEGATIVE, POSITIVE, Allowed, between, option
from ..inference.options import DEVICE, DTYPE, LENGTH, MODEL

STEP_OR_ALL = Allowed("0 or more, or all", lambda x: x == "all" or (isinstance(x, int) and x >= 0))


@dataclass
class EvalOptions:
    """Scores a model on any of data, passkey, needle and tasks. Prints tables, and saves them with JSON and figures."""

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
    trials: int = option(10, "prompts at each length and depth", between(1, 100_000))
    seed: int = option(0, "of the passkeys and the needles")
    shots: int | None = option(None, "solved examples before a question; by default each task's own", NOT_NEGATIVE)
    batch_size: int = option(8, "for tasks", POSITIVE)
    include_path: str | None = option(None, "a folder of task files")
    step: int | str | None = option(
        None, "of a run; by default the latest. all draws score against tokens", STEP_OR_ALL
    )
    dtype: str = option(*DTYPE)
    device: str = option(*DEVICE)
    needle: list[int] = option([], "prompt lengths for needle retrieval", LENGTH)
    haystack: str | None = option(None, "the text that hides the needles: a source, as in data")
    needles: int = option(4, "in each prompt, of which one is asked for", between(1, 16))
