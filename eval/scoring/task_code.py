"""Keeps a task file of lm-evaluation-harness from running code, unless the user trusts it.

A task file has three ways to do so: a `!function` imports any Python file, its Jinja templates are not sandboxed, and
an unknown metric is loaded as a script by the `evaluate` package.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import lm_eval
from jinja2.sandbox import SandboxedEnvironment, SecurityError
from lm_eval.api import registry, task
from lm_eval.tasks import _yaml_loader

from ...data.errors import DataError
from .harness_tasks import QuestionTask
from .questions import TASK_CLASS

TRUST = "TNL_TRUST_TASK_CODE"  # not a config key, which a run folder from elsewhere could set


@contextmanager
def without_task_code() -> Iterator[None]:
    """Within this block, only the code that is installed with the harness or with tnl can run."""
    import_function, get_metric, theirs = _yaml_loader._import_func_in_yml, task.get_metric, lm_eval.utils.env

    def installed_function(name: str, folder: Path) -> Any:
        if name == TASK_CLASS:
            return QuestionTask  # and not the copy beside the task file
        if not folder.is_relative_to(Path(lm_eval.__file__).resolve().parent):
            raise _refusal(f"a task file in {folder} imports {name}")
        return import_function(name, folder)

    def registered_metric(name: str, hf_evaluate_metric: bool = False) -> Any:
        if hf_evaluate_metric or name not in registry.metric_registry:
            raise _refusal(f"the metric {name} is not the harness's own, and would be loaded as a script")
        return get_metric(name)

    sandbox = SandboxedEnvironment(undefined=theirs.undefined, keep_trailing_newline=theirs.keep_trailing_newline)
    sandbox.filters.update(theirs.filters)
    with ExitStack() as patches:
        if os.environ.get(TRUST) != "1":
            patches.enter_context(mock.patch.object(_yaml_loader, "_import_func_in_yml", installed_function))
            patches.enter_context(mock.patch.object(task, "get_metric", registered_metric))
            patches.enter_context(mock.patch.object(lm_eval.utils, "env", sandbox))
        try:
            yield
        except SecurityError as error:
            raise _refusal(f"a template reaches into Python ({error})") from None


def _refusal(cause: str) -> DataError:
    return DataError(f"The task would run code: {cause}. If you trust its author, set {TRUST}=1 in the environment.")
