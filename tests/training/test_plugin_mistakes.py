"""Plug-ins that do unusual things either work and resume exactly, or are refused."""

import shutil
import sys

import pytest
import yaml
from ranks import run_ranks
from runs import SMALL, column, command, same_weights

from tnl.artifacts.checkpoint.folder import saved_steps
from tnl.artifacts.checkpoint.reading import find_checkpoint, read_weights

PLUGINS = """
import os
from dataclasses import dataclass

import torch

from tnl.training.callbacks.base import Callback
from tnl.training.objectives.base import Objective
from tnl.training.optimizers.adamw import AdamW


class Doubled(Objective):
    @dataclass
    class Options:
        cap: float | None = 1.0

    def __init__(self, config):
        super().__init__(config)
        teacher = torch.nn.Linear(1, 1)
        teacher.bias.data += float(os.environ["RANK"])
        self.freeze(teacher)

    def forward(self, hidden, head, batch):
        return 2 * head.cross_entropy(hidden, batch.targets.flatten()), {}


class CountsInGroups(AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
        super().step()


class LeavesEvalMode(Callback):
    def after_step(self, step, metrics):
        self.run.engine.model.eval()


class EndsAtTwo(Callback):
    def after_step(self, step, metrics):
        self.run.should_finish = step == 2


class KeysByStep(Callback):
    def after_step(self, step, metrics):
        self.state[step] = metrics["loss"]
"""
QUICK = [*SMALL, "train.steps=3", "validation.every=0"]


def install(folder):
    (folder / "unusual.py").write_text(PLUGINS)
    return folder


def run_project(folder, text):
    sys.path.insert(0, str(folder))
    said = {}

    def run(name, *words):
        said[name] = command(folder, f"run.dir={name.partition(':')[0]}", *words)

    new = [*QUICK, f"data.path={text}"]
    doubled = [*new, "objective.kind=unusual.Doubled", "objective.options.cap=null"]
    run("doubled", *doubled, "run.stop_at_step=2")
    run("doubled:again")
    run("in_eval_mode", *doubled, "callbacks.classes=[unusual.LeavesEvalMode]")
    run("counting", *new, "optimizer.kind=unusual.CountsInGroups")
    run("keyed", *new, "callbacks.classes=[unusual.KeysByStep]")

    ended = [*new, "callbacks.classes=[unusual.EndsAtTwo]", "checkpoint.keep_last=1"]
    run("ended", *ended)
    run("ended:again", *ended)
    shutil.copytree(folder / "ended", folder / "extended")
    run("extended", "train.steps=4")

    del sys.modules["unusual"]
    sys.path.insert(0, str(shutil.copytree(folder / "ended", folder / "theirs")))
    (folder / "theirs/unusual.py").write_text("import os\nimport tnl\nos.mkdir('ran')")
    run("theirs")
    run("of_theirs", "run.branch_from=theirs")
    return said


@pytest.fixture(scope="module")
def project(text, tmp_path_factory):
    folder = install(tmp_path_factory.mktemp("unusual"))
    return folder, run_ranks(1, run_project, folder, text)[0]


@pytest.mark.slow
def test_an_option_that_was_set_to_null_stays_null_on_resume(project):
    folder, said = project
    assert "Resumed from step 2" in said["doubled:again"]
    assert yaml.safe_load((folder / "doubled/config.yaml").read_text())["objective"]["options"] == {"cap": None}


def test_a_callback_that_leaves_the_model_in_eval_mode_does_not_turn_off_the_objective(project):
    runs = [project[0] / name for name in ("doubled", "in_eval_mode")]
    assert same_weights(*(read_weights(find_checkpoint(run, 3)) for run in runs))


def test_a_run_that_a_callback_ended_stays_ended_under_the_same_command(project):
    assert column(project[0] / "ended", "step") == [1, 2]
    assert (project[0] / "ended/finished").exists()


def test_a_run_that_a_callback_ended_can_be_extended_and_keeps_that_checkpoint(project):
    assert saved_steps(project[0] / "extended") == [2, 4]


@pytest.mark.parametrize(("name", "message"), [("counting", "changes 'count'"), ("keyed", "must be plain JSON")])
def test_state_that_a_resume_would_not_restore_is_refused(project, name, message):
    assert message in project[1][name].splitlines()[-1]


@pytest.mark.parametrize("name", ["theirs", "of_theirs"])
def test_a_stored_config_imports_no_code_from_its_run_folder(project, name):
    assert not (project[0] / "ran").exists()
    assert "would run code inside" in project[1][name].splitlines()[-1]


def train_with_a_teacher_for_each_rank(folder, text):
    sys.path.insert(0, str(folder))
    return command(folder, *QUICK, f"data.path={text}", "objective.kind=unusual.Doubled", "run.dir=run")


def test_ranks_with_different_frozen_models_are_refused(text, tmp_path):
    said = run_ranks(2, train_with_a_teacher_for_each_rank, install(tmp_path), text)[0]
    assert "disagree about the objective's frozen model" in said.splitlines()[-1]
