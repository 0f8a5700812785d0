"""The options of the verbs whose code is here. They stand apart from it, so that help needs no PyTorch."""

from dataclasses import dataclass

from ..common.options import FRACTION, NOT_NEGATIVE, POSITIVE, REQUIRED, Allowed, between, one_of, option
from ..inference.options import DEVICE, DTYPE, LENGTH, MODEL

STEP_OR_ALL = Allowed("0 or more, or all", lambda x: x == "all" or (isinstance(x, int) and x >= 0))


@dataclass
class PlanOptions:
    """Works out what a run will take, with no GPU and no corpus. Any other key is one of `tnl train`."""

    gpus: int = option(8, "in all", between(1, 2**20))
    card: str = option("h100", "their kind", one_of("a100-40", "a100", "h100", "h200", "b200"))
    tgs: float | None = option(None, "one GPU's speed, if you have measured it", between(1e-3, 1e9))
    node_ranks: int = option(8, "the GPUs in a node", between(1, 4096))
    links: int = option(8, "from a node to the others", between(1, 4096))
    link_gbit: float = option(400.0, "the Gb/s of each", between(1e-3, 1e9))
    json: bool = option(False, "print the figures as JSON")


@dataclass
class EvalOptions:
    """Scores a model on any of data, passkey, needle and tasks. Prints tables, and saves them with JSON and figures."""

    model: str = option(*MODEL)
    data: list[str] = option([], "for perplexity: files, folders, globs or hub names")
    passkey: list[int] = option([], "prompt lengths for passkey retrieval", LENGTH)
    tasks: list[str] = option([], "of lm-evaluation-harness: names, paper, or .jsonl and .yaml files")
    out: str | None = option(None, "the folder for the results; by default a new one under runs/")
    overwrite: bool = option(False, "replace the results in out")
    window: int | None = option(None, "the longest context, for data and tasks", POSITIVE)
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


@dataclass
class BatchOptions:
    """Shows the text that a step of a run trained on, with each passage's source and document."""

    run: str = option(REQUIRED, "a run folder")
    step: int = option(REQUIRED, "one that it has taken", POSITIVE)
    replay: bool = option(False, "add each passage's loss, on the last weights that were kept before the step")
    characters: int = option(200, "of each passage; 0: all", NOT_NEGATIVE)
    device: str = option(*DEVICE)
