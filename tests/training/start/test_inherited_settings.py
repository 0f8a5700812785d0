"""A setting is applied or refused, and a run trains on the data that its command means."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from ranks import run_ranks
from runs import SMALL, column, commands, write_text

from tnl.configs.load import compose
from tnl.training import loop

STORED = Path(__file__).parents[2] / "stored"
WINDOWED = STORED / "version_2/export"  # it has a window
QUICK = ["train.seq_len=32", "train.steps=2", "validation.every=0", "wandb.mode=disabled"]
PARENT = [*SMALL, "validation.every=0", "checkpoint.every=2", "checkpoint.keep_last=9", "run.stop_at_step=2"]
MIXTURE = ["data.sources.a.path=a.jsonl", "data.sources.a.max_tokens=3000", "data.sources.b.path=b.jsonl"]
BRANCHES = {
    "joined": ["run.branch_from=mixed", "data.sources.c.path=c.jsonl"],
    "joined_to_a_path": ["run.branch_from=single", "data.sources.c.path=c.jsonl"],
    "removed": ["run.branch_from=mixed", "data.sources.c.path=c.jsonl", "data.sources.a=null"],
    "renamed": ["run.branch_from=mixed", "data.sources.x.path=b.jsonl"],
    "replaced": ["run.branch_from=mixed", "data.sources.a.path=c.jsonl"],
    "restated": ["run.branch_from=single", "data.path=a.jsonl"],
    "deleted": ["run.branch_from=mixed", "data.sources.c.path=c.jsonl", "~data.sources.a"],
    "emptied": ["run.branch_from=mixed", "data.sources.a=null", "data.sources.b=null"],
    "misspelt": ["run.branch_from=mixed", "data.sources.z=null"],
}
CLEARING = ["validation.sets={}", "validation.sets=null", "~validation.sets", "~validation.sets.c"]


def settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def run_project(folder):
    """Runs all commands in one process, and returns what each said, by name."""
    said = {}

    def run(name, *words, inside=folder):
        [said[name]] = commands(inside, [f"run.dir={name.partition(':')[0]}", *words])

    run("mixed", *PARENT, *MIXTURE)
    run("single", *PARENT, "model.norm=rms", "data.path=a.jsonl", "data.max_tokens=3000")
    for name, words in BRANCHES.items():
        run(name, *words, "run.stop_at_step=3")
    run("removed:again", *BRANCHES["removed"], "run.stop_at_step=4")

    run("killed", "run.branch_from=mixed", "optimizer.lr=0.02", "run.stop_at_step=3")
    shutil.rmtree(folder / "killed/checkpoints")
    shutil.copytree(folder / "killed", folder / "killed_too")
    run("mixed:on", "run.stop_at_step=6")
    run("killed:again", "run.branch_from=mixed", "optimizer.lr=0.02", "run.stop_at_step=3")
    run("killed_too:again", "data.sources.b.weight=2", "run.stop_at_step=3")

    (folder / "presets/experiment").mkdir(parents=True)
    (folder / "presets/experiment/mine.yaml").write_text("# @package _global_\ntrain: {steps: 200, seq_len: 256}\n")
    run("by_tokens", *PARENT[:4], *QUICK[2:], "data.path=a.jsonl", "train.tokens=2K", "train.seq_len=32")
    run("by_tokens:preset", "experiment=mine", "run.dry=true", "--config-dir=presets")
    run("single:experiment", "experiment=tnl_0.4b", "data.tokenizer=bytes", *SMALL, "run.dry=true")

    tuning = [*QUICK, "run.init_from=export", "data.path=a.jsonl", "run.stop_at_step=1"]
    run("tuned", *tuning)
    run("unwindowed", *tuning, "model.window=null", "model.rope_base=10000")
    run("unwindowed:again")
    run("other_width", *tuning, "model.hidden_size=128")
    run("other_family", *tuning, "model=tnl_tiny")
    run("tuned_on_nothing", *QUICK, "run.init_from=export")
    run("pretrained_on_nothing", "experiment=tnl_1b", "data.tokenizer=bytes", "run.dry=true")
    loop.train(compose([*tuning, "run.dir=from_python", "model.window=null"]))

    run("validated", "run.branch_from=single", "validation.sets.c=c.jsonl", "run.stop_at_step=3")
    for word in CLEARING:
        run(f"validated:{word}", word, "run.dry=true")
    shutil.copytree(folder, copy := folder.with_name("copy"))
    run("joined:copied", "run.stop_at_step=4", inside=copy)
    run("joined:copied, by its first command", *BRANCHES["joined"], "run.dry=true", inside=copy)

    run("recounted", "run.branch_from=single", "train.batch_size=16", "train.tokens=1024")
    run("recounted:in steps", "train.tokens=null", "run.dry=true")

    for name in ("joined", "tuned", "single"):
        shutil.copytree(folder / name, folder / f"{name}_too")
        shutil.copytree(folder / name, folder / f"unsaved_{name}", ignore=shutil.ignore_patterns("checkpoints"))
    write_text(folder.parent / "a.jsonl", seed=9)
    run("project/unsaved_single:from outside", "run.dry=true", inside=folder.parent)
    run("unsaved_single:tuned", "run.init_from=export", "run.dry=true")
    moved = folder.rename(folder.with_name("moved"))
    run("joined:moved", *BRANCHES["joined"], "run.stop_at_step=4", inside=moved)
    run("tuned:moved", *tuning[:-1], inside=moved)
    run("moved/joined:from outside", "run.stop_at_step=5", inside=moved.parent)
    run("tuned_too:alone", inside=moved)
    for name in ("joined", "tuned"):
        run(f"unsaved_{name}", "run.dry=true", inside=moved)
    run("tuned:other export", f"run.init_from={STORED / 'version_1/export'}", inside=moved)
    return said


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inherited") / "project"
    export = shutil.copytree(WINDOWED, folder / "export")
    config = json.loads((export / "config.json").read_text())
    (export / "config.json").write_text(json.dumps(config | {"rope_base": 500.0}))
    for seed, name in enumerate("abc"):
        write_text(folder / f"{name}.jsonl", seed)
    return folder.with_name("moved"), run_ranks(1, run_project, folder)[0]


@pytest.mark.parametrize(
    ("branch", "sources"),
    [
        ("joined", {"a": ("a.jsonl", 3000), "b": ("b.jsonl", None), "c": ("c.jsonl", None)}),
        ("joined_to_a_path", {"train": ("a.jsonl", 3000), "c": ("c.jsonl", None)}),
        ("removed", {"b": ("b.jsonl", None), "c": ("c.jsonl", None)}),
        ("deleted", {"b": ("b.jsonl", None), "c": ("c.jsonl", None)}),
        ("renamed", {"a": ("a.jsonl", 3000), "x": ("b.jsonl", None)}),
        ("replaced", {"a": ("c.jsonl", None), "b": ("b.jsonl", None)}),
    ],
)
def test_a_branch_changes_only_the_sources_that_it_names(project, branch, sources):
    run = project[0] / branch
    found = settings(run)["data"]["sources"]
    assert {name: (Path(x["path"]).name, x["max_tokens"]) for name, x in found.items()} == sources
    assert column(run, "source_tokens")[-1].keys() == sources.keys()


def test_a_branch_that_removed_a_source_resumes_by_the_same_command(project):
    assert "Resumed from step 3" in project[1]["removed:again"]


def test_a_branch_that_restates_its_parents_path_keeps_that_paths_options(project):
    assert settings(project[0] / "restated")["data"]["max_tokens"] == 3000


def test_removing_a_source_that_the_parent_lacks_is_refused(project):
    assert "has no source z" in project[1]["misspelt"].splitlines()[-1]


@pytest.mark.parametrize("name", ["killed", "killed_too"])
def test_a_branch_without_a_checkpoint_starts_again_at_its_own_step(project, name):
    folder, said = project
    assert "Branched from step 2" in said[f"{name}:again"]
    assert settings(folder / name)["optimizer"]["lr"] == 0.02


def test_a_preset_overrides_stored_settings_even_with_default_values(project):
    assert "200 steps of 8 x 256" in project[1]["by_tokens:preset"]


def test_an_experiment_with_another_model_does_not_resume_the_stored_one(project):
    assert "holds another run" in project[1]["single:experiment"].splitlines()[-1]


def test_options_at_their_defaults_replace_those_of_the_export(project):
    folder, said = project
    models = {name: settings(folder / name)["model"] for name in ("tuned", "unwindowed", "from_python")}
    window = json.loads((WINDOWED / "config.json").read_text())["window"]
    assert [(x["window"], x["rope_base"]) for x in models.values()] == [(window, 500), (None, 10000), (None, 500)]
    assert "Resumed from step 1" in said["unwindowed:again"]


@pytest.mark.parametrize("name", ["other_width", "other_family"])
def test_an_architecture_at_its_defaults_that_the_export_lacks_is_refused(project, name):
    assert "that model supplies the architecture" in project[1][name].splitlines()[-1]


@pytest.mark.parametrize("name", ["tuned_on_nothing", "pretrained_on_nothing", "emptied", "unsaved_single:tuned"])
def test_a_real_run_without_data_is_refused(project, name):
    assert "Set data.path" in project[1][name].splitlines()[-1]


def test_trained_weights_get_a_tenth_of_the_learning_rate_and_the_summary_says_so(project):
    folder, said = project
    config = settings(folder / "tuned")
    assert config["optimizer"]["lr"] == pytest.approx(0.06 / config["model"]["hidden_size"])
    for fact in (f"learning rate of {config['optimizer']['lr']:.3g}", "a.jsonl", "project/export"):
        assert fact in said["tuned"]


@pytest.mark.parametrize("name", ["joined:moved", "tuned:moved", "moved/joined:from outside", "tuned_too:alone"])
def test_a_run_resumes_after_its_project_has_moved(project, name):
    assert "Resumed from step" in project[1][name]


def test_another_export_is_still_another_run(project):
    assert "holds another run" in project[1]["tuned:other export"].splitlines()[-1]


@pytest.mark.parametrize("word", CLEARING)
def test_stored_validation_sets_can_be_cleared(project, word):
    said = project[1][f"validated:{word}"]
    assert "from step 3" in said and "validation.sets.c" not in said


def test_a_branch_in_a_copied_project_keeps_resuming_by_its_first_command(project):
    assert "from step 4" in project[1]["joined:copied, by its first command"]


def test_unsetting_a_count_of_tokens_keeps_the_steps_that_it_came_to(project):
    assert column(project[0] / "recounted", "tokens") == [256, 512, 1024]
    assert " 3 steps of 16 x 32" in project[1]["recounted:in steps"]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("project/unsaved_single:from outside", "project/a.jsonl"),
        ("unsaved_joined", "moved/mixed"),
        ("unsaved_tuned", "moved/export"),
    ],
)
def test_a_run_without_a_checkpoint_finds_its_own_files_from_elsewhere(project, name, path):
    assert path in project[1][name].partition("Model: ")[2]
