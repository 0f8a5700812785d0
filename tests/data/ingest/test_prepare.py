import hashlib
import itertools
import json
import os
import signal
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest
from ranks import Ranks
from transformers import AutoTokenizer

from tnl.common.errors import ConfigError
from tnl.data.cache import open_corpus
from tnl.data.errors import DataError
from tnl.data.ingest import filling, pipeline
from tnl.data.ingest.prepare import prepare
from tnl.data.store import shards
from tnl.data.store.corpus import Corpus
from tnl.data.tokenizer import Encoder

TEXTS = [f"document {n} " + "of a JSON string " * (n % 7) for n in range(400)]


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(pipeline, "TASK_CHARS", 1000)
    monkeypatch.setattr(filling, "SAVE_SECONDS", 0)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 3000)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_the_files_hold_the_tokenizers_ids_as_documented(make_corpus, bpe_folder, small_steps):
    corpus = make_corpus(TEXTS, tokenizer=bpe_folder, workers=3)
    manifest, documents = json.loads((corpus.path / "manifest.json").read_text()), []
    for shard in manifest["splits"]["train"]:
        raw = (corpus.path / f"{shard['name']}.tokens").read_bytes()
        assert hashlib.sha256(raw).hexdigest() == shard["tokens_sha256"]
        offsets = np.fromfile(corpus.path / f"{shard['name']}.offsets", "<i8")
        documents += [ids.tolist() for ids in np.split(np.frombuffer(raw, manifest["dtype"]), offsets[1:-1])]
    plain = AutoTokenizer.from_pretrained(corpus.tokenizer_dir)
    assert documents == [[*plain.encode(text), plain.eos_token_id] for text in TEXTS]
    assert documents == [ids.tolist() for ids in corpus.documents()]
    assert (corpus.num_documents, corpus.num_tokens) == (len(TEXTS), sum(map(len, documents)))
    assert (corpus.vocab_size, corpus.eos_token_id, corpus.validation) == (len(plain), plain.eos_token_id, None)


def test_the_fingerprint_follows_the_contents_alone(make_corpus, write_jsonl, tmp_path, small_steps):
    write_jsonl(TEXTS[:77], "halves/a.jsonl")
    write_jsonl(TEXTS[77:], "halves/b.jsonl")
    fingerprint = make_corpus(TEXTS, workers=1).fingerprint
    assert prepare(str(tmp_path / "halves"), tmp_path / "out", workers=4).fingerprint == fingerprint
    assert make_corpus([*TEXTS[:-1], TEXTS[-1].upper()]).fingerprint != fingerprint


def test_empty_documents_are_skipped_and_reported(make_corpus, texts_of, caplog):
    corpus = make_corpus(["a", None, "", " \n", "b"])
    assert (texts_of(corpus), corpus.num_skipped) == (["a", "b"], 3)
    assert "Skipped 3 empty" in caplog.text
    with pytest.raises(DataError, match="holds no text"):
        make_corpus([None])


@pytest.mark.parametrize(("budget", "kept"), [(2, ["a"]), (4, ["abc"]), (5, ["abc"]), (6, ["abc", "d"])])
def test_the_budget_is_never_exceeded(make_corpus, texts_of, budget, kept):
    assert texts_of(make_corpus(["abc", "def"], max_tokens=budget)) == kept


def test_validation_takes_its_share_and_copies_stay_together(make_corpus, texts_of):
    corpus = make_corpus(TEXTS + TEXTS, validation_fraction=0.25)
    train, held = texts_of(corpus), texts_of(corpus.validation)
    assert sorted(train + held) == sorted(TEXTS + TEXTS)
    assert not set(train) & set(held)
    assert 0.18 < len(held) / 800 < 0.32
    assert set(texts_of(make_corpus(TEXTS[::-1], validation_fraction=0.25).validation)) == set(held)


