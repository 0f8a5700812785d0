"""Frozen weights stay as they are, and the runs that the last release saved with them still open.

Each stored run has the checkpoint of step 2, and the metrics of all five steps.
"""

import shutil
import sys
from pathlib import Path

import pytest
from ranks import run_ranks
from runs import column, commands

from tnl.artifacts.checkpoint.reading import find_checkpoint, read_weights

PROJECT = Path(__file__).parent / "version_3/frozen_project"
RUNS = ["fp32_stage_0", "bf16_stage_0", "bf16_stage_1"]
FROZEN = "model.layers.0.mixer.frozen.weight"


def resume_all(folder):
    sys.path.insert(0, str(folder))
    muon = ["run.dir=muon", "optimizer=muon", "parallel.zero_stage=0", "train.steps=2", "checkpoint.every=1"]
    muon += ["model.mixers=[frozen_mixer.Frozen]", "model.lrpe_layers=[]", "data.recall_pairs=2", "train.seq_len=8"]
    muon += ["data.recall_vocabulary=16", "schedule.warmup_steps=0", "validation.every=0", "wandb.mode=disabled"]
    commands(folder, *([f"run.dir={name}"] for name in RUNS), muon)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = shutil.copytree(PROJECT, tmp_path_factory.mktemp("frozen") / "project")
    run_ranks(1, resume_all, folder)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_along_its_own_curve(resumed, name):
    assert column(resumed / name, "loss") == pytest.approx(column(PROJECT / name, "loss"), rel=2e-3)
    before, after = (read_weights(find_checkpoint(resumed / name, step)) for step in (2, 5))
    assert before.keys() == after.keys()
    assert before[FROZEN].equal(after[FROZEN])


def test_muon_does_not_decay_a_frozen_matrix(resumed):
    before, after = (read_weights(find_checkpoint(resumed / "muon", step)) for step in (1, 2))
    assert before[FROZEN].equal(after[FROZEN])
