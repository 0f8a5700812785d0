"""Real ranks that are stopped, hang, die or are only slow. No launcher is there to end any of them."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import slow
from ranks import Ranks, reserved_port, run_ranks
from runs import SMALL, column, train

from tnl.artifacts.checkpoint.folder import saved_steps
from tnl.training.feeding.loader import Loader
from tnl.training.saving import writing
from tnl.training.step.engine import Engine
from tnl.training.watchdog.watch import Watchdog
from tnl.training.world import World

TIMEOUT = 3.0  # seconds
SETTINGS = [f"parallel.timeout_minutes={TIMEOUT / 60}", "checkpoint.every=2", "validation.every=0"]
FAULTS = {
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: time.sleep(600),
    "freeze": lambda: ctypes.PyDLL(None).sleep(600),  # holds the interpreter's lock, so that no thread runs
    "raise": lambda: 1 / 0,
}


def keep_errors_in(folder):
    os.dup2(os.open(folder / f"said-{os.environ['RANK']}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ["TNL_LOST_RANK_FILE"] = str(folder / "lost")


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: (action(*args, **options), original(*args, **options))[1])


def train_with_a_fault(text, folder, rank, place, fault):
    """The fault comes in step 4, or in its save."""
    keep_errors_in(folder)
    step = [0]

    def begin_step(_, number, position):
        while number == 4 and not saved_steps(folder / "run"):  # Step 2 is written in the background.
            time.sleep(0.01)
        step[0] = number

    def strike(*_, **__):
        if step[0] >= 4 and os.environ["RANK"] == str(rank):
            (folder / "struck").write_text(str(time.time()))
            FAULTS[fault]()

    def strike_in_backward(engine, *_, **__):
        if step[0] == 4:
            next(engine.model.model.layers[1].parameters()).register_hook(strike)

    if place == "between steps":
        before(Loader, "batches", strike)
    elif place == "backward":
        before(Engine, "step", strike_in_backward)
    elif place == "snapshot":
        before(torch.nn.Module, "state_dict", strike)
    else:
        before(writing, "write_tensors", lambda path, *_: "step_00000004" in str(path) and strike())
    before(Loader, "batches", begin_step)
    train(text, folder / "run", *SETTINGS, "train.steps=1000")


def seconds_to_the_end(ranks, folder):
    deadline = time.monotonic() + 120
    while ranks.running() and time.monotonic() < deadline:
        time.sleep(0.01)
    ended = time.time()
    ranks.kill()
    return ended - float((folder / "struck").read_text())


@pytest.mark.parametrize(
    ("rank", "place", "fault", "activity", "cause"),
    [
        (1, "between steps", "stop", "step 4", "was stopped by a signal"),
        slow(0, "backward", "stop", "step 4", "was stopped by a signal"),
        (1, "snapshot", "stop", "the save of step 4", "was stopped by a signal"),
        slow(0, "write", "stop", "step [456]", "was stopped by a signal"),
        (1, "backward", "hang", "step 4", "kept the others waiting, at test_watch.py"),
        (0, "between steps", "freeze", "step 4", "froze"),
        (1, "write", "kill", "step [456]", "died"),
    ],
)
@pytest.mark.sampled(3)
def test_a_lost_rank_ends_all_in_time_and_is_named(text, tmp_path, rank, place, fault, activity, cause):
    ranks = Ranks(2, train_with_a_fault, text, tmp_path, rank, place, fault)
    assert seconds_to_the_end(ranks, tmp_path) < TIMEOUT
    assert [process.exitcode for process in ranks.processes] == [-signal.SIGKILL] * 2
    said = (tmp_path / f"said-{1 - rank}").read_text()
    assert re.search(rf"Error: The run ended in (the save of )?{activity}: rank {rank} on \S+ {cause}", said), said
    assert "Traceback" not in said
    assert (tmp_path / "lost").exists()
    assert saved_steps(tmp_path / "run") == [2]


def test_an_error_on_one_rank_is_no_reason_to_try_again(text, tmp_path):
    ranks = Ranks(2, train_with_a_fault, text, tmp_path, 0, "between steps", "raise")
    assert seconds_to_the_end(ranks, tmp_path) < TIMEOUT
    with pytest.raises(ZeroDivisionError):
        ranks.results()
    assert re.search(r"ended in step 4: rank 0 on \S+ failed", (tmp_path / "said-1").read_text())
    assert not (tmp_path / "lost").exists()


def start_on_the_gpu(rank, port, *words):
    """Two NCCL ranks can share a card if each claims another host."""
    place = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    network = {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    command = [sys.executable, Path(__file__).parents[3] / "train.py", *SMALL, *words]
    environment = os.environ | place | network
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


@pytest.mark.gpu
def test_a_rank_that_waits_in_nccl_for_a_stopped_one_ends_in_time(text, tmp_path):
    port = str(reserved_port())
    words = [f"data.path={text}", f"run.dir={tmp_path}", "train.steps=100000", "train.compile=false"]
    words += ["checkpoint.every=5", "parallel.timeout_minutes=0.5"]
    stopped, waiting = (start_on_the_gpu(rank, port, *words) for rank in range(2))
    try:
        while len(saved_steps(tmp_path)) < 2:
            assert stopped.poll() is None, stopped.stderr.read()
            time.sleep(0.05)
        stopped.send_signal(signal.SIGSTOP)
        said = waiting.communicate(timeout=30)[1]
        assert stopped.wait(timeout=1) == -signal.SIGKILL
    finally:
        stopped.kill()
        waiting.kill()
    assert re.search(r"step \d+: rank 0 on \S+ was stopped", said), said
    assert column(tmp_path, "slowest_rank_lag")[-1] >= 0


def work_slowly(timeout):
    """Each kind of healthy work takes rank 1 longer than the timeout. Last, all ranks compute for that long."""
    world = World.find()
    world.connect(timeout_minutes=2)
    longer = 1.2 * timeout

    def compute(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(0.001)
            time.sleep(0.001)

    def slow_compiler(graph, _):
        time.sleep(longer * world.rank)
        return graph

    with Watchdog(world, timeout / 60) as watchdog:
        world.connect(timeout / 60)
        with watchdog.during("its start", allow_slow=True):
            compute(longer * world.rank)
            world.on_all(lambda: None)
            torch.compile(torch.sin, backend=slow_compiler)(torch.ones(1))
            world.on_all(lambda: None)
            world.on_all(lambda: time.sleep(longer * world.rank))  # as a disk does
        with watchdog.during("step 2"):
            compute(longer)
            return world.sum(torch.ones(1)).item()


@pytest.mark.slow
def test_slow_and_healthy_work_may_outlast_the_timeout():
    assert run_ranks(2, work_slowly, 1.5) == [2, 2]


def train_behind_a_firewall(text, run):
    with mock.patch.object(socket, "create_connection", side_effect=ConnectionRefusedError("refused")):
        return train(text, run, "train.steps=1")[1]


def test_a_run_whose_monitors_cannot_meet_says_so_and_trains(text, tmp_path):
    assert "The watchdog is off" in run_ranks(2, train_behind_a_firewall, text, tmp_path)[0]
    assert column(tmp_path, "step") == [1]
