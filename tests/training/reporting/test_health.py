"""A run whose loss is ruined stops, and one with an ordinary spike does not."""

import math
import random
import shutil

import pytest
from helpers import slow
from ranks import run_ranks
from runs import SMALL, column, tnl_train, train

from tnl.artifacts.checkpoint.folder import saved_steps
from tnl.common.errors import Diverged
from tnl.training.reporting.health import Health
from tnl.training.step.engine import StepResult

RUINOUS = ["optimizer.lr=5", "optimizer.clip=0", "schedule.final_ratio=1", "checkpoint.keep_last=1"]


def diverged_steps(losses, vocab_size=50_000):
    health = Health([], vocab_size)
    flags = [health.flags(step, StepResult(loss, 1.0, False)) for step, loss in enumerate(losses)]
    return [step for step, found in enumerate(flags) if found.get("diverged")]


def test_a_noisy_curve_and_a_harder_source_are_no_divergence():
    noise = random.Random(0)
    falling = [2.5 + 8.4 * math.exp(-step / 40) + noise.uniform(-0.4, 0.4) for step in range(500)]
    assert diverged_steps([*falling, *[4.5] * 100]) == []


def test_a_fall_back_to_word_frequencies_is_a_divergence_however_slowly_it_comes():
    rising = [2.5 + 5 * step / 1000 for step in range(1000)]
    assert diverged_steps([*[2.5] * 60, *rising])[-1] == 1059


def test_a_few_steps_of_a_hard_text_may_end_a_run_and_a_loss_far_past_guessing_may_not():
    for last_losses, ruined in (([5.5, 5.0, 4.8, 4.6], False), ([81.0, 5.0], True)):
        health = Health([{"step": step, "loss": 3.0} for step in range(30)], vocab_size=384)
        for step, loss in enumerate(last_losses, 30):
            assert ("diverged" in health.flags(step, StepResult(loss, 1.0, False))) is ruined
            assert not health.weights_are_healthy
            assert not health.is_worth_saving
        assert health.should_abort(patience=100, is_final_step=True) is ruined


@pytest.fixture(scope="module")
def healthy(text, tmp_path_factory):
    run = tmp_path_factory.mktemp("healthy")
    tnl_train(run, *SMALL, f"data.path={text}", f"run.dir={run}", "train.steps=60", "run.stop_at_step=12")
    return run


@pytest.mark.parametrize(("steps", "every", "ranks"), [(60, 1, 2), slow(60, 5, 1), (14, 100, 1)])
@pytest.mark.sampled(2)
def test_a_ruined_run_stops_and_its_last_healthy_checkpoint_stays(text, healthy, tmp_path, steps, every, ranks):
    run = shutil.copytree(healthy, tmp_path / "run")
    with pytest.raises(Diverged, match="from step 12"):
        run_ranks(ranks, train, text, run, *RUINOUS, f"train.steps={steps}", f"checkpoint.every={every}")
    assert saved_steps(run) == [12]
    assert not (run / "finished").exists()
    assert len(column(run, "step")) < 60


def test_a_stop_within_a_divergence_keeps_the_healthy_checkpoint_to_go_back_to(text, healthy, tmp_path):
    run = shutil.copytree(healthy, tmp_path / "run")
    run_ranks(1, train, text, run, *RUINOUS, "train.steps=60", "run.stop_at_step=16")
    assert saved_steps(run) == [12, 16]
    assert "from step 12" in tnl_train(run, f"run.dir={run}")
    said = tnl_train(run, f"run.dir={run}", "run.stop_at_step=14")  # with the healthy checkpoint's settings
    assert "Resumed from step 12" in said
    assert column(run, "loss")[-1] < column(run, "loss")[0]


def test_the_stop_can_be_turned_off(text, healthy, tmp_path):
    run = shutil.copytree(healthy, tmp_path / "run")
    run_ranks(
        1,
        train,
        text,
        run,
        *RUINOUS,
        "train.steps=20",
        "train.max_diverged_steps=0",
        "checkpoint.every=2",
        "checkpoint.keep_last=9",
    )
    assert (run / "finished").exists()
    assert saved_steps(run) == [12, 14, 16, 18, 20]