@pytest.mark.parametrize(("fraction", "held"), [(1e-9, ["bb", "bb"]), (1 - 1e-9, ["aaaaa"])])
def test_two_different_documents_fill_both_splits(make_corpus, texts_of, fraction, held):
    corpus = make_corpus(["bb", "aaaaa", "bb"], validation_fraction=fraction)
    assert texts_of(corpus.validation) == held
    assert sorted(texts_of(corpus) + held) == ["aaaaa", "bb", "bb"]
    assert len(list(corpus.path.glob("*.tokens"))) == 2


def test_a_single_document_gives_up_its_tail(make_corpus, texts_of):
    corpus = make_corpus(["a" * 90 + "b" * 10], validation_fraction=0.1)
    assert (texts_of(corpus), texts_of(corpus.validation)) == (["a" * 90], ["b" * 10])


def prepare_until_killed(source, out):
    pipeline.TASK_CHARS, filling.SAVE_SECONDS, shards.SHARD_TOKENS = 1000, 0, 3000
    add, calls = shards.ShardWriter.add, itertools.count()

    def add_then_die(writer, document):
        add(writer, document)
        if next(calls) == 300:
            writer.sync()
            os.kill(os.getpid(), signal.SIGKILL)

    shards.ShardWriter.add = add_then_die
    prepare(source, out, validation_fraction=0.1)


def test_a_killed_preparation_is_refused_and_then_goes_on(write_jsonl, tmp_path, small_steps, monkeypatch):
    write_jsonl([None, *TEXTS[:150]], "source/a.jsonl")
    write_jsonl(TEXTS[150:], "source/b.jsonl")
    source, out = str(tmp_path / "source"), tmp_path / "out"
    killed = Ranks(1, prepare_until_killed, source, out)
    killed.wait()
    assert killed.processes[0].exitcode == -signal.SIGKILL
    with pytest.raises(DataError, match="unfinished"):
        open_corpus(str(out))
    with pytest.raises(DataError, match="different validation_fraction"):
        prepare(source, out)
    whole = prepare(source, tmp_path / "whole", validation_fraction=0.1)

    encode, encoded = Encoder.encode, []
    monkeypatch.setattr(Encoder, "encode", lambda self, t: encoded.extend(t) or encode(self, t))
    prepare(source, out, validation_fraction=0.1)
    assert contents(out) == contents(whole.path)
    assert 100 <= len(encoded) < 120


@pytest.mark.parametrize("which", [0, -1], ids=["sealed shard", "open shard"])
@pytest.mark.parametrize("suffix", ["tokens", "offsets"])
def test_damage_to_an_interrupted_preparation_gets_no_valid_checksum(write_jsonl, tmp_path, small_steps, which, suffix):
    out = tmp_path / "out"
    with pytest.raises(DataError, match="line 101"):
        prepare(write_jsonl([*TEXTS[:100], 5]), out)
    path = sorted(out.glob(f"*.{suffix}"))[which]
    path.write_bytes(b"\7" + path.read_bytes()[1:])
    with pytest.raises(DataError, match=f"{path.name} does not match its checksum"):
        prepare(write_jsonl([*TEXTS[:100], "five"]), out)


def test_progress_that_was_saved_without_checksums_is_not_trusted(write_jsonl, tmp_path, small_steps, texts_of):
    out = tmp_path / "out"
    with pytest.raises(DataError, match="line 41"):
        prepare(write_jsonl([*TEXTS[:40], 5]), out)
    saved = shards.read_record(out / "tnl-job-00000.json")
    saved["splits"]["train"][-1] |= {"tokens_sha256": "", "offsets_sha256": ""}
    shards.write_record(out / "tnl-job-00000.json", {key: saved[key] for key in saved.keys() - {"reader", "dtype"}})
    (out / "train-00000.tokens").write_bytes(bytes((out / "train-00000.tokens").stat().st_size))
    assert texts_of(prepare(write_jsonl([*TEXTS[:40], "five"]), out)) == [*TEXTS[:40], "five"]


