"""Two NCCL ranks train as one does. On a machine with one card they share it, and talk over loopback sockets.

A process on a GPU is slow to start, so each trains all the cases in turn.
"""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from ranks import reserved_port
from runs import column, small_config

from tnl.training import loop
from tnl.training.step import graph

pytestmark = pytest.mark.gpu
COMMON = [
    "model.hidden_size=256", "model.intermediate_size=704", "model.lrpe_layers=[]", "train.seq_len=256",
    "train.micro_batch_size=2", "train.steps=9", "optimizer.lr=0.002", "train.compile=false", "train.cuda_graph=false",
    "train.precision=bf16",
]  # fmt: skip
CASES = {
    "ZeRO-1": "",
    "ZeRO-1, sent in fp32": "parallel.gradient_precision=fp32",
    "ZeRO-1, compiled": "train.compile=true",
    "ZeRO-1, graph": "train.cuda_graph=true",
    "ZeRO-1, graph that one rank records again": "train.cuda_graph=true",
    "ZeRO-1, FP8, Muon, graph": "train.precision=fp8 optimizer.kind=muon train.cuda_graph=true",
    "ZeRO-1, shared sequences": "parallel.sequence=2",
    "ZeRO-2, Muon": "parallel.zero_stage=2 optimizer.kind=muon",
    "ZeRO-3, compiled, Muon": "parallel.zero_stage=3 train.compile=true optimizer.kind=muon",
    "ZeRO-3, FP8, shared sequences": "parallel.zero_stage=3 train.precision=fp8 parallel.sequence=2",
    "ZeRO-3, two copies": "parallel.zero_stage=3 parallel.shard_ranks=1",
    "ZeRO-1, FP8, Muon, experts": "train.precision=fp8 optimizer.kind=muon model.experts=4 parallel.experts=2",
    "ZeRO-3, experts": "parallel.zero_stage=3 model.experts=4 parallel.experts=2 parallel.sequence=2",
}


def train_all(text, folder, last_step):
    """Run by each rank."""
    alone = ["parallel.sequence=1", "parallel.experts=1"] if os.environ["WORLD_SIZE"] == "1" else []
    for number, (case, settings) in enumerate(CASES.items()):
        overrides = [*COMMON, *settings.split(), *alone, f"run.stop_at_step={last_step}"]
        never_fits = "again" in case and os.environ["RANK"] == "1"
        with mock.patch.object(graph, "_fits", (lambda *_: False) if never_fits else graph._fits):
            loop.train(small_config(text, Path(folder, str(number)), *overrides))


def launch(ranks, *arguments):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": reserved_port(), "WORLD_SIZE": ranks}
    shared["PYTHONPATH"] = os.pathsep.join(sys.path)
    processes = []
    for rank in range(ranks):
        own = {"RANK": rank, "LOCAL_RANK": rank}
        if torch.cuda.device_count() < ranks:  # NCCL refuses two ranks on one card of one host
            own |= {"LOCAL_RANK": 0, "NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
        environment = os.environ | {name: str(value) for name, value in (shared | own).items()}
        processes.append(subprocess.Popen([sys.executable, __file__, *map(str, arguments)], env=environment))
    try:
        assert [process.wait(timeout=500) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def runs(text, tmp_path_factory):
    """Every case on one rank, and moved from two ranks to one and back."""
    folder = tmp_path_factory.mktemp("runs")
    launch(1, text, folder / "alone", 9)
    for ranks, last_step in ((2, 4), (1, 6), (2, 9)):
        launch(ranks, text, folder / "moved", last_step)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_and_their_resumes_follow_one_ranks_curve(runs, case):
    moved, alone = (runs / name / str(list(CASES).index(case)) for name in ("moved", "alone"))
    rounding = 0.05 if "fp8" in CASES[case] else 0.02
    assert column(moved, "loss") == pytest.approx(column(alone, "loss"), rel=rounding / 4)
    assert column(moved, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=rounding)


if __name__ == "__main__":
    train_all(*sys.argv[1:])
