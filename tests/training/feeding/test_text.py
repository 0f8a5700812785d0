import json
import shutil
import socket
from pathlib import Path

import pytest
from ranks import run_ranks
from runs import train
from transformers import AutoTokenizer

from tnl.common.errors import UserError
from tnl.configs.load import compose
from tnl.configs.schema import Data, Source
from tnl.data.ingest.prepare import prepare
from tnl.training.feeding.text import open_run_text, open_text
from tnl.training.huggingface.pretrained import load_pretrained


def first_text(corpus):
    return bytes(next(corpus.documents())[:-1].tolist()).decode()


def test_the_text_column_applies_to_every_source_that_sets_none(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("text,poem,note\nprose,verse,aside\n")
    (tmp_path / "held.csv").write_text("text,poem\nessay,sonnet\n")
    prepare(str(table), tmp_path / "prepared")
    sources = {
        "shared": Source(str(table)),
        "own": Source(str(table), text_column="note"),
        "prepared": Source(str(tmp_path / "prepared")),
    }
    text = open_text(
        Data(sources=sources, text_column="poem", validation_path=str(tmp_path / "held.csv")), validating=True
    )
    assert [first_text(corpus) for corpus in text.mixture.corpora.values()] == ["verse", "aside", "prose"]
    assert first_text(text.held_out["validation"]) == "sonnet"
    with pytest.raises(UserError, match=r"data\.text_column=poem cannot apply"):
        open_text(Data(sources={"only": sources["prepared"]}, text_column="poem"), validating=False)


def texts_of(corpus):
    return [bytes(ids[:-1].tolist()).decode() for ids in corpus.documents()]


def test_validation_text_that_training_reads_too_is_left_out(write_jsonl):
    path = write_jsonl(["ab", "shared", "more"], "a.jsonl")
    data = Data(path=path, validation_path=write_jsonl(["ba", "shared", "new"], "b.jsonl"))
    assert texts_of(open_text(data, validating=True).held_out["validation"]) == ["ba", "new"]
    with pytest.raises(UserError, match="Every validation document"):
        open_text(Data(path=str(Path(path).parent), validation_path=data.validation_path), validating=True)


def test_a_validation_set_loses_the_documents_that_training_reads_too(write_jsonl):
    path, other = write_jsonl(["ab", "shared"], "a.jsonl"), write_jsonl(["shared", "new"], "b.jsonl")
    words = [f"data.path={path}", "data.validation_fraction=0"]
    assert texts_of(open_run_text(compose([*words, f"validation.sets.b={other}"]), None).sets["b"]) == ["new"]
    with pytest.raises(UserError, match=r"Every validation document.*validation\.sets\.a"):
        open_run_text(compose([*words, f"validation.sets.a={path}"]), None)


def test_validation_text_may_be_named_like_a_test_set(write_jsonl, tmp_path):
    write_jsonl(["one"], "held/code.jsonl")
    write_jsonl(["two"], "held/wiki-test.jsonl")
    data = Data(path=write_jsonl(["ab"]), validation_path=str(tmp_path / "held"))
    assert texts_of(open_text(data, validating=True).held_out["validation"]) == ["one", "two"]


def test_a_run_finds_the_same_tokens_after_its_text_is_copied_or_its_mode_changes(write_jsonl, tmp_path):
    path = Path(write_jsonl([f"document {n}" for n in range(40)]))
    began_on = open_text(Data(path=str(path)), validating=False).mixture.fingerprint
    path.chmod(0o400)
    for found in (path, shutil.copy2(path, tmp_path / "copy.jsonl")):
        assert open_text(Data(path=str(found)), False, trained_on=began_on).mixture.fingerprint == began_on


def test_one_source_does_not_train_on_what_another_holds_out(write_jsonl, tmp_path):
    texts = [f"document {n}" for n in range(40)]
    prepare(write_jsonl(texts[:20], "a.jsonl"), tmp_path / "whole")
    sources = {"whole": Source(str(tmp_path / "whole")), "raw": Source(write_jsonl(texts, "b.jsonl"))}
    text = open_text(Data(sources=sources, validation_fraction=0.5), validating=True)
    assert set(texts_of(text.held_out["raw"])) == set(texts[20:]) - set(texts_of(text.mixture.corpora["raw"]))


def test_only_a_run_that_began_on_an_earlier_releases_reading_gets_it(tmp_path, monkeypatch):
    """The stored cache is from a release that ignored the labels."""
    cache = shutil.copytree(Path(__file__).parents[2] / "stored/version_1/cache", tmp_path / "cache")
    monkeypatch.setenv("TNL_CACHE", str(cache))
    data = Data(path=str(cache / "masked.jsonl"), validation_fraction=0)
    began_on = "87cb24db93a70031f35277ba00b77575a38fc0397a903e7a96c6f030a4f638ca"
    assert open_text(data, validating=False, trained_on=began_on).mixture.fingerprint == began_on
    new = open_text(data, validating=False).mixture
    assert new.chat is not None
    assert open_text(data, validating=False, trained_on=new.fingerprint).mixture.fingerprint == new.fingerprint


def test_a_model_that_was_trained_on_masked_ids_stops_where_its_answers_end(tmp_path, bpe_folder):
    tokenizer = AutoTokenizer.from_pretrained(bpe_folder, extra_special_tokens=["<done>"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    done = tokenizer.convert_tokens_to_ids("<done>")
    rows = [{"input_ids": [n, 7, 8, done], "completion_mask": [0, 0, 1, 1]} for n in range(2, 200)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = ["train.steps=3", f"data.tokenizer={tmp_path / 'tokenizer'}"]
    run_ranks(1, train, tmp_path / "a.jsonl", tmp_path / "run", *settings)
    model = load_pretrained(str(tmp_path / "run"), device="cpu").model
    assert model.generation_config.eos_token_id == [done, tokenizer.eos_token_id]


def test_an_experiment_opens_a_prepared_folder_and_text_beside_it_offline(tmp_path, text, bpe_folder, monkeypatch):
    corpus = prepare(str(text), tmp_path / "web", bpe_folder)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"looked up {host}"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    data = compose(["experiment=tnl_1b", f"data.sources.raw.path={text}", f"data.sources.web.path={corpus.path}"]).data
    assert open_text(data, validating=True).mixture.tokenizer_fingerprint == corpus.tokenizer_fingerprint


@pytest.mark.parametrize(
    ("data", "key"),
    [
        (Data(path="~nobody_here/x"), "data.path"),
        (Data(validation_path="~nobody_here/x"), "data.validation_path"),
        (Data(sources={"web": Source("~nobody_here/x")}), "data.sources.web.path"),
    ],
)
def test_an_impossible_path_is_named_by_its_key(data, key):
    with pytest.raises(UserError, match=f"{key}=~nobody_here/x"):
        open_text(data, validating=True)
