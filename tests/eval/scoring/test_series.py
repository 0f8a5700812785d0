"""Scores while a run trains, and of all the weights that it kept."""

import json

import pytest
import torch
from exports import load_remote
from ranks import run_ranks
from runs import SMALL, column, commands, write_text

from tnl.artifacts.checkpoint.reading import find_checkpoint, read_weights
from tnl.scripts import eval as eval_verb
from tnl.training.huggingface.export import export

pytest.importorskip("lm_eval")
SCORING = ["validation.sets.other=other.jsonl", "validation.sets.same=held.jsonl", "validation.every=4"]
SCORING += ["validation.tasks=[quiz.jsonl]", "validation.tasks_every=4"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, text):
    """Two runs at ZeRO-3 on two ranks, of which `scored` scores as it goes."""
    folder = tmp_path_factory.mktemp("series")
    write_text(folder / "held.jsonl", seed=1, documents=5)
    (folder / "other.jsonl").write_text(json.dumps({"text": "0123456789" * 9}))
    words = ["state", "decay", "chunk", "xqzw", "jjjjj", "head"]
    quiz = [{"query": f"{a}?", "choices": [a, b], "gold": 0} for a in words for b in words if a < b]
    quiz.append({"query": "state " * 400, "choices": ["state", "xqzw"], "gold": 0})  # which is scored in chunks
    (folder / "quiz.jsonl").write_text("".join(json.dumps(item) + "\n" for item in quiz))
    both = [*SMALL, f"data.path={text}", "data.validation_path=held.jsonl", "train.steps=8", "parallel.zero_stage=3"]
    keeping = ["checkpoint.weights_every=4", "checkpoint.keep_steps=[2]", "checkpoint.keep_last=1"]
    run_ranks(2, commands, folder, [*both, *keeping, *SCORING, "run.dir=scored"], [*both, "run.dir=plain"])
    return folder


@pytest.mark.slow
def test_scoring_leaves_the_run_as_it_is_and_names_each_set(folder):
    run = folder / "scored"
    assert column(run, "loss") == column(folder / "plain", "loss")
    assert column(run, "val_loss/same") == column(run, "val_loss")
    assert column(run, "val_loss/other")[7] > column(run, "val_loss")[7] + 1


@pytest.mark.slow
def test_every_kept_step_is_scored_as_it_was_in_training(folder, monkeypatch):
    monkeypatch.chdir(folder)
    kept = sorted(path.name for path in (folder / "scored/checkpoints").iterdir())
    assert kept == ["step_00000002", "step_00000008", "weights_00000004"]
    eval_verb.main(["model=scored", "step=all", "data=[held.jsonl]", "tasks=[quiz.jsonl]", "out=scores"])
    points = json.loads((folder / "scores/series.json").read_text())["points"]
    assert [(point["step"], point["tokens"]) for point in points] == [(2, 512), (4, 1024), (8, 2048)]
    losses = [point["scores"]["held.jsonl/loss"] for point in points]
    assert losses == sorted(set(losses), reverse=True)
    for metric in ("quiz_local/acc", "quiz_local/acc_norm"):
        logged = column(folder / "scored", f"task/{metric}")
        assert logged == [None] * 3 + [points[1]["scores"][metric]] + [None] * 3 + [points[2]["scores"][metric]]
    assert (folder / "scores/series.png").read_bytes().startswith(b"\x89PNG")


def test_an_export_of_several_steps_has_their_mean(folder, tmp_path):
    facts = export(folder / "scored", tmp_path / "mean", step=[8, 2, 4])
    assert (facts["averaged"], facts["loss"]) == ([2, 4, 8], None)
    each = [read_weights(find_checkpoint(folder / "scored", step)) for step in (2, 4, 8)]
    for name, weight in load_remote(tmp_path / "mean").named_parameters():
        torch.testing.assert_close(weight, sum(weights[name] for weights in each) / 3)
