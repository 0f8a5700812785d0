"""Saves that are written while training goes on."""

import errno
import os
import threading
import time
from unittest import mock

import pytest
import torch
from ranks import run_ranks
from runs import build, column, train
from safetensors.torch import load_file, save_file

from tnl.artifacts.checkpoint.folder import find_damage, folder_of, read_manifest, saved_steps
from tnl.artifacts.checkpoint.reading import read_weights
from tnl.artifacts.checkpoint.tensors import snapshot_of, write_tensors
from tnl.training.feeding.loader import Loader
from tnl.training.saving import host_copies, writing


def save_both_ways(text, folder, settings):
    """Writes each engine's state at once, and from a copy after one more step."""
    for number, setting in enumerate(settings):
        engine, loader, _ = build(text, *setting.split())
        engine.step(loader.batches(1, 0), lr=0.01)
        snapshot = snapshot_of(engine.zero.state.shards(), engine.world.rank)
        (folder / f"direct/{number}").mkdir(parents=True, exist_ok=True)
        for name, tensors in snapshot.files.items():
            save_file({key: x.clone() for key, x in tensors.items()}, folder / f"direct/{number}" / name)
        copies = host_copies.HostCopies()
        copy = copies.copy(snapshot)
        engine.step(loader.batches(2, 256), lr=0.01)
        for name, tensors in copy.files.items():
            write_tensors(folder / f"copied/{number}" / name, tensors)
        copies.close()
        engine.close()


STAGES = ["parallel.zero_stage=0", "train.precision=bf16", "parallel.zero_stage=2", "parallel.zero_stage=3"]


def assert_same_files(folder):
    names = sorted(path.relative_to(folder / "direct") for path in folder.glob("direct/*/*"))
    assert names == sorted(path.relative_to(folder / "copied") for path in folder.glob("copied/*/*"))
    assert len({name.parent for name in names}) == len(STAGES)
    for name in names:
        torch.testing.assert_close(*(load_file(folder / way / name) for way in ("direct", "copied")), rtol=0, atol=0)


def test_a_copy_gives_the_files_that_safetensors_writes_at_once(text, tmp_path):
    """At ZeRO-0, rank 1 has none."""
    run_ranks(2, save_both_ways, text, tmp_path, STAGES)
    assert_same_files(tmp_path)


@pytest.mark.gpu
def test_a_copy_from_a_gpu_gives_the_files_that_safetensors_writes_at_once(text, tmp_path):
    save_both_ways(text, tmp_path, STAGES)
    assert_same_files(tmp_path)


def train_with_a_late_write(text, run, fault, *overrides):
    """Rank 1's write of step 2 lasts into step 4. With a fault, it fails in step 3 or training fails in step 4."""
    batches = Loader.batches
    has_failed, may_go_on = threading.Event(), threading.Event()

    def late_save(path, tensors):
        if "step_00000002" in str(path) and not may_go_on.is_set():
            if fault == "write":
                has_failed.set()
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            may_go_on.wait()
            time.sleep(0.2)
        return write_tensors(path, tensors)

    def batches_in_turn(self, step, position):
        if step == 3 and fault == "write":
            has_failed.wait()
        if step == 4:
            assert saved_steps(run) == []
            may_go_on.set()
            if fault == "training":
                raise ZeroDivisionError
        return batches(self, step, position)

    if os.environ["RANK"] == "1":
        writing.write_tensors, Loader.batches = late_save, batches_in_turn
    return train(text, run, "train.steps=4", "checkpoint.every=0", "checkpoint.keep_every=2", *overrides)[1]


def train_without_spare_memory(text, run):
    with mock.patch.object(host_copies, "mmap") as pages:
        pages.mmap.side_effect = OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        return train(text, run, "train.steps=4", "checkpoint.every=1", "checkpoint.keep_last=4")[1]


@pytest.fixture(scope="module")
def in_the_foreground(text, tmp_path_factory):
    run = tmp_path_factory.mktemp("foreground")
    return run, run_ranks(2, train_without_spare_memory, text, run)[0]


def assert_same_checkpoint(run, other, step):
    assert find_damage(folder_of(run, step)) is None
    assert {*read_manifest(folder_of(run, step)).files} == {*read_manifest(folder_of(other, step)).files}
    torch.testing.assert_close(*(read_weights(folder_of(x, step)) for x in (run, other)), rtol=0, atol=0)


def test_a_host_without_the_memory_warns_once_and_saves_all_the_same(in_the_foreground):
    run, said = in_the_foreground
    assert said.count("checkpoint.background=false") == 1
    assert saved_steps(run) == [1, 2, 3, 4]


def test_a_failed_write_is_reported_at_the_next_step_and_loses_nothing(text, tmp_path, in_the_foreground):
    said = run_ranks(2, train_with_a_late_write, text, tmp_path, "write")[0]
    assert "Saving step 2 failed on rank 1" in said
    assert "has now succeeded" in said
    assert column(tmp_path, "save_failed")[:3] == [None, None, 2]
    assert [seconds is not None for seconds in column(tmp_path, "save_stall_seconds")] == [False, False, True, False]
    for step in (2, 4):
        assert_same_checkpoint(tmp_path, in_the_foreground[0], step)


def test_an_error_on_one_rank_waits_for_the_write(text, tmp_path, in_the_foreground):
    """Step 3 has by then asked for pruning, which must leave the unfinished folder alone."""
    with pytest.raises(ZeroDivisionError):
        run_ranks(2, train_with_a_late_write, text, tmp_path, "training")
    assert_same_checkpoint(tmp_path, in_the_foreground[0], 2)
