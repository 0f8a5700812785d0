"""A run that an earlier release began on raw conversations resumes, and new runs do not get that release's targets.

The stored run and its cached corpus train on answers that have `weight: 0`.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from ranks import run_ranks
from runs import SMALL, column, commands, same_weights

from tnl.artifacts.checkpoint.folder import latest_manifest
from tnl.common.errors import RunError
from tnl.configs.load import from_values
from tnl.data.cache import open_corpus
from tnl.data.errors import DataError
from tnl.data.ingest.prepare import prepare
from tnl.data.store.shards import TARGET
from tnl.training.huggingface.pretrained import load_pretrained
from tnl.training.start.earlier_targets import names_same_data
from tnl.training.start.finding import Start

STORED = Path(__file__).with_name("version_2") / "chat_project"
LOSSES = [5.926578, 5.869792, 5.418864, 5.064039]  # of that release, which saved at step 2
LONG_LOSSES = [5.920138, 5.586491, 4.961359, 4.525342, 4.299315, 4.185966]  # likewise, for long_chat_project


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Path(shutil.copytree(STORED, tmp_path / "project"))
    monkeypatch.setenv("TNL_CACHE", str(project / "cache"))
    os.renames(project / "corpus", project / "cache" / "corpora" / "earlier")
    return project


def resume(project):
    [[said]] = run_ranks(1, commands, project, ["run.dir=run", f"data.path={project / 'chats.jsonl'}"])
    return said


def test_the_run_resumes_along_the_same_curve(project):
    assert "keeps the targets" in resume(project)
    assert column(project / "run", "loss") == pytest.approx(LOSSES, abs=1e-4)
    assert load_pretrained(str(project / "run")).step == 4


def test_without_its_cached_corpus_the_run_resumes_on_corrected_targets(project):
    shutil.rmtree(project / "cache")
    assert "goes on with corrected targets" in resume(project)
    assert column(project / "run", "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_resume_that_names_other_data_is_refused(project, is_cached, bpe_folder):
    if not is_cached:
        shutil.rmtree(project / "cache")
    (project / "other").mkdir()
    (project / "other" / "chats.jsonl").write_text((project / "chats.jsonl").read_text().replace("blue", "grey"))
    changes = ["data.path=other/chats.jsonl", "data.max_tokens=150", f"data.tokenizer={bpe_folder}"]
    [refusals] = run_ranks(1, commands, project, *(["run.dir=run", change] for change in changes))
    assert ["holds another run" in said for said in refusals] == [True] * 3


def test_a_copy_of_the_project_names_the_same_data_while_the_original_exists(project, tmp_path, monkeypatch):
    original = shutil.copytree(project, tmp_path / "original")
    saved = replace(latest_manifest(project / "run"), cwd=str(original))
    saved.config["run"]["dir"] = str(original / "run")
    monkeypatch.chdir(project)
    assert names_same_data(Start(project / "run", saved), from_values(saved.config))
    monkeypatch.chdir(tmp_path)
    assert not names_same_data(Start(project / "run", saved), from_values(saved.config))


def test_a_run_that_split_its_long_conversations_goes_on_splitting_them(tmp_path):
    project = shutil.copytree(STORED.with_name("long_chat_project"), tmp_path / "project")
    [said] = run_ranks(1, commands, project, ["run.dir=run", "run.stop_at_step=4"], ["run.dir=run"])
    assert all("keeps the targets" in words for words in said)
    assert column(project / "run", "loss") == pytest.approx(LONG_LOSSES, abs=1e-4)


def test_a_new_run_does_not_get_the_cached_targets(project):
    first = next(open_corpus(str(project / "chats.jsonl")).documents())
    assert (first[first >= TARGET] - TARGET).tolist() == [*b"blue", 256]


def test_a_new_run_refuses_that_releases_folder_and_accepts_it_prepared_again(project):
    earlier = shutil.copytree(project / "cache" / "corpora" / "earlier", project / "earlier")
    with pytest.raises(DataError, match="made with an earlier release"):
        prepare(str(project / "chats.jsonl"), earlier)
    prepare(str(project / "chats.jsonl"), project / "again")
    (project / "text.txt").write_text("Plain text. " * 99)
    new = [*SMALL, "train.seq_len=128", "train.steps=2", "run.dir=new"]
    refused = [
        [*new, "data.path=earlier"],
        [*new, "data.sources.chats.path=earlier", "data.sources.text.path=text.txt"],
        [*new, "data.path=text.txt", "data.validation_path=earlier"],
        ["run.branch_from=run", "run.dir=new", "data.path=earlier"],
    ]
    branch = ["run.branch_from=run", "run.dir=branch", "data.path=again"]
    [[*refusals, _]] = run_ranks(1, commands, project, *refused, branch)
    assert ["Prepare chats.jsonl again into a new folder" in said for said in refusals] == [True] * 4
    assert not (project / "new").exists()
    assert column(project / "branch", "step")[-2:] == [3, 4]


def test_an_export_with_checksums_opens_and_is_verified(tmp_path):
    folder = shutil.copytree(STORED.parent.with_name("version_3") / "chat_export", tmp_path / "export")
    exported, run = (load_pretrained(str(source)).model.state_dict() for source in (folder, STORED / "run"))
    assert same_weights(exported, run)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(RunError, match="does not match its checksum"):
        load_pretrained(str(folder))
