"""Which checkpoints stay."""

import shutil

import pytest
from ranks import run_ranks
from runs import train

from tnl.artifacts.checkpoint.folder import folder_of, saved_steps
from tnl.configs.schema import Checkpoint
from tnl.training.saving.retention import prune


@pytest.fixture(scope="module")
def with_milestones(text, tmp_path_factory):
    run = tmp_path_factory.mktemp("milestones")
    run_ranks(
        1, train, text, run, "train.steps=20", "run.stop_at_step=12", "checkpoint.every=2", "checkpoint.keep_every=5"
    )
    return run


@pytest.fixture
def run(with_milestones, tmp_path):
    return shutil.copytree(with_milestones, tmp_path / "run")


def test_a_milestone_is_saved_between_the_regular_saves(run):
    assert saved_steps(run) == [5, 10, 12]


@pytest.mark.parametrize("keep_every", [0, 7])
def test_milestones_outlive_the_setting_that_made_them(text, run, keep_every):
    run_ranks(1, train, text, run, "train.steps=14", "checkpoint.keep_last=1", f"checkpoint.keep_every={keep_every}")
    assert saved_steps(run) == [5, 10, 14]


def test_a_checkpoint_that_a_later_setting_made_a_milestone_stays_one(text, run):
    run_ranks(1, train, text, run, "train.steps=14", "run.stop_at_step=13", "checkpoint.keep_every=12")
    run_ranks(1, train, text, run, "train.steps=14", "checkpoint.keep_last=1")
    assert saved_steps(run) == [5, 10, 12, 14]


def test_the_milestones_of_a_release_without_marks_stay(run):
    for mark in run.glob("checkpoints/*/keep"):
        mark.unlink()
    shutil.copytree(folder_of(run, 12), folder_of(run, 13))
    (folder_of(run, 10) / "manifest.json").write_text("{")
    prune(run, Checkpoint(keep_last=1))
    assert saved_steps(run) == [5, 13]
    assert (run / "checkpoints/step_00000010.damaged-1").exists()  # Nobody can tell whether it was a milestone.
