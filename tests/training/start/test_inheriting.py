"""A run folder knows its own run."""

import shutil
from pathlib import Path

import pytest
import yaml
from runs import SMALL, column, tnl_train

from tnl.artifacts.checkpoint.folder import saved_steps

STORED = Path(__file__).parents[2] / "stored"
SETTINGS = [*SMALL, "model=llama_tiny", "optimizer=muon", "run.name=mine", "run.seed=3", "data.path=text.jsonl"]


@pytest.fixture(scope="module")
def home(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    shutil.copy(text, folder)
    tnl_train(folder, *SETTINGS, "run.dir=whole")
    tnl_train(folder, *SETTINGS, "run.dir=stopped", "run.stop_at_step=4", "checkpoint.keep_every=2")
    return folder


@pytest.fixture
def run(home, tmp_path):
    return shutil.copytree(home / "stopped", tmp_path / "run")


def stored(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_the_folder_alone_resumes_its_run_from_anywhere(home, run):
    said = tnl_train(run.parent, "run.dir=run")
    assert "Resumed from step 4" in said
    assert "Warning" not in said
    assert "optimizer.kind=muon" in said
    assert column(run, "loss") == column(home / "whole", "loss")
    assert saved_steps(run) == [2, 4, 6, 8, 10]
    assert stored(run)["run"]["name"] == "mine"


def test_overrides_apply_on_top_even_at_their_default_values(home, run):
    said = tnl_train(home, f"run.dir={run}", "train.steps=6", "checkpoint.keep_every=0", "schedule={warmup_steps:20}")
    assert "train.steps was 10 and is now 6" in said
    config = stored(run)
    assert (config["checkpoint"]["keep_every"], config["schedule"]["warmup_steps"]) == (0, 20)
    assert (config["optimizer"]["lr"], config["train"]["seq_len"]) == (0.01, 32)


@pytest.mark.parametrize(
    ("word", "message"),
    [("model=tnl_tiny", "model.mixers was"), ("optimizer=adamw", "kind was muon"), ("run.seed=0", "seed was 3")],
)
def test_a_command_that_names_another_run_is_still_refused(home, run, word, message):
    said = tnl_train(home, f"run.dir={run}", word)
    assert "holds another run" in said
    assert message in said


def test_what_was_chosen_for_the_hardware_or_set_for_its_ranks_is_chosen_again(home, tmp_path):
    words = [*SMALL, "data.path=text.jsonl", "parallel.sequence=2", "train.micro_batch_size=2", "run.stop_at_step=2"]
    tnl_train(home, f"run.dir={tmp_path}", *words, ranks=2)
    assert "At step 10 of 10" in tnl_train(home, f"run.dir={tmp_path}")
    assert stored(tmp_path)["train"]["micro_batch_size"] == 8


def test_a_run_that_saved_nothing_starts_again_with_its_settings(home, run):
    shutil.rmtree(run / "checkpoints")
    tnl_train(home, f"run.dir={run}", "checkpoint.keep_last=3")
    assert column(run, "loss") == column(home / "whole", "loss")


def test_a_moved_source_keeps_its_place_in_the_mixture(home, text, tmp_path):
    sources = ["data.sources.a.path=text.jsonl", "data.sources.b.path=text.jsonl", "data.sources.b.weight=3"]
    tnl_train(home, *SMALL, *sources, f"run.dir={tmp_path}", "run.stop_at_step=1")
    said = tnl_train(home, f"run.dir={tmp_path}", f"data.sources.b.path={text}", "run.stop_at_step=2")
    assert "Resumed from step 1" in said


def test_a_checkpoint_of_a_release_that_stored_only_the_resolved_config_lends_that(tmp_path):
    run = shutil.copytree(STORED / "version_2/run", tmp_path / "run")
    said = tnl_train(tmp_path, f"run.dir={run}", "run.dry=true", f"data.path={STORED / 'version_1/corpus'}")
    assert "by Muon" in said


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("config.yaml", b"{\xff"),
        ("tokenizer/tokenizer.json", b""),
        ("metrics.jsonl", b'[]\n{"step": "one"}\n{"step": 1}\n\xff\x00\n'),
    ],
)
def test_a_damaged_file_beside_the_checkpoints_stops_no_resume(home, run, name, damage):
    path = run / name
    path.write_bytes(damage + (path.read_bytes() if name == "metrics.jsonl" else b""))
    tnl_train(home, f"run.dir={run}")
    assert column(run, "loss") == column(home / "whole", "loss")
    assert (run / "tokenizer/tokenizer.json").read_bytes() == (home / "whole/tokenizer/tokenizer.json").read_bytes()
