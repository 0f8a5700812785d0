"""Scores a model with lm-evaluation-harness, on its own tasks and on local files."""

import importlib.util
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from ...common.errors import ConfigError, UserError
from ...common.paths import user_path
from ...data.errors import DataError
from ...inference.engine import FIXED_STATE_LENGTH
from ...training.huggingface.pretrained import document_start

log = logging.getLogger(__name__)

COMMONSENSE = ("boolq", "piqa", "social_iqa", "hellaswag", "winogrande", "arc_easy", "arc_challenge", "openbookqa")
PAPER = [*((name, 0) for name in COMMONSENSE), *((name, shots) for name in ("mmlu", "ceval-valid") for shots in (0, 5))]
FILES = (".jsonl", ".yaml", ".yml")


class Request(NamedTuple):
    task: str  # a name that the harness knows, or a file
    shots: int | None  # None: the task's own number


def plan_tasks(names: Sequence[str], shots: int | None, folder: Path) -> list[Request]:
    """Expands `paper`, and writes a task file into `folder` for each file of questions."""
    if importlib.util.find_spec("lm_eval") is None:
        raise ConfigError("tasks needs lm-evaluation-harness. In the repository, run `pip install -e '.[eval]'`.")
    if "paper" in names and shots is not None:
        raise ConfigError("tasks=paper sets its own numbers of shots. Remove shots, or name the tasks.")
    requests = []
    for name in dict.fromkeys(names):
        if name == "paper":
            requests += [Request(*entry) for entry in PAPER]
        elif name.endswith(FILES):
            request = Request(str(_task_file(name, folder)), shots)
            if request in requests:
                raise ConfigError(f"Two files in tasks are named {Path(name).name}. Rename one.")
            requests.append(request)
        else:
            requests.append(Request(name, shots))
    return requests


def _task_file(name: str, folder: Path) -> Path:
    from .questions import write_question_task

    path = user_path(name, "tasks")
    if not path.is_file():
        raise DataError(f"There is no task file {path.absolute()}. Correct its name in tasks.")
    return write_question_task(path, folder) if path.suffix == ".jsonl" else path


def load_tasks(requests: Sequence[Request], include_path: str | None) -> list[tuple[list[Any], int | None]]:
    """Returns each request's tasks or group, and its shots. It reads every data set, so that none fails hours later."""
    from .task_code import without_task_code

    manager = _task_manager([task for task, _ in requests if not task.endswith(FILES)], include_path)
    loaded = []
    for task, shots in requests:
        try:
            with without_task_code():
                found = manager.load([task])
        except UserError:
            raise
        except Exception as error:  # the harness passes on whatever datasets and its HTTP client raise
            raise DataError(
                f"Cannot load the task {task}: {error}\nThe harness's own tasks download their data. "
                "On an offline machine, name local files, as in tasks=[questions.jsonl]. "
                "A local group goes by its name, with include_path=FOLDER."
            ) from error
        for member in found["tasks"].values():
            _prepare_examples(member, shots)
        groups = list(found["groups"].values())
        loaded.append((groups[:1] or list(found["tasks"].values()), shots))
    return loaded


def _prepare_examples(task: Any, shots: int | None) -> None:
    """Keeps each question's answer out of its prompt, and refuses more shots than the task has examples for."""
    from lm_eval.api.samplers import ContextSampler

    from .harness_tasks import OtherExamples

    own_shots = task.get_config("num_fewshot")
    if shots and own_shots == 0:
        log.warning("%s fixes its shots at 0, so shots=%d does not apply to it.", task.task_name, shots)
    wanted = own_shots if shots is None or own_shots == 0 else shots
    if not wanted:
        return
    if isinstance(task.sampler, ContextSampler):  # a file of questions has ours already
        OtherExamples.install(task)
    with _running_task(task.task_name):
        available = task.sampler.available(wanted)
    if available < wanted:
        raise ConfigError(
            f"{task.task_name} has a question with only {available} others to show as solved examples, "
            f"not {wanted}. Set shots={available}, or add questions."
        )


@contextmanager
def _running_task(name: str) -> Iterator[None]:
    """Runs a task's templates sandboxed, and turns whatever a faulty template or item raises into a message."""
    from jinja2 import TemplateError

    from .task_code import without_task_code

    try:
        with without_task_code():
            yield
    except DataError as error:
        raise DataError(f"Cannot score {name}: {error}") from None
    except UserError:
        raise
    except (AssertionError, LookupError, SyntaxError, TemplateError, TypeError, ValueError) as error:
        raise DataError(f"Cannot score {name}: {error!r}. Check its task file and its items, and window.") from error


