"""Signals, kills, full disks and bad steps, on real processes."""

import errno
import os
import random
import resource
import signal
import time
from contextlib import closing
from unittest import mock

import pytest
import torch
from helpers import slow
from ranks import Ranks, run_ranks
from runs import column, same_weights, small_config, train

from tnl.artifacts.checkpoint import folder as checkpoint_files
from tnl.artifacts.checkpoint.tensors import write_tensors
from tnl.artifacts.run_files import read_metrics
from tnl.common.errors import RunError
from tnl.scripts.terminal.errors import plain_errors
from tnl.training import loop
from tnl.training.saving import writing
from tnl.training.saving.run_folder import RunFolder
from tnl.training.step import engine

KILLS = int(os.environ.get("TNL_TEST_KILLS", 4))


def wait_until(condition, ranks):
    deadline = time.monotonic() + 120
    while not condition():
        assert ranks.running(), ranks.results()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def logged(run):
    return len(read_metrics(run)) if (run / "metrics.jsonl").exists() else 0


@pytest.mark.parametrize("number", [signal.SIGTERM, slow(signal.SIGUSR1), signal.SIGINT])
def test_a_signal_to_one_rank_makes_both_save_and_exit(text, tmp_path, number):
    ranks = Ranks(2, train, text, tmp_path, "train.steps=100000", "checkpoint.every=0")
    wait_until(lambda: logged(tmp_path) >= 2, ranks)
    os.kill(ranks.processes[1].pid, number)
    (first, said), (second, _) = ranks.results()
    assert f"Stopped by {number.name} after step {logged(tmp_path)}" in said
    assert same_weights(first, second)
    assert checkpoint_files.saved_steps(tmp_path) == [logged(tmp_path)]
    assert not (tmp_path / "finished").exists()


def test_the_time_limit_saves_and_exits(text, tmp_path):
    said = run_ranks(2, train, text, tmp_path, "run.max_hours=1e-9")[0][1]
    assert "Stopped by run.max_hours after step 1" in said
    assert checkpoint_files.saved_steps(tmp_path) == [1]


def train_with_slow_writes(text, run, *overrides):
    """A write takes as long as a step or two, so that a kill can find training ahead of it."""
    writing.write_tensors = lambda *args: (write_tensors(*args), time.sleep(0.04))[0]
    return train(text, run, *overrides)


def is_in_a_background_write(run):
    """Whether a later step than an unfinished checkpoint's is logged, which no save in the foreground allows."""
    return any(int(path.name.removeprefix("step_")) < logged(run) for path in run.glob("checkpoints/.partial/step_*"))


def test_kills_at_random_moments_change_nothing(text, tmp_path):
    settings = [f"train.steps={8 * KILLS + 8}", "checkpoint.every=2", "validation.every=5"]
    whole, run, generator, in_a_write = tmp_path / "whole", tmp_path / "killed", random.Random(0), 0
    expected = run_ranks(2, train, text, whole, *settings, "checkpoint.background=false")[0][0]
    for kill in range(KILLS):
        ranks, seen = Ranks(2, train_with_slow_writes, text, run, *settings), logged(run)
        wait_until(lambda seen=seen: logged(run) > seen, ranks)
        if kill % 2:
            time.sleep(generator.uniform(0, 0.15))
        else:
            wait_until(lambda: is_in_a_background_write(run), ranks)
            time.sleep(generator.uniform(0, 0.01))
        ranks.kill()
        in_a_write += is_in_a_background_write(run)
    print(f"{in_a_write} of {KILLS} kills came inside a background write")
    assert in_a_write
    assert same_weights(run_ranks(2, train, text, run, *settings)[0][0], expected)
    for key in ("step", "loss", "val_loss"):
        assert column(run, key) == column(whole, key)


def train_with_a_full_disk(text, run, *overrides):
    def failing(path, tensors):
        if os.environ["RANK"] == "1" and "step_00000004" in str(path):
            write_tensors(path, {})
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_tensors(path, tensors)

    writing.write_tensors = failing
    train(text, run, "checkpoint.every=2", "checkpoint.keep_last=1", *overrides)


@pytest.mark.parametrize(("background", "last_step"), [(True, 6), (False, 4)])
@pytest.mark.sampled(2)
def test_a_save_that_keeps_failing_leaves_the_earlier_one_and_blocks_no_retry(text, tmp_path, background, last_step):
    with pytest.raises(RunError, match=r"Saving step 4 failed on rank 1, .* GiB free .* No space left"):
        run_ranks(2, train_with_a_full_disk, text, tmp_path, f"checkpoint.background={background}")
    assert logged(tmp_path) == last_step
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_00000002"]
    assert "Resumed from step 2" in run_ranks(2, train, text, tmp_path, "run.stop_at_step=4")[0][1]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step_00000002", "step_00000004"]


