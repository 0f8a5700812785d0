"""A run's folder says what each start ran on, and its metrics count parameters and FLOPs across the starts."""

import json
import subprocess

import pytest
import torch
from runs import SMALL, column, tnl_train

from tnl.common.commit import code_commit
from tnl.configs.load import compose
from tnl.training.planning.memory import meta_model
from tnl.training.reporting.compute import ComputeCounter


def test_each_start_that_trains_is_recorded_and_the_flops_continue(text, tmp_path):
    tnl_train(tmp_path, *SMALL, f"data.path={text}", "train.steps=4", "run.stop_at_step=2", "run.dir=run")
    tnl_train(tmp_path, "run.dir=run", ranks=2)
    tnl_train(tmp_path, "run.dir=run")
    first, second = map(json.loads, (tmp_path / "run/starts.jsonl").read_text().splitlines())
    assert (first["step"], second["step"]) == (0, 2)
    assert [[kind["ranks"] for kind in start["hardware"]] for start in (first, second)] == [[1], [2]]
    assert (first["commit"], first["versions"]["torch"]) == (code_commit(), torch.__version__)

    model = meta_model(compose([*SMALL, "model.vocab_size=384"]).model)
    assert column(tmp_path / "run", "parameters") == [model.num_parameters()] * 4
    expected = [256 * step * model.flops_per_token(context=0) for step in (1, 2, 3, 4)]
    assert column(tmp_path / "run", "flops") == pytest.approx(expected)


def test_tokens_that_the_metrics_do_not_cover_cost_as_much_as_the_next_ones():
    model = compose(["model.vocab_size=384", "model.experts=4"]).model
    metrics = ComputeCounter(model, [{"tokens": 10, "flops": 70.0}, {"tokens": 20}]).count(30, flops_per_token=2)
    assert metrics["flops"] == 110 and metrics["active_parameters"] < metrics["parameters"]
    assert ComputeCounter(model, []).count(30, flops_per_token=2)["flops"] == 60


def test_the_commit_is_that_of_tnls_own_checkout(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    (tmp_path / "installed").mkdir()
    (tmp_path / "code.py").write_text("1")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add"], ["tag", "-am", "Release", "v1"]):
        git(*words)
    assert code_commit.__wrapped__(tmp_path) == git("rev-parse", "HEAD")
    (tmp_path / "code.py").write_text("22")
    assert code_commit.__wrapped__(tmp_path) == git("rev-parse", "HEAD") + "-dirty"
    assert code_commit.__wrapped__(tmp_path / "installed") is None
