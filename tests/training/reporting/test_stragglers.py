"""The metrics name a rank that the others wait for."""

import os
import statistics
import time
from types import SimpleNamespace

import pytest
import torch
from ranks import run_ranks
from runs import SMALL, column, command, train

from tnl.configs.schema import Config
from tnl.training.feeding.loader import Loader
from tnl.training.reporting.stragglers import RankTimer
from tnl.training.step.passes import Passes
from tnl.training.world import World

DELAY = 0.2
# ZeRO-3 keeps small weights whole on every rank, and this embedding is large enough to be gathered.
SETTINGS = ["train.steps=4", "checkpoint.enabled=false", "validation.every=0", "model.vocab_size=3200"]


def train_with_slow_ranks(text, folder, stages):
    """Rank 1 gets its batch late in odd steps, and rank 0 in even ones."""
    batches = Loader.batches

    def late(self, step, position):
        time.sleep(DELAY * (step % 2 == int(os.environ["RANK"])))
        return batches(self, step, position)

    Loader.batches = late
    for stage in stages:
        train(text, folder / str(stage), *SETTINGS, f"parallel.zero_stage={stage}")


@pytest.mark.slow
def test_the_rank_that_is_late_is_named_with_its_lag(text, tmp_path):
    run_ranks(2, train_with_slow_ranks, text, tmp_path, [1, 2, 3])
    for stage in "123":
        assert column(tmp_path / stage, "slowest_rank")[1:] == [0, 1, 0]  # the first step also loads libraries
        assert statistics.median(column(tmp_path / stage, "slowest_rank_lag")[1:]) == pytest.approx(DELAY, rel=0.3)


def train_with_slow_passes(folder):
    """Rank 1's backward passes are slow, in a run whose ranks first count their targets together."""
    backward = Passes.backward

    def slow(*args, **options):
        time.sleep(DELAY * int(os.environ["RANK"]))
        return backward(*args, **options)

    Passes.backward = slow
    command(folder, *SMALL, *SETTINGS[:3], "data.recall_pairs=4", "data.recall_vocabulary=64", "run.dir=run")


def test_slow_passes_are_timed_when_only_some_tokens_are_targets(tmp_path):
    run_ranks(2, train_with_slow_passes, tmp_path)
    assert column(tmp_path / "run", "slowest_rank")[1:] == [1, 1, 1]
    assert statistics.median(column(tmp_path / "run", "slowest_rank_lag")[1:]) == pytest.approx(DELAY, rel=0.3)


@pytest.mark.gpu
def test_on_a_gpu_the_clock_counts_queued_work_and_does_not_wait_for_it():
    world = World(0, 2, torch.device("cuda", 0))
    x = torch.zeros((), device="cuda")
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    start = time.perf_counter()
    engine = SimpleNamespace(world=world, config=Config())
    clock = RankTimer(engine)
    torch.cuda._sleep(10**9)
    engine.after_passes()
    assert not torch.cuda.current_stream().query()
    x.item()
    assert clock.arrival().first_collective == pytest.approx(time.perf_counter() - start, rel=0.2)
