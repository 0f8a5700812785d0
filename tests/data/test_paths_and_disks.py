import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tnl.common.errors import ConfigError, UserError
from tnl.data.cache import open_corpus
from tnl.data.errors import DataError
from tnl.data.ingest.options import PrepareOptions
from tnl.data.ingest.prepare import Preparation, prepare
from tnl.data.store.corpus import Corpus
from tnl.data.store.jobs import Job


@pytest.mark.parametrize("name", ["007", "${x}", "bücher", "[a]*", "a b", "./~x", "%s{0}"])
def test_an_awkward_name_is_taken_as_typed(tmp_path, monkeypatch, bpe_folder, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bpe_folder, name)
    for folder in (name, "a"):  # the second is what "[a]*" would match as a glob
        Path(folder, "texts").mkdir(parents=True)
        Path(folder, "texts", "one.txt").write_text(f"from {folder}")
    for number, source in enumerate([f"{name}/texts", f"{name}/texts/one.txt", f"{name}/texts/*.txt"]):
        prepare(source, f"{name}/out-{number}", tokenizer=name)
        corpus = open_corpus(f"{name}/out-{number}", name)
        assert (corpus.manifest["source"], corpus.manifest["tokenizer"]["name"]) == (source, name)
        tokenizer = Preparation(PrepareOptions(source, str(corpus.tokenizer_dir))).encoder.tokenizer
        assert [tokenizer.decode(ids[:-1]) for ids in corpus.documents()] == [f"from {name}"]


def test_a_source_whose_name_is_not_utf8_is_read(tmp_path, texts_of):
    source = tmp_path / os.fsdecode(b"b\xfccher.parquet")
    with source.open("wb") as file:
        pq.write_table(pa.table({"text": ["abc"]}), file)
    assert texts_of(prepare(str(source), tmp_path / "out")) == ["abc"]


@pytest.mark.parametrize(("path", "cause"), [("~nobody_here/x", "no user's home"), ("x" * 300, "long"), ("a\0", "NUL")])
def test_an_impossible_path_is_refused_wherever_it_is_given(write_jsonl, tmp_path, path, cause):
    source = write_jsonl(["a"])
    for call in (
        lambda: open_corpus(path),
        lambda: Corpus(path),
        lambda: prepare(path, tmp_path / "out"),
        lambda: prepare(source, path),
    ):
        with pytest.raises(UserError, match=cause):
            call()


def test_an_impossible_tokenizer_or_cache_is_named(write_jsonl, monkeypatch):
    with pytest.raises(UserError, match=r"data\.tokenizer=~nobody_here/x"):
        open_corpus(write_jsonl(["a"]), "~nobody_here/x")
    monkeypatch.setenv("TNL_CACHE", "~nobody_here/x")
    with pytest.raises(UserError, match="TNL_CACHE=~nobody_here/x"):
        open_corpus(write_jsonl(["a"]))


def test_absurd_counts_are_refused(write_jsonl):
    with pytest.raises(DataError, match=r"jobs=.* too many"):
        Job(0, 10**12)
    with pytest.raises(ConfigError, match="workers must be"):
        Preparation(PrepareOptions(write_jsonl(["a"]), workers=10**12))


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("text", "room"),
    [("abc", 10), ("abc", 400), ("abc", 2000), ("abc" * 9000, 20_000)],
    ids=["mark", "job's record", "tokenizer", "shard"],
)
def test_a_failed_write_is_one_line_and_the_same_command_goes_on(write_jsonl, tmp_path, texts_of, text, room):
    preparation = Preparation(PrepareOptions(write_jsonl([text])))
    with pytest.raises(DataError, match=r"File too large.*Free space") as caught, files_of_at_most(room):
        preparation.run(tmp_path / "out")
    assert str(caught.value).count("Cannot write") == 1 and "\n" not in str(caught.value)
    assert texts_of(preparation.run(tmp_path / "out")) == [text]


def test_a_failed_write_of_the_manifest_loses_no_work(write_jsonl, tmp_path, monkeypatch, texts_of):
    preparation = Preparation(PrepareOptions(write_jsonl(["abc"])))
    replace = Path.replace

    def fail_for_the_manifest(path, target):
        if target.name == "manifest.json":
            raise OSError(28, "No space left on device")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(DataError, match="No space left on device"):
        patch.setattr(Path, "replace", fail_for_the_manifest)
        preparation.run(tmp_path / "out")
    monkeypatch.setattr(preparation.encoder, "encode", None)
    assert texts_of(preparation.run(tmp_path / "out")) == ["abc"]