def test_a_repaired_file_needs_no_fresh_start(write_jsonl, tmp_path, small_steps, texts_of):
    write_jsonl(TEXTS, "source/a.jsonl")
    write_jsonl([5], "source/b.jsonl")
    with pytest.raises(DataError, match=r"b\.jsonl, line 1"):
        prepare(str(tmp_path / "source"), tmp_path / "out")
    write_jsonl(["five"], "source/b.jsonl")
    assert texts_of(prepare(str(tmp_path / "source"), tmp_path / "out")) == [*TEXTS, "five"]


def test_a_repair_inside_the_current_file_keeps_the_work_before_it(
    write_jsonl, tmp_path, small_steps, texts_of, monkeypatch
):
    source, out = write_jsonl([*TEXTS, 5]), tmp_path / "out"
    with pytest.raises(DataError, match="line 401"):
        prepare(source, out)
    for changed in (["another start", *TEXTS[1:], "five"], TEXTS[:9]):
        with pytest.raises(DataError, match="has changed"):
            prepare(write_jsonl(changed), out)
    encode, encoded = Encoder.encode, []
    monkeypatch.setattr(Encoder, "encode", lambda self, t: encoded.extend(t) or encode(self, t))
    assert texts_of(prepare(write_jsonl([*TEXTS, "five"]), out)) == [*TEXTS, "five"]
    assert len(encoded) < 20


def test_a_document_shared_among_workers_gets_the_tokens_of_one_call(make_corpus, bpe_folder, small_steps):
    texts, plain = ["a", json.__doc__ * 3, "b", "c" * 2500, json.__doc__], AutoTokenizer.from_pretrained(bpe_folder)
    documents = make_corpus(texts, tokenizer=bpe_folder, workers=3).documents()
    assert [ids.tolist() for ids in documents] == [[*plain.encode(text), plain.eos_token_id] for text in texts]


def test_a_hub_stream_goes_on_after_a_fault_unless_it_changed(tmp_path, small_steps, monkeypatch, texts_of):
    def attempt(texts, fails=False):
        def load_dataset(*args, **options):
            yield from ({"text": text} for text in texts)
            if fails:
                raise ConnectionError("reset")

        monkeypatch.setattr(datasets, "load_dataset", load_dataset)
        return prepare("someone/web", tmp_path)

    with pytest.raises(DataError, match="reset"):
        attempt(TEXTS[:200], fails=True)
    with pytest.raises(DataError, match="has changed"):
        attempt(TEXTS[1:])
    assert texts_of(attempt(TEXTS)) == TEXTS


def test_nothing_is_overwritten(write_jsonl, tmp_path):
    source, out = write_jsonl(["a"]), tmp_path / "out"
    (tmp_path / "manifest.json").write_text("{}")
    first = prepare(source, out)
    other, before = write_jsonl(["b"], "other.jsonl"), contents(tmp_path)
    for taken in (tmp_path, Path(source)):
        with pytest.raises(DataError, match="holds no prepared corpus"):
            prepare(source, taken)
    with pytest.raises(DataError, match="different source"):
        prepare(other, out)
    assert prepare(source, out).fingerprint == first.fingerprint
    assert contents(tmp_path) == before


@pytest.mark.parametrize("option", [{"max_tokens": 0}, {"validation_fraction": 1}, {"workers": 0}])
def test_an_impossible_option_is_named(make_corpus, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        make_corpus(["a"], **option)


def test_memory_stays_far_below_the_size_of_the_corpus(write_jsonl, tmp_path):
    source = write_jsonl(["x" * 10_000] * 3000)
    prepare(source, tmp_path / "imports", max_tokens=2)
    tracemalloc.start()
    prepare(source, tmp_path / "out", workers=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert Corpus(tmp_path / "out").num_tokens == 30_003_000
    assert peak < 8e6
