"""Turns a file of multiple-choice questions into a task of lm-evaluation-harness."""

import json
from pathlib import Path

import yaml

from ...common.files import write_text
from ...data.errors import DataError
from . import harness_tasks

CODE = "tnl_tasks"  # the name of the copy of `harness_tasks` beside the task files
TASK_CLASS = f"{CODE}.QuestionTask"
EXAMPLE = '{"query": "Question: Is ice cold?", "choices": ["no", "yes"], "gold": 1}'


def write_question_task(path: Path, folder: Path) -> Path:
    """Writes a task file and the code that it names. The `lm_eval` command reads them too, without tnl."""
    _check_questions(path)
    task = {
        "task": f"{path.stem}_local",
        "dataset_kwargs": {"data_files": {"test": str(path.absolute())}},
        "test_split": "test",
        "fewshot_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{query}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
        ],
    }
    file = folder / f"{task['task']}.yaml"
    write_text(folder / f"{CODE}.py", Path(harness_tasks.__file__).read_text())
    write_text(file, f"class: !function {TASK_CLASS}\n{yaml.safe_dump(task, sort_keys=False)}")
    return file


def _check_questions(path: Path) -> None:
    """Refuses a malformed question, whose impossible answer the harness would count as a wrong one."""
    try:
        lines = harness_tasks.read_lines(path)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text, at byte {error.start:,}. Save it as UTF-8.") from None
    for number, line in lines or [(1, "")]:
        if not _is_question(line):
            raise DataError(
                f"{path}, line {number}, is no question. Write each as {EXAMPLE}, with gold counted from 0."
            )


def _is_question(line: str) -> bool:
    try:
        item = json.loads(line)
        query, choices, gold = (item[name] for name in harness_tasks.FIELDS)
        "".join([query, *choices]).encode()  # fails unless all are text, with no half of a surrogate pair
    except (ValueError, KeyError, TypeError):
        return False
    return isinstance(choices, list) and all(choices) and type(gold) is int and 0 <= gold < len(choices)
