"""`slurm.sh`, with mocks that give the signals, exit statuses and job states that Slurm 22.05 gave."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import slow
from ranks import run_ranks
from runs import SMALL

from tnl.scripts import train

SCRIPT = Path(__file__).parents[2] / "scripts" / "slurm.sh"
RUNNING = "JobState=RUNNING Reason=None PreemptTime=None"
IN_GRACE_TIME = "JobState=RUNNING Reason=None PreemptTime=2026-12-25T20:38:53"
CANCELLED = "JobState=COMPLETING Reason=None PreemptTime=None"
OUT_OF_TIME = "JobState=COMPLETING Reason=TimeLimit PreemptTime=None"

SCONTROL = """
case "$1 $2" in
    "show hostnames") printf "127.0.0.1\\nother\\n" ;;
    "show job") echo "JobId=$3 $JOB" ;;
    *) echo "$@" ;;
esac
"""
SRUN = 'shift; SCRIPT_PID=$PPID SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_NTASKS=16 "$@"'
# What the mock of `tnl` can do.
SAVE = 'mkdir -p "$(dirname "$TNL_STOPPED_FILE")"; touch "$TNL_STOPPED_FILE"'
LOSE_A_RANK = 'mkdir -p run; touch "$TNL_LOST_RANK_FILE"; kill -KILL $$'
END_THE_JOB = "kill -TERM $SCRIPT_PID"
DIE_OF_USR1 = "kill -USR1 $$"
DIE_OF_TERM = "kill -TERM $$"


@pytest.fixture
def submit(tmp_path):
    """Runs the script as job 7, in the given state, with a shell command in the place of `tnl`."""
    programs = tmp_path / "bin"
    programs.mkdir()

    def run(tnl, job=RUNNING, words=("run",), **variables):
        for name, body in {"scontrol": SCONTROL, "srun": SRUN, "tnl": tnl}.items():
            (programs / name).write_text(f"#!/bin/sh\n{body}\n")
            (programs / name).chmod(0o755)
        environment = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": tmp_path / "home", "TMPDIR": "/local"}
        environment |= {"SLURM_JOB_NODELIST": "nodes", "SLURM_JOB_ID": "7", "JOB": job, **variables}
        return subprocess.run([SCRIPT, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_each_rank_learns_its_place(submit):
    result = submit('echo "$1 $3 $MASTER_ADDR $RANK $LOCAL_RANK $WORLD_SIZE $TRITON_CACHE_DIR"', words=["run", "a=b"])
    assert result.stdout.startswith("train a=b 127.0.0.1 9 1 16 /local/")


COMES_BACK = {
    "warning of the time limit": (SAVE, RUNNING),
    "warning to the script too": (f"kill -USR1 $SCRIPT_PID; {SAVE}", RUNNING),
    "warning before step 1": (DIE_OF_USR1, RUNNING),
    "time limit": (f"{END_THE_JOB}; {SAVE}", OUT_OF_TIME),
    "time limit before step 1": (f"{END_THE_JOB}; {DIE_OF_TERM}", OUT_OF_TIME),
    "preemption": (SAVE, IN_GRACE_TIME),
    "preemption before step 1": (DIE_OF_TERM, IN_GRACE_TIME),
}


@pytest.mark.parametrize(("tnl", "job"), COMES_BACK.values(), ids=COMES_BACK)
def test_an_interrupted_job_is_requeued(submit, tnl, job):
    assert submit(tnl, job).stdout == "requeue 7\n"


ENDS = {
    "nothing left to do": ("true", RUNNING, 0),
    "last step at the time limit": (END_THE_JOB, OUT_OF_TIME, 0),
    "scancel": (f"{END_THE_JOB}; {SAVE}", CANCELLED, 0),
    "scancel whose signal to the script is late": (SAVE, CANCELLED, 0),
    "scancel with no answer from Slurm": (f"{END_THE_JOB}; {SAVE}", "", 0),
    "scancel before step 1": (f"{END_THE_JOB}; {DIE_OF_TERM}", CANCELLED, 143),
    "error": ("exit 1", RUNNING, 1),
    "error on another rank": (DIE_OF_TERM, RUNNING, 143),
    "a kill that no watchdog saw": ("kill -KILL $$", RUNNING, 137),
    "scancel of a job that hangs": (f"{END_THE_JOB}; {LOSE_A_RANK}", CANCELLED, 137),
}


@pytest.mark.parametrize(("tnl", "job", "status"), ENDS.values(), ids=ENDS)
def test_any_other_job_ends_and_leaves_no_file(submit, tmp_path, tnl, job, status):
    result = submit(tnl, job)
    assert (result.stdout, result.returncode) == ("", status)
    assert not list(tmp_path.glob("run/.*"))


def test_a_job_that_never_reaches_a_step_ends_at_its_third_try_in_a_row(submit):
    for tnl in (DIE_OF_USR1, DIE_OF_USR1, SAVE, DIE_OF_USR1, DIE_OF_USR1):
        assert submit(tnl).stdout == "requeue 7\n"
    result = submit(DIE_OF_USR1)
    assert (result.stdout, result.returncode) == ("", 138)
    assert "--time" in result.stderr


def test_a_job_that_loses_a_rank_is_requeued_three_times_in_a_row(submit, tmp_path):
    for tnl in (LOSE_A_RANK, SAVE, LOSE_A_RANK, DIE_OF_USR1, LOSE_A_RANK, LOSE_A_RANK):
        assert submit(tnl).stdout == "requeue 7\n"
    result = submit(LOSE_A_RANK)
    assert (result.stdout, result.returncode) == ("", 137)
    assert "--exclude" in result.stderr
    assert not list(tmp_path.glob("run/.*"))


@pytest.mark.parametrize(("most", "status"), [("0", 137), ("many", 2)])
def test_the_number_of_requeues_can_be_set(submit, most, status):
    result = submit(LOSE_A_RANK, TNL_MOST_REQUEUES=most)
    assert (result.stdout, result.returncode) == ("", status)
    assert "TNL_MOST_REQUEUES" in result.stderr


@pytest.mark.parametrize("words", [[], ["--help"], ["experiment=tnl_3b"]])
def test_a_command_without_a_run_folder_is_refused(submit, words):
    result = submit("echo started", words=words)
    assert (result.stdout, result.returncode) == ("", 2)
    assert "usage" in result.stderr


def folders_of_the_runs(words):
    """Reads the words as `tnl train` does, and trains nothing."""
    with mock.patch("tnl.training.loop.train", return_value=None) as start:
        train.main(words)
    return [call.args[0].run.dir for call in start.call_args_list]


@pytest.mark.parametrize(
    "name", ["null", slow("007"), "'it's'", slow('a "b", (c) *'), "${x} $(id) `id`", "\\${x}\\'a\\b\\", "bücher\nlr=1 "]
)
@pytest.mark.sampled(3)
def test_the_run_folder_reaches_the_run_as_it_was_typed(submit, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tnl"])
    words = submit("printf '%s\\0' \"$@\"", words=[name]).stdout.split("\0")[1:-1]
    assert folders_of_the_runs(words) == [str(tmp_path / name)]
    assert folders_of_the_runs([*words, "--multirun", "run.seed=1,2"]) == [
        str(tmp_path / name / f"run.seed={seed}") for seed in (1, 2)
    ]


def test_a_quoted_tilde_is_the_home_folder(submit, tmp_path):
    assert submit('echo "$TNL_STOPPED_FILE"', words=["~/run"]).stdout == f"{tmp_path}/home/run/.stopped-7\n"


def commands_that_announce_a_stop(folder, text, commands):
    os.chdir(folder)
    for number, command in enumerate(commands):
        os.environ["TNL_STOPPED_FILE"] = f"stopped-{number}"
        try:
            train.main([*SMALL, f"data.path={text}", f"run.dir={number}", "train.steps=2", *command.split()])
        except SystemExit as ending:
            assert not ending.code, ending.code
    return [command for number, command in enumerate(commands) if Path(f"stopped-{number}").exists()]


def test_only_a_run_that_saved_and_has_steps_left_announces_a_stop(tmp_path, text):
    stopping = ["run.max_hours=1e-9", "run.max_hours=1e-9 run.seed=1,2 --multirun"]
    ending = ["run.dry=true", "--help", "--cfg job", "run.stop_at_step=1"]
    ending.append("run.max_hours=1e-9 checkpoint.enabled=false")
    assert run_ranks(1, commands_that_announce_a_stop, tmp_path, text, stopping + ending) == [stopping]
