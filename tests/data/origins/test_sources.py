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
    write_names(tmp_path, "b.md", "a/z.TXT", "c.py", ".hidden.txt", "__MACOSX/b.md", "train-robbery.txt")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    prepare(str(tmp_path / "b.md"), tmp_path / "prepared")
    assert read(tmp_path) == ["a/z.TXT", "b.md", "train-robbery.txt"]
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
        (["testing.md", "training.md"], []),
        (["dev/setup.md", "index.md"], []),
        (["night_train_2.txt", "notes.dev.txt"], []),
        (["the-turing-test.txt", "wiki.train.txt"], ["wiki.test.txt", "wiki.valid.txt"]),
        (["train/the-turing-test.txt"], ["test/night-train.txt"]),
    ],
)
def test_a_title_is_not_taken_for_a_split(tmp_path, kept, left_out):
    write_names(tmp_path, *kept, *left_out)
    assert read(tmp_path) == kept


@pytest.mark.parametrize(
    "names",
    [
        ["my_test.txt", "train.txt"],
        ["data.jsonl", "test.jsonl"],
        ["input.txt", "val.txt"],
        ["test_questions.jsonl", "train.jsonl"],
    ],
)
def test_a_file_that_may_be_held_out_is_refused_unless_all_are_asked_for(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text('"a"')
    with pytest.raises(DataError, match=r"must not be trained on.*data\.split=all"):
        read(tmp_path)
    assert len(read(tmp_path, "all")) == 2


@pytest.mark.parametrize(
    ("kept", "left_out"),
    [("train", "eval"), ("training", "validation"), ("train_sft-00000-of-00003", "test_sft-00000-of-00001")],
)
def test_other_spellings_of_a_split_are_left_out(tmp_path, write_jsonl, kept, left_out):
    for name in (kept, left_out):
        write_jsonl([name], f"{name}.jsonl")
    assert read(tmp_path) == [kept]


def test_a_glob_does_not_mix_a_test_set_into_training(tmp_path, write_jsonl):
    for name in ("train", "test"):
        write_jsonl([name], f"{name}.jsonl")
        write_names(tmp_path, f"{name}.py")
    with pytest.raises(DataError, match=r"test\.jsonl may be a validation or test set"):
        read(tmp_path / "*.jsonl")
    assert read(tmp_path / "*.jsonl", "all") == ["test", "train"]
    assert read(tmp_path / "*.py") == ["test.py", "train.py"]


@pytest.mark.parametrize("beside", ["README.md", "notes.txt"])
def test_a_folder_of_code_does_not_give_its_readme_alone(tmp_path, beside):
    write_names(tmp_path, *(f"module_{n}.py" for n in range(300)))
    (tmp_path / beside).write_text("About this code. " * 500)
    with pytest.raises(DataError, match=r"leave out 300 file.*\*\*/\*\.py"):
        read(tmp_path)
    assert len(read(tmp_path / "**/*.py")) == 300


def test_pictures_and_descriptions_beside_tables_are_left_out(tmp_path, write_jsonl):
    write_jsonl(["a"])
    write_names(tmp_path, "figure-of-great-size.png", "SHA256SUMS.txt", "README_zh.md", "CHANGELOG.md")
    write_jsonl(["b"], "readme_corpus.jsonl")
    assert read(tmp_path) == ["b", "a"]


@pytest.mark.parametrize("copy", ["v1/a.jsonl.gz", "v1/a.parquet", "latest"])
def test_a_file_that_is_there_twice_is_refused(tmp_path, write_jsonl, copy):
    write_jsonl(["a"], "v1/a.jsonl")
    (tmp_path / copy).symlink_to(tmp_path / ("v1" if copy == "latest" else "v1/a.jsonl"))
    with pytest.raises(DataError, match="seem to hold the same text"):
        read(tmp_path)


def test_a_table_named_like_a_saved_sets_state_is_read(tmp_path, write_jsonl):
    write_jsonl(["Ohio"], "state.json")
    assert read(tmp_path) == ["Ohio"]


def test_a_folder_with_only_an_archive_says_so(tmp_path):
    with zipfile.ZipFile(tmp_path / "books.zip", "w") as archive:
        archive.writestr("a.txt", "text")
    with pytest.raises(DataError, match=r"books\.zip is a zip archive"):
        read(tmp_path)


def test_a_folder_saved_by_datasets_gives_one_split_without_its_cached_results(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name, "b"]}) for name in ("train", "test", "unsupervised")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert read(tmp_path) == read(tmp_path / "train") == read(tmp_path / "train/*.arrow") == ["train", "b"]
    assert read(tmp_path, "unsupervised") == ["unsupervised", "b"]
    next(tmp_path.glob("train/data-*.arrow")).unlink()
    with pytest.raises(DataError, match=r"data-00000-of-00001\.arrow"):
        read(tmp_path)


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


def test_the_line_index_of_a_table_is_not_taken_for_token_ids(tmp_path, write_jsonl):
    write_jsonl(["a text that is longer than its index"], "a.jsonl")
    (tmp_path / "a.jsonl.idx").write_bytes(bytes(8))
    assert read(tmp_path) == ["a text that is longer than its index"]
