"""`train.py` as users start it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from ranks import CPU_ONLY, reserved_port, run_ranks
from runs import SMALL, column

from tnl.scripts import cli

ROOT = Path(__file__).parents[2]
TRAIN = ROOT / "train.py"
LATE_RANK = """
import os, time
if os.environ.get("RANK") == "1":
    time.sleep(2)
"""


def launch_without_triton(folder, site, *command):
    (site / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    environment = os.environ | CPU_ONLY | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    result = subprocess.run([sys.executable, *command], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_plain_python_without_triton_learns_the_standard_library_and_reports_it(tmp_path, tmp_path_factory):
    short = ["train.steps=30", "train.seq_len=64", "validation.tokens=2048"]
    site = tmp_path_factory.mktemp("site")
    result = launch_without_triton(tmp_path, site, TRAIN, *short, "train.profile=true", "train.diagnostics_every=20")
    [run] = (tmp_path / "runs").iterdir()
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert {"config.yaml", "checkpoints", "metrics.jsonl", "trace.json.gz"} <= {path.name for path in run.iterdir()}
    assert len(list(run.glob("wandb/offline-run-*"))) == 1
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert set(last) - {"seconds"} == {
        "step",
        "loss",
        "lr",
        "grad_norm",
        "tokens",
        "parameters",
        "flops",
        "tgs",
        "mfu",
        "peak_memory_gib",
        "val_loss",
    }
    assert last["seconds"] * last["tgs"] == pytest.approx(8 * 64)
    assert (last["step"], last["tokens"]) == (30, 30 * 8 * 64)
    assert last["val_loss"] < column(run, "loss")[0] - 2
    assert "Lightning Attention-2 (PyTorch)" in result.stderr
    assert "deprecated" not in result.stderr
    assert all(word in result.stdout for word in ("step 30/30", "TGS", "left", "val_loss"))


def documented_command(launcher):
    """The words before `train.py` with which the docs make a launcher save on a signal."""
    section = (ROOT / "docs/guides/clusters.md").read_text().partition("### Saving on a signal")[2]
    [line] = [line for line in section.split("```")[1].splitlines() if launcher in line]
    return line.removesuffix(" train.py").split()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "two_ranks", "send", "status"),
    [
        ("torchrun", "--nproc_per_node=2", os.kill, 1),
        ("deepspeed", "--hostfile=hostfile --include=localhost:0,1 --no_ssh --node_rank=0", os.killpg, 0),
    ],
    ids=["torchrun", "deepspeed"],
)
def test_a_launchers_ranks_share_a_folder_and_save_on_sigusr1(tmp_path, text, launcher, two_ranks, send, status):
    if launcher == "deepspeed" and torch.cuda.device_count() == 1:
        pytest.skip("it shows its ranks the GPUs, and one is too few")
    address = ["--master_addr=127.0.0.1", f"--master_port={reserved_port()}"]
    (tmp_path / "hostfile").write_text("localhost slots=2\n")
    (tmp_path / "sitecustomize.py").write_text(LATE_RANK)
    paths = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
    }
    command = [*documented_command(launcher), *two_ranks.split(), *address, TRAIN]
    words = [*SMALL, f"data.path={text}", "train.steps=5000", "checkpoint.every=0"]
    with subprocess.Popen(
        [*command, *words],
        cwd=tmp_path,
        env=os.environ | CPU_ONLY | paths,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        while not any(path.stat().st_size for path in tmp_path.glob("runs/*/metrics.jsonl")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        send(process.pid, signal.SIGUSR1)
        said = process.stderr.read()
    [run] = (tmp_path / "runs").iterdir()
    steps = column(run, "step")
    assert process.returncode == status, said
    assert "2 x CPU" in said
    assert f"Stopped by SIGUSR1 after step {steps[-1]}" in said
    assert steps == list(range(1, len(steps) + 1))
    assert len(list(run.glob(f"checkpoints/step_{steps[-1]:08}/optimizer-*.safetensors"))) == 2


def sweep(folder, *words):
    os.chdir(folder)
    sys.argv = ["tnl", "train", "--multirun", *(word for word in SMALL if "lr=" not in word), "train.steps=2", *words]
    try:
        cli.main()
    except SystemExit as ending:
        return ending.code


def test_a_sweep_goes_on_past_a_job_that_diverges_and_names_it_at_the_end(tmp_path, text):
    [ending] = run_ranks(
        1, sweep, tmp_path, f"data.path={text}", "run.dir=x", "train.steps=9", "optimizer.lr=1e30,0.01"
    )
    assert "These jobs diverged" in ending
    assert [path.parent.name for path in tmp_path.glob("x/*/finished")] == ["optimizer.lr=0.01"]


def test_an_experiments_sweep_takes_more_seeds_in_folders_of_the_same_form(tmp_path, text):
    words = [tmp_path, "experiment=lightning_50m", f"data.path={text}", "data.tokenizer=bytes"]
    run_ranks(1, sweep, *words)
    run_ranks(1, sweep, *words, "model.linear_kernel=lightning2", "run.seed=1")
    runs = sorted((tmp_path / "runs" / "lightning_50m").iterdir())
    assert [run.name.split(",", 2)[2] for run in runs] == [
        f"run.seed={seed},model.linear_kernel=lightning{kernel}" for seed, kernel in ((0, 1), (0, 2), (1, 2))
    ]
    assert column(runs[0], "loss") == pytest.approx(column(runs[1], "loss"), abs=1e-5)
    assert column(runs[1], "loss") != column(runs[2], "loss")


def test_each_job_of_a_sweep_has_its_own_folder_and_a_stop_ends_the_sweep(tmp_path, text, monkeypatch):
    monkeypatch.setenv("TNL_SWEEP_FINISHED", str(tmp_path / "done"))
    words = [tmp_path, f"data.path={text}", "run.dir=my sweep", "optimizer.lr=0.01,0.02"]
    run_ranks(1, sweep, *words, "run.max_hours=1e-9")
    assert [path.name for path in (tmp_path / "my sweep").iterdir()] == ["optimizer.lr=0.01"]
    assert not (tmp_path / "done").exists()
    run_ranks(1, sweep, *words)
    assert (tmp_path / "done").exists()
    for lr in (0.01, 0.02):
        assert column(tmp_path / "my sweep" / f"optimizer.lr={lr}", "lr") == [lr / 2, lr]