def train_with_bad_steps(text, run, factors, *overrides):
    """Multiplies the loss of some steps on the last rank."""
    step, accumulate = [0], engine.Engine.accumulate

    def scaled(self, batches, **options):
        step[0] += 1
        factor = factors.get(step[0], 1.0) if self.world.rank == self.world.size - 1 else 1.0
        if factor == "memory":
            raise torch.OutOfMemoryError
        with self.model.model.norm.register_forward_hook(lambda _, __, x: x * factor):
            return accumulate(self, batches, **options)

    engine.Engine.accumulate = scaled
    return train(text, run, *overrides)


def test_skipped_steps_and_spikes_are_logged_and_training_goes_on(text, tmp_path):
    said = run_ranks(
        2, train_with_bad_steps, text, tmp_path, {3: torch.inf, 20: -30.0}, "train.steps=22", "train.precision=bf16"
    )[0][1]
    assert [line["step"] for line in read_metrics(tmp_path) if line.get("skipped")] == [3]
    assert [line["step"] for line in read_metrics(tmp_path) if line.get("spike")] == [20]
    assert "Step 3 was skipped" in said
    assert "Loss spike at step 20" in said


def test_a_run_of_skipped_steps_stops_with_the_last_good_checkpoint(text, tmp_path):
    bad = dict.fromkeys(range(3, 11), torch.nan)
    with pytest.raises(RunError, match="5 steps in a row"):
        run_ranks(2, train_with_bad_steps, text, tmp_path, bad, "checkpoint.every=1", "checkpoint.keep_last=1")
    assert checkpoint_files.saved_steps(tmp_path) == [2]


def test_out_of_memory_names_the_settings_to_change(text, tmp_path):
    with pytest.raises(RunError, match=r"train.recompute=elementwise.*micro_batch_size below 8.*train.segment_len=16"):
        run_ranks(1, train_with_bad_steps, text, tmp_path, {1: "memory"})


def test_two_runs_cannot_share_a_folder(text, tmp_path):
    first = RunFolder(small_config(text, tmp_path).run)
    with pytest.raises(RunError, match="Another run is writing"):
        run_ranks(2, train, text, tmp_path)
    first.close()


def test_a_folder_of_other_files_is_not_overwritten(text, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(RunError, match="is no run folder"):
        RunFolder(small_config(text, tmp_path).run)


def test_a_full_disk_under_the_metrics_names_the_fix(text, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))))
    with closing(RunFolder(small_config(text, tmp_path).run)) as folder, pytest.raises(RunError, match="Make room"):
        folder.record({"step": 1}, durable=True)


def test_metrics_outlast_a_disk_that_is_full_for_a_while(text, tmp_path, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(RunFolder(small_config(text, tmp_path).run)) as folder:
        folder.record({"step": 1, "padding": "x" * 10**7}, durable=False)  # more than any other open file has
        resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "metrics.jsonl").stat().st_size + 5, limits[1]))
        try:
            folder.record({"step": 2}, durable=False)
            folder.record({"step": 3}, durable=False)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        folder.record({"step": 4}, durable=True)
    assert column(tmp_path, "step") == [1, 2, 3, 4]
    assert caplog.text.count("wait in memory") == 1


def test_an_interrupt_outside_the_loop_exits_without_a_traceback():
    with pytest.raises(SystemExit, match="130"), plain_errors():
        signal.default_int_handler(signal.SIGINT, None)


def test_a_corpus_of_one_short_document_trains_and_validates(tmp_path):
    (tmp_path / "note.txt").write_text("A short note.")
    run_ranks(1, train, tmp_path / "note.txt", tmp_path / "run")
    assert column(tmp_path / "run", "val_loss")[-1] > 0
    assert column(tmp_path / "run", "loss")[-1] < column(tmp_path / "run", "loss")[0] - 1


def train_with_a_slow_tokenizer(text, run):
    from tnl.data.tokenizer import Encoder

    encode, delays = Encoder.encode, iter([7])
    Encoder.encode = lambda self, texts: (time.sleep(next(delays, 0)), encode(self, texts))[1]
    os.environ["TNL_CACHE"] = str(run / "cache")
    return loop.train(small_config(text, run / "run", "train.steps=1", "parallel.timeout_minutes=0.1"))


@pytest.mark.slow
def test_tokenising_may_outlast_the_collective_timeout(text, tmp_path):
    run_ranks(2, train_with_a_slow_tokenizer, text, tmp_path)
    assert column(tmp_path / "run", "step") == [1]
