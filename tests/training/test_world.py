"""The ranks' process groups."""

from datetime import timedelta

import pytest
import torch
from ranks import run_ranks
from runs import train
from torch.distributed import distributed_c10d

from tnl.training.world import World


def minutes_of_each_group():
    groups = distributed_c10d._world.pg_map
    return [group._get_backend(torch.device("cpu")).options._timeout / timedelta(minutes=1) for group in groups]


def train_twice(text, folder, setting):
    """As two jobs of a sweep do, of which the second finds the first one's groups."""
    found = []
    for minutes in (120, 7):
        train(text, folder / str(minutes), "train.steps=1", f"parallel.timeout_minutes={minutes}", setting)
        found.append(minutes_of_each_group())
    return found


@pytest.mark.parametrize("setting", ["parallel.zero_stage=3", "parallel.sequence=2"])
@pytest.mark.sampled(2)
def test_every_process_group_has_the_runs_timeout(text, tmp_path, setting):
    for first, second in run_ranks(2, train_twice, text, tmp_path, setting):
        assert len(first) > 1  # ours, and DeepSpeed's or the mesh's
        assert set(first) == {120}
        assert set(second) == {7}


def timeout_of_a_new_nccl_group():
    World.find().connect(timeout_minutes=120)
    return distributed_c10d._get_default_timeout("nccl")


def test_a_new_nccl_group_would_get_the_runs_timeout():
    assert run_ranks(1, timeout_of_a_new_nccl_group) == [timedelta(minutes=120)]
