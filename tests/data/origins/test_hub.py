import datasets
import pytest

from tnl.data.cache import open_corpus
from tnl.data.errors import DataError
from tnl.data.ingest.options import PrepareOptions
from tnl.data.ingest.prepare import Preparation, prepare
from tnl.data.store.corpus import Corpus
from tnl.data.store.jobs import Job
from tnl.data.store.shards import PROGRESS, write_record

OLD = "a" * 40
NEW = "b" * 40


@pytest.fixture(autouse=True)
def texts_name_their_commit(monkeypatch, hub):
    def load_dataset(*_, revision, **__):
        return datasets.Dataset.from_dict({"text": [revision or hub.commit] * 2}).to_iterable_dataset(2)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)


def test_jobs_read_one_commit_while_the_set_moves(tmp_path, hub, texts_of):
    Preparation(PrepareOptions("someone/web")).run_job(tmp_path, Job(0, 2))
    hub.commit = NEW
    Preparation(PrepareOptions("someone/web")).run_job(tmp_path, Job(1, 2))
    assert texts_of(Corpus(tmp_path)) == [OLD, OLD]
    assert Corpus(tmp_path).manifest["revision"] == OLD


def test_a_job_that_has_saved_nothing_yet_has_settled_the_commit(tmp_path, hub, monkeypatch, texts_of):
    with monkeypatch.context() as patch, pytest.raises(DataError, match="reading it from the hub failed"):
        patch.setattr(datasets, "load_dataset", None)
        prepare("someone/web", tmp_path)
    hub.commit = NEW
    assert texts_of(prepare("someone/web", tmp_path)) == [OLD, OLD]


def test_a_job_with_another_set_is_refused_before_it_reads(tmp_path):
    Preparation(PrepareOptions("someone/web")).run_job(tmp_path, Job(0, 2))
    with pytest.raises(DataError, match="different source"):
        Preparation(PrepareOptions("someone/books")).run_job(tmp_path, Job(1, 2))


def test_a_folder_that_was_begun_without_a_commit_is_finished_and_claims_none(tmp_path):
    Preparation(PrepareOptions("someone/web")).run_job(tmp_path / "old", Job(0, 2))
    write_record(tmp_path / "old" / PROGRESS, {"jobs": 2})
    Preparation(PrepareOptions("someone/web")).run_job(tmp_path / "old", Job(1, 2))
    for number in range(2):
        Preparation(PrepareOptions("someone/web")).run_job(tmp_path / "new", Job(number, 2))
    assert "revision" not in Corpus(tmp_path / "old").manifest
    assert Corpus(tmp_path / "old").fingerprint == Corpus(tmp_path / "new").fingerprint


def test_a_cached_set_opens_without_asking_the_hub(hub, texts_of):
    open_corpus("someone/cached")
    hub.commit = NEW
    assert texts_of(open_corpus("someone/cached")) == [OLD, OLD]
    assert len(hub.asked) == 1
