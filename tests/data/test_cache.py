import os
import subprocess
import sys
from pathlib import Path

import pytest
from chats import CHATML, turns, write_chats
from transformers import AutoTokenizer

from tnl.data.cache import open_corpus
from tnl.data.errors import DataError
from tnl.data.ingest.prepare import prepare


def test_raw_text_is_prepared_once_until_it_or_an_option_changes(write_jsonl, bpe_folder, texts_of):
    source = write_jsonl(["one", "two"])
    first = open_corpus(source)
    written = (first.path / "manifest.json").stat().st_mtime_ns
    assert open_corpus(source, str(first.tokenizer_dir), workers=1).path == first.path
    assert (first.path / "manifest.json").stat().st_mtime_ns == written
    assert texts_of(open_corpus(source, max_tokens=4)) == ["one"]
    assert open_corpus(source, validation_fraction=0.1).validation.num_documents == 1
    assert open_corpus(source, bpe_folder).vocab_size > first.vocab_size
    assert texts_of(open_corpus(write_jsonl(["one", "six"]))) == ["one", "six"]


def test_a_file_replaced_with_the_same_size_and_time_is_prepared_anew(write_jsonl, texts_of):
    source = write_jsonl(["one"])
    open_corpus(source)
    written = os.stat(source).st_mtime_ns
    os.utime(write_jsonl(["two"]), ns=(written, written))
    assert texts_of(open_corpus(source)) == ["two"]


def test_a_tokenizer_with_the_same_vocabulary_keeps_its_own_template(write_jsonl, bpe_folder, tmp_path):
    source = write_jsonl(["one"])
    open_corpus(source, bpe_folder)
    AutoTokenizer.from_pretrained(bpe_folder, chat_template="{{ messages }}").save_pretrained(tmp_path / "instruct")
    corpus = open_corpus(source, str(tmp_path / "instruct"))
    assert AutoTokenizer.from_pretrained(corpus.tokenizer_dir).chat_template == "{{ messages }}"


def test_prepared_conversations_refuse_another_template(tmp_path):
    (tmp_path / "other.jinja").write_text("{{ messages }}")
    with pytest.raises(DataError, match=r"Remove data\.chat_template"):
        open_corpus(
            str(Path(__file__).parents[1] / "stored/version_2/corpus"), chat_template=str(tmp_path / "other.jinja")
        )


def test_a_prepared_folder_refuses_settings_that_it_was_not_made_with(make_corpus, bpe_folder):
    corpus = make_corpus(["one"], tokenizer=bpe_folder)
    for same in (None, bpe_folder, str(corpus.tokenizer_dir)):
        assert open_corpus(str(corpus.path), same).fingerprint == corpus.fingerprint
    with pytest.raises(DataError, match=r"different one\. Set data\.tokenizer"):
        open_corpus(str(corpus.path), "bytes")
    with pytest.raises(DataError, match=r"data\.max_tokens=2 cannot apply"):
        open_corpus(str(corpus.path), max_tokens=2)
    with pytest.raises(DataError, match=r"data\.end_token=a cannot apply"):
        open_corpus(str(corpus.path), end_token="a")


RANK = """
import datetime, sys, time
import torch.distributed as dist
from tnl.data.cache import open_corpus
from tnl.data.tokenizer import Encoder

source, rank = sys.argv[1], int(sys.argv[2])
encode = Encoder.encode
Encoder.encode = lambda self, texts: print("tokenising") or time.sleep(3) or encode(self, texts)
Encoder("bytes")
store = dist.FileStore("store", 2)
store.set(str(rank), "imported")
store.wait(["0", "1"])

corpus = open_corpus(source)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=2))
dist.barrier()
print(corpus.num_tokens)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_meet_after_tokenising_that_outlasts_the_collective_timeout(write_jsonl, tmp_path):
    command = [sys.executable, "-c", RANK, write_jsonl(["one", "two"])]
    ranks = [subprocess.Popen([*command, rank], cwd=tmp_path, stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        outputs = [rank.communicate(timeout=120)[0].splitlines() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [lines[-1] for lines in outputs] == ["8", "8"]
    assert sum(lines.count("tokenising") for lines in outputs) == 1


def test_prepared_conversations_accept_their_own_template_although_it_reads_the_clock(tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%Y') }}" + CHATML)
    corpus = prepare(
        str(write_chats(tmp_path / "a.jsonl", [turns("a", "b")])), tmp_path / "out", chat_template=str(template)
    )
    assert open_corpus(str(corpus.path), chat_template=str(template)).fingerprint == corpus.fingerprint
