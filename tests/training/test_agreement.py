"""Ranks that would not train one run together are refused before the first step."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import run_ranks
from runs import SMALL, build, command, write_text

from tnl.common.errors import UserError
from tnl.training.world import World


def on_a_node_of_its_own(folder, *words):
    """Each rank has its own working folder. /proc/self/cwd is then one path to another disk on each."""
    return command(folder / os.environ["RANK"], *SMALL, "train.steps=2", "data.path=text.jsonl", *words)


def disagree(folder):
    rank = int(os.environ["RANK"])
    shared = f"run.dir={folder / 'run'}"
    with mock.patch("tnl.training.agreement.PATIENCE_SECONDS", 0.1):
        return {
            "disks": on_a_node_of_its_own(folder, "run.dir=/proc/self/cwd/run"),
            "text": on_a_node_of_its_own(folder, shared, "data.path=own.jsonl"),
            "validation": on_a_node_of_its_own(folder, shared, "validation.sets.own=own.jsonl"),
            "setting": on_a_node_of_its_own(folder, shared, f"optimizer.lr={0.01 * (rank + 1)}"),
            "nothing": on_a_node_of_its_own(folder, shared),
        }


@pytest.fixture(scope="module")
def said(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    for rank in range(2):
        (folder / str(rank)).mkdir()
        shutil.copy(text, folder / str(rank))
        write_text(folder / str(rank) / "own.jsonl", seed=rank + 1)
    return run_ranks(2, disagree, folder)[0]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("disks", "Rank 1 does not see rank 0's files in"),
        ("text", "disagree about the training data"),
        ("validation", "disagree about the validation data"),
        ("setting", "disagree about optimizer.lr"),
    ],
)
def test_ranks_that_disagree_are_refused(said, case, message):
    assert message in said[case].splitlines()[-1]


def test_ranks_with_their_own_copies_of_one_text_train(said):
    assert "At step 2 of 2" in said["nothing"]


def lose_a_ranks_files(folder, text):
    """Rank 1's files vanish between its write and the commit, as on a disk that rank 0 does not see."""
    fsync = os.fsync

    def fsync_and_lose(descriptor):
        fsync(descriptor)
        if ".partial" in (path := os.readlink(f"/proc/self/fd/{descriptor}")) and os.environ["RANK"] == "1":
            Path(path).unlink()

    os.fsync = fsync_and_lose
    return command(folder, *SMALL, f"data.path={text}", "train.steps=1", "run.dir=run")


def test_a_save_is_committed_only_if_rank_0_sees_every_file(text, tmp_path):
    assert "Saving step 1 failed on rank 0" in run_ranks(2, lose_a_ranks_files, tmp_path, text)[0]
    assert not list(tmp_path.glob("run/checkpoints/step_*"))


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "0"},
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "3"},
        {"OMPI_COMM_WORLD_SIZE": "8"},
    ],
)
def test_eight_tasks_without_ranks_are_refused(variables):
    with mock.patch.dict(os.environ, variables), pytest.raises(UserError, match=r"8 tasks.*slurm\.sh"):
        World.find()


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, {"SLURM_STEP_NUM_TASKS": "8", "WORLD_SIZE": "1"}],
    ids=["a batch script itself", "separate runs on purpose"],
)
def test_one_process_in_a_slurm_job_is_one_rank(variables):
    with mock.patch.dict(os.environ, variables):
        assert World.find().size == 1


def collectives_in_flight_at_each_sum(text):
    """For each all-reduce of a step, how many gradient buckets have been sent and not yet waited for."""
    engine, loader, _ = build(text, "train.precision=bf16")
    in_flight, found, sent = [], [], []
    scatter, reduce = dist.reduce_scatter_tensor, dist.all_reduce

    def send(*args, **options):
        work = scatter(*args, **options)
        in_flight.append(work)
        sent.append(work)
        return mock.Mock(wait=lambda: (work.wait(), in_flight.remove(work)))

    dist.reduce_scatter_tensor = send
    dist.all_reduce = lambda *args, **options: (found.append(len(in_flight)), reduce(*args, **options))[1]
    engine.step(loader.batches(1, 0), lr=0.01)
    return found, len(sent)


def test_the_loss_is_reduced_while_no_gradient_bucket_is_in_flight(text):
    for found, buckets in run_ranks(2, collectives_in_flight_at_each_sum, text):
        assert buckets > 1 and set(found) == {0}
