"""Contract tests for an objective, an optimizer or a callback, on a CPU.

Subclass one of these as `Test...`, with the `overrides` that select your class. docs/guides/plugins.md has examples.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

from ..artifacts.run_files import read_metrics
from ..configs.load import compose
from ..configs.schema import Config
from ..training.loop import train
from ..training.objectives.base import Head, MicroBatch
from ..training.objectives.registry import find_objective
from ..training.optimizers.registry import find_optimizer
from ..training.plugins import with_plugin_options
from .models import SHAPE, VOCABULARY, error, small_model, worst_error

RUN = [
    *SHAPE, "data.recall_pairs=4", f"data.recall_vocabulary={VOCABULARY}", "train.seq_len=16", "train.steps=6",
    "schedule.warmup_steps=0", "validation.every=2", "validation.tokens=64", "wandb.mode=disabled",
]  # fmt: skip
TIMINGS = ("seconds", "tgs", "mfu", "peak_memory_gib", "save_stall_seconds")

Lines = list[dict[str, Any]]


def metrics_of(folder: Path, *overrides: str) -> Lines:
    """Trains a tiny model on associative recall, and returns its metrics without those that depend on the clock."""
    train(compose([*RUN, f"run.dir={folder}", *overrides]))
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in read_metrics(folder)]


class _RunTests:
    overrides: Sequence[str] = ()

    @pytest.fixture(scope="class")
    @classmethod
    def config(cls) -> Config:
        return with_plugin_options(compose([*RUN, *cls.overrides]))

    @pytest.fixture(scope="class")
    @classmethod
    def whole_run(cls, tmp_path_factory: pytest.TempPathFactory) -> Lines:
        return metrics_of(tmp_path_factory.mktemp("run"), *cls.overrides)

    def test_a_resumed_run_logs_what_an_uninterrupted_one_does(self, whole_run: Lines, tmp_path: Path) -> None:
        metrics_of(tmp_path, *self.overrides, "run.stop_at_step=3")
        assert metrics_of(tmp_path, *self.overrides) == whole_run


class ObjectiveTests(_RunTests):
    @pytest.fixture
    def values_of(self, config: Config) -> Any:
        """Returns a function that gives the loss and the metrics for some rows and columns of one random batch."""
        model, objective = small_model(), find_objective(config.objective.kind)(config)
        ids, targets = torch.randint(VOCABULARY, (2, 2, 12))
        targets[0, :5] = -100  # The rows have 7 and 12 targets, and their halves have 7 and 12 too.
        hidden = torch.randn(2, 12, model.config.hidden_size, requires_grad=True)

        def values_of(*index: slice) -> dict[str, Tensor]:
            head, batch = Head(model.lm_head.weight, model.head_loss), MicroBatch(ids[index], targets[index], None)
            loss, metrics = objective(hidden[index].flatten(0, 1), head, batch)
            gradients = torch.autograd.grad(loss, [hidden, *(x for x in objective.parameters() if x.requires_grad)])
            return {"loss": loss, **metrics, "gradients": torch.cat([x.flatten() for x in gradients])}

        return values_of

    def test_micro_batches_add_up_by_their_numbers_of_targets(self, values_of: Any) -> None:
        self._check_parts_add_up(values_of(slice(2)), values_of(slice(1)), values_of(slice(1, 2)))

    def test_segments_add_up_if_it_says_that_it_is_per_token(self, config: Config, values_of: Any) -> None:
        if not find_objective(config.objective.kind).is_per_token:
            pytest.skip("it does not say so")
        self._check_parts_add_up(values_of(slice(2)), values_of(slice(2), slice(6)), values_of(slice(2), slice(6, 12)))

    def _check_parts_add_up(self, whole: dict[str, Tensor], first: dict[str, Tensor], rest: dict[str, Tensor]) -> None:
        assert worst_error({name: (7 * first[name] + 12 * rest[name]) / 19 for name in first}, whole) < 1e-5


class OptimizerTests(_RunTests):
    def test_shards_take_the_steps_of_the_whole_weight(self, config: Config) -> None:
        start, *gradients = torch.randn(4, 6, 10)
        whole = self._after_steps(config, start, gradients, lr=0.01)
        parts = zip(*(x.flatten().split([25, 35]) for x in (start, *gradients)))
        shards = [self._after_steps(config, first, rest, lr=0.01) for first, *rest in parts]
        assert error(torch.cat(shards) - start.flatten(), (whole - start).flatten()) < 1e-4

    def test_a_learning_rate_of_zero_changes_nothing(self, config: Config) -> None:
        start, *gradients = torch.randn(3, 60)
        assert torch.equal(self._after_steps(config, start, gradients, lr=0.0), start)

    def test_it_descends(self, config: Config) -> None:
        start, gradient = torch.zeros(60), torch.randn(60)
        assert self._after_steps(config, start, [gradient] * 3, lr=0.01) @ gradient < 0

    def _after_steps(self, config: Config, start: Tensor, gradients: list[Tensor], lr: float) -> Tensor:
        weight = start.clone().requires_grad_()
        optimizer = find_optimizer(config.optimizer.kind)([{"params": [weight]}], config.optimizer)
        for gradient in gradients:
            optimizer.param_groups[0].update(lr=lr, weight_decay=0.1, is_matrices=False)
            weight.grad = gradient.clone()
            optimizer.step()
        return weight.detach()


class CallbackTests(_RunTests):
    def test_the_model_trains_as_it_does_without_it(self, whole_run: Lines, tmp_path: Path) -> None:
        others = [word for word in self.overrides if not word.startswith("callbacks.")]
        expected = [line["loss"] for line in metrics_of(tmp_path, *others)]
        assert [line["loss"] for line in whole_run] == expected[: len(whole_run)]
