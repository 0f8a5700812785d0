"""A checkpoint of format version 2, with Muon and shuffled rows, still resumes. It reads the corpus of version 1."""

import shutil
from pathlib import Path

import pytest
from ranks import run_ranks
from runs import column

from tnl.configs.load import compose
from tnl.training import loop

STORED = Path(__file__).with_name("version_2")
SETTINGS = [
    "model.num_hidden_layers=2", "model.hidden_size=8", "model.num_attention_heads=2", "model.intermediate_size=16",
    "train.seq_len=32", "train.steps=6", "schedule.warmup_steps=2", "optimizer.lr=0.05", "wandb.mode=disabled",
    "optimizer.kind=muon", "train.precision=bf16", "data.shuffle_rows=20",
]  # fmt: skip
LOSSES = [5.96, 5.8291, 5.2776, 4.7454, 4.3854, 4.2612]  # of a run that saved at step 3 on two ranks


def resume(run):
    loop.train(compose([*SETTINGS, f"data.path='{STORED.with_name('version_1') / 'corpus'}'", f"run.dir='{run}'"]))


@pytest.mark.parametrize("ranks", [2, 1])
def test_the_run_resumes_along_the_same_curve(tmp_path, ranks):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    run_ranks(ranks, resume, run)
    assert not (run / "metrics.discarded.jsonl").exists()
    assert column(run, "loss") == pytest.approx(LOSSES, abs=0.01)  # bf16 rounds differently on each kind of CPU
