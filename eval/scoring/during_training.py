"""Scores `validation.tasks` with lm-evaluation-harness while a model trains."""

import io
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import torch

from ...configs.schema import Validation
from ...training.huggingface.tokenizer import run_tokenizer
from ...training.step.engine import Engine
from ..reports.scores import named_scores
from . import harness

BATCH_SIZE = 8


class Tasks:
    """Scores `validation.tasks`. It loads every task up front, so that none fails after hours of training."""

    def __init__(self, validation: Validation) -> None:
        self._limit = validation.tasks_limit
        self._folder = tempfile.TemporaryDirectory()
        requests = harness.plan_tasks(validation.tasks, shots=None, folder=Path(self._folder.name))
        self._tasks = harness.load_tasks(requests, include_path=None)

    def __call__(self, engine: Engine, run: Path) -> dict[str, float]:
        """Returns the scores as metrics. Only rank 0 scores, unless its passes need weights of other ranks."""
        parallel = engine.config.parallel
        if not engine.world.is_main and parallel.zero_stage < 3 and parallel.experts == 1:
            return {}
        window = None if engine.model.model.is_recurrent else engine.config.train.seq_len
        tokenizer = run_tokenizer(run)
        with (
            engine.evaluating(),
            torch.random.fork_rng(devices=[]),  # the harness sets the seed
            redirect_stderr(io.StringIO()),  # the harness's progress bars would break up the run's
        ):
            scores = harness.score_tasks(
                engine.model, tokenizer, self._tasks, window, BATCH_SIZE, self._limit, with_decoder=False
            )
            rows = list(scores)
        truncated = {f"{row['task']}/truncated": row["truncated"] for row in rows if row["truncated"]}
        return {f"task/{name}": score for name, score in (named_scores(rows) | truncated).items()}
