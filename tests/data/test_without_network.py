"""The `hub` fixture fails any test here that reaches for the network."""

import shutil

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from tnl.data.cache import open_corpus
from tnl.data.errors import DataError
from tnl.data.tokenizer import load_tokenizer


@pytest.fixture(autouse=True)
def download(tmp_path, monkeypatch):
    """Puts a folder into the hub's cache, which is otherwise empty."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def copy(folder, name):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / ("c" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("c" * 40)

    return copy


@pytest.fixture
def online(monkeypatch, bpe_folder):
    """Calls a function while every name gives the small BPE tokenizer."""
    load = AutoTokenizer.from_pretrained

    def call(function, *args, **options):
        with monkeypatch.context() as patch:
            patch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: load(bpe_folder))
            return function(*args, **options)

    return call


def test_a_prepared_folder_opens_with_the_name_that_it_was_made_with(make_corpus, online, caplog):
    corpus = online(make_corpus, ["one"], tokenizer="someone/bpe")
    assert open_corpus(str(corpus.path), "someone/bpe").fingerprint == corpus.fingerprint
    assert not caplog.text


def test_cached_text_opens_with_the_name_that_it_was_made_with(write_jsonl, online):
    source = write_jsonl(["one"])
    corpus = online(open_corpus, source, "someone/bpe")
    assert open_corpus(source, "someone/bpe").path == corpus.path


def test_another_name_is_compared_if_it_is_downloaded(make_corpus, bpe_folder, download, tmp_path, caplog):
    corpus = make_corpus(["one"], tokenizer=bpe_folder)
    load_tokenizer("bytes").save_pretrained(tmp_path / "other")
    download(bpe_folder, "someone/same")
    download(tmp_path / "other", "someone/other")
    assert open_corpus(str(corpus.path), "someone/same").fingerprint == corpus.fingerprint
    assert not caplog.text
    with pytest.raises(DataError, match="different one"):
        open_corpus(str(corpus.path), "someone/other")


def test_a_name_that_cannot_be_compared_is_refused(make_corpus, bpe_folder):
    corpus = make_corpus(["one"], tokenizer=bpe_folder)
    with pytest.raises(DataError, match=r"someone/unknown.* is not downloaded.*data\.tokenizer=null"):
        open_corpus(str(corpus.path), "someone/unknown")


def test_a_corpus_of_bytes_refuses_a_hubs_tokenizer(make_corpus):
    with pytest.raises(DataError, match=r"data\.tokenizer=null"):
        open_corpus(str(make_corpus(["one"]).path), "someone/bpe")
