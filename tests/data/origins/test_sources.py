import argparse
import inspect
import zipfile

import datasets
import pytest

from tnl.data.errors import DataError
from tnl.data.ingest.prepare import prepare
from tnl.data.origins.sources import find_parts


def read(source, split="train", subset=None):
    return [text for part in find_parts(source and str(source), None, subset, split) for text in part.read()]


def write_names(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_a_folder_gives_its_text_files_in_order_and_reports_the_rest(tmp_path, caplog):
    write_names(tmp_path, "b.md", "a/z.TXT", "c.py", ".hidden.txt", "__MACOSX/b.md", "train-robbery.txt", "test.txt")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    prepare(str(tmp_path / "b.md"), tmp_path / "prepared")
    assert read(tmp_path) == ["a/z.TXT", "b.md", "test.txt", "train-robbery.txt"]
    assert "c.py" in caplog.text
    assert read(tmp_path / "**" / "c.py")[-1] == "c.py"


def test_a_folder_keeps_its_splits_apart(tmp_path, write_jsonl):
    for name in ("data/train-00000-of-00002", "data/c4-train.00001", "extra", "valid", "test/a"):
        write_jsonl([name], f"{name}.jsonl")
    write_names(tmp_path, "README.md")
    assert read(tmp_path) == ["data/c4-train.00001", "data/train-00000-of-00002", "extra"]
    assert read(tmp_path, "validation") == ["valid"]
    assert read(tmp_path, "test") == ["test/a"]
    with pytest.raises(DataError, match=r"data\.split=other"):
        read(tmp_path, "other")


@pytest.mark.parametrize(
    ("kept", "left_out"),
    [
        (["night-train.txt", "the-turing-test.txt"], []),
        (["night-train/1.md", "the-turing-test/1.md"], []),
        (["night_train_2.txt", "notes.dev.txt"], []),
        (["the-turing-test.txt", "wiki.train.txt"], ["wiki.test.txt", "wiki.valid.txt"]),
        (["train/the-turing-test.txt"], ["test/night-train.txt"]),
    ],
)
def test_a_title_is_not_taken_for_a_split(tmp_path, kept, left_out):
    write_names(tmp_path, *kept, *left_out)
    assert read(tmp_path) == kept


def test_a_file_that_may_be_a_split_is_read_with_a_warning(tmp_path, caplog):
    write_names(tmp_path, "train.txt", "my_test.txt")
    assert read(tmp_path) == ["my_test.txt", "train.txt"]
    assert "my_test.txt as training text" in caplog.text


def test_a_table_named_like_a_saved_sets_state_is_read(tmp_path, write_jsonl):
    write_jsonl(["Ohio"], "state.json")
    assert read(tmp_path) == ["Ohio"]


def test_a_folder_with_only_an_archive_says_so(tmp_path):
    with zipfile.ZipFile(tmp_path / "books.zip", "w") as archive:
        archive.writestr("a.txt", "text")
    with pytest.raises(DataError, match=r"books\.zip is a zip archive"):
        read(tmp_path)


def test_a_folder_saved_by_datasets_is_read(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name, "b"]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read(tmp_path) == ["train", "b"]


def test_a_hub_name_is_streamed_and_read_no_further_than_the_budget(tmp_path, monkeypatch, texts_of, hub):
    def endless():
        while True:
            yield {"id": 1, "text": "abcd"}

    def load_dataset(*args, **options):
        assert (args, options) == (("someone/web", "en"), {"split": "big", "revision": hub.commit, "streaming": True})
        return datasets.IterableDataset.from_generator(endless)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    corpus = prepare("someone/web@v2", tmp_path, subset="en", split="big", max_tokens=13, workers=1)
    assert texts_of(corpus) == ["abcd", "abcd", "ab"]
    assert hub.asked == [("someone/web", "v2")]


def test_a_hub_failure_names_the_keys_to_check(monkeypatch):
    def load_dataset(*args, **options):
        raise ValueError("Config name is missing")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(DataError, match=r"Config name is missing\. .*data\.subset"):
        read("someone/web")


@pytest.mark.parametrize("source", ["missing/a.jsonl", "texts/missing", "texts/*.csv", "corpus", "corpus/"])
def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch, source):
    write_names(tmp_path, "texts/a.txt")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match="No file matches"):
        find_parts(source, None, None, "train")


def test_hub_options_on_a_local_file_are_refused(write_jsonl):
    with pytest.raises(DataError, match=r"data\.split"):
        read(write_jsonl(["a"]), "train[:1%]")
    with pytest.raises(DataError, match=r"data\.subset"):
        read(write_jsonl(["a"]), subset="en")


def test_the_default_source_is_the_standard_library_without_tests_or_packages():
    assert inspect.getsource(argparse) in read(None)
    identities = [part.identity for part in find_parts(None, None, None, "train")]
    assert not [name for name in identities if "site-packages" in name or "/test/" in name]