def _task_manager(names: list[str], include_path: str | None) -> Any:
    """Returns an index that holds all the named tasks."""
    from lm_eval.tasks import TaskManager

    include = None if include_path is None else user_path(include_path, "include_path")
    if include is not None and not include.is_dir():
        raise ConfigError(f"include_path={include_path} is no folder. Name one that holds task files.")
    manager = TaskManager(include_path=include, include_defaults=False)
    if not all(_is_complete(name, manager.task_index) for name in names):
        manager = TaskManager(include_path=include)  # indexing the harness's own thousands of tasks takes a while
    for name in names:
        if name not in manager.all_tasks:
            raise ConfigError(
                f"There is no task {name}. `lm_eval ls tasks` lists them; a file ends in .jsonl or .yaml."
            )
    return manager


def _is_complete(name: Any, index: dict[str, Any]) -> bool:
    """Returns whether the index holds a task, or a group and all that it lists."""
    if not isinstance(name, str) or name not in index:
        return False
    members = (index[name].cfg or {}).get("task")
    return not isinstance(members, list) or all(_is_complete(member, index) for member in members)


def score_tasks(
    model: Any,
    tokenizer: Any,
    tasks: Sequence[tuple[list[Any], int | None]],
    window: int | None,
    batch_size: int,
    limit: int | None,
    with_decoder: bool = True,
) -> Iterator[dict[str, Any]]:
    """Yields a row for each task or group. A group's row holds those of its tasks.

    Prompts are truncated to `window` tokens, or with None read whole. A model in training must go without tnl's
    decoder, which takes memory for its slots and needs unsharded weights.
    """
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from .harness_model import DecodingScorer, Scorer

    logging.getLogger("lm_eval.models.huggingface").addFilter(_is_not_about_a_loaded_model)
    scorer = (DecodingScorer if with_decoder else Scorer)(
        model,
        backend="causal",
        tokenizer=tokenizer,
        batch_size=batch_size,
        max_length=window or FIXED_STATE_LENGTH,
        prefix_token_id=document_start(model, tokenizer),
    )
    for objects, shots in tasks:
        manager = TaskManager(include_defaults=False)
        name = ", ".join(getattr(entry, "task_name", None) or entry.name for entry in objects)
        scorer.truncated.clear()
        # The harness would spend a second on `pip list` and the like, for a part of its outcome that we do not read.
        with _running_task(name), mock.patch("lm_eval.evaluator.add_env_info"):
            outcome = simple_evaluate(
                scorer, tasks=objects, num_fewshot=shots, limit=limit, task_manager=manager, log_samples=False
            )
        if outcome is not None:  # under a launcher, the harness reports on a node's first rank alone
            members = {member for names in outcome.get("group_subtasks", {}).values() for member in names}
            truncated = Counter(task for task, _ in scorer.truncated)
            yield from (_row(task, outcome, window, truncated) for task in outcome["results"] if task not in members)


def _is_not_about_a_loaded_model(record: logging.LogRecord) -> bool:
    """Drops the warning that the harness gives whenever it gets a model and not its name."""
    return "`pretrained`" not in record.getMessage()


def _row(name: str, outcome: dict[str, Any], window: int | None, truncated: Counter[str]) -> dict[str, Any]:
    # The harness names a metric `METRIC,FILTER`, and gives "N/A" for a standard error that it cannot estimate.
    metrics = {
        key.removesuffix(",none"): value
        for key, value in outcome["results"].get(name, {}).items()
        if "," in key and not isinstance(value, str)
    }
    parts = [_row(member, outcome, window, truncated) for member in outcome.get("group_subtasks", {}).get(name, [])]
    shots = max(part["shots"] for part in parts) if parts else outcome["n-shot"][name] or 0
    items = sum(part["items"] for part in parts) if parts else outcome["n-samples"][name]["effective"]
    cut = truncated[name] + sum(part["truncated"] for part in parts)
    row = {"task": name, "shots": shots, "items": items, "window": window, "truncated": cut, "metrics": metrics}
    return row | {"parts": parts} if parts else row
