import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from tnl.data import tokenizer as tokenizer_module
from tnl.data.errors import DataError
from tnl.data.tokenizer import Encoder, load_tokenizer


def save(folder, model, pre_tokenizer, **special):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return str(folder)


def test_saved_bytes_tokenizer_gives_utf8_under_plain_transformers(tmp_path):
    load_tokenizer("bytes").save_pretrained(tmp_path)
    plain = AutoTokenizer.from_pretrained(tmp_path)
    text = "".join(map(chr, range(0x800))) + " 数据 , don 't 🙂"
    assert plain(text)["input_ids"] == list(text.encode())
    assert plain.decode(list(text.encode())) == text
    assert (len(plain), plain.eos_token_id, plain.bos_token_id, plain.pad_token_id) == (257, 256, 256, 256)
    assert Encoder(str(tmp_path)).fingerprint == Encoder("bytes").fingerprint


@pytest.mark.parametrize("kind", ["bytes", "bpe", "unigram", "python"])
def test_text_that_spells_a_special_token_stays_text(kind, bpe_folder, tmp_path):
    text = "a</s>b<pad><|endoftext|>"
    if kind == "unigram":
        pieces = [("<unk>", 0.0), ("</s>", 0.0), ("<pad>", 0.0), *((char, -5.0) for char in sorted(set(text)))]
        save(tmp_path, models.Unigram(pieces, 0), None, eos_token="</s>", pad_token="<pad>", unk_token="<unk>")
    if kind == "python":
        ByT5Tokenizer().save_pretrained(tmp_path)
    encoder = Encoder({"bytes": "bytes", "bpe": bpe_folder}.get(kind, str(tmp_path)))
    *ids, last = encoder.encode([text])[0].tolist()
    assert last == encoder.eos_token_id
    assert not set(ids) & set(encoder.tokenizer.all_special_ids)
    assert "".join(encoder.tokenizer.convert_ids_to_tokens(ids)) == text


@pytest.mark.parametrize("merges_span_words", [False, True])
def test_long_documents_get_the_tokens_of_one_call(merges_span_words, bpe_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "PIECE_CHARS", 150)
    folder, text = bpe_folder, json.__doc__
    if merges_span_words:
        model = models.BPE({"a": 0, "b": 1, " ": 2, "a ": 3}, [("a", " ")])
        folder, text = save(tmp_path, model, None, eos_token="</s>"), "a ba ab  a b " * 200
    plain, texts = AutoTokenizer.from_pretrained(folder), ["a b", text, "b"]
    expected = [[*plain.encode(text, add_special_tokens=False), plain.eos_token_id] for text in texts]
    assert [ids.tolist() for ids in Encoder(folder).encode(texts)] == expected


def test_ids_above_16_bits_are_stored_whole(make_corpus, tmp_path):
    model = models.WordLevel({f"w{n}": n for n in range(66_000)}, unk_token="w0")
    folder = save(tmp_path / "large", model, pre_tokenizers.WhitespaceSplit(), eos_token="</s>")
    corpus = make_corpus(["w65999 w7"], tokenizer=folder)
    assert [document.tolist() for document in corpus.documents()] == [[65_999, 7, 66_000]]
    assert corpus.vocab_size == 66_001


def test_unusable_tokenizers_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"data\.tokenizer"):
        load_tokenizer(str(tmp_path))
    model, words = models.WordLevel({"a": 0, "?": 1}, unk_token="?"), pre_tokenizers.WhitespaceSplit()
    with pytest.raises(DataError, match="no end-of-text token"):
        load_tokenizer(save(tmp_path / "none", model, words))
    with pytest.raises(DataError, match="ordinary text 'a b'"):
        Encoder(save(tmp_path / "shared", model, words, eos_token="?", unk_token="?")).encode(["a b"])
