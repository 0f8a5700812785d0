"""`tnl tokenizer` trains a tokenizer that gives any text back, and that training and chat can use."""

import json
import re
from collections import Counter
from itertools import count, product
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tnl.common.errors import ConfigError
from tnl.configs.schema import Data, Source
from tnl.data.bpe import Sample
from tnl.data.cache import open_corpus
from tnl.data.chat import ChatEncoder
from tnl.data.draws import RESERVED_FRACTION, draw
from tnl.data.errors import DataError
from tnl.data.formats.conversations import make_conversation
from tnl.data.ingest.prepare import prepare
from tnl.data.origins.sources import find_parts
from tnl.data.store.shards import TARGET
from tnl.data.tokenizer import PROBE, Encoder
from tnl.scripts.tokenizer import main
from tnl.training.feeding.text import open_text

SOURCE = Path(json.__file__).with_name("decoder.py")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    main([f"source={SOURCE}", "size=512", f"out={out}"])
    return str(out)


def test_it_has_the_size_compresses_its_text_and_gives_any_text_back(trained):
    tokenizer, encoder, code = AutoTokenizer.from_pretrained(trained), Encoder(trained), SOURCE.read_text()
    assert len(tokenizer) == encoder.vocab_size == 512
    assert len(tokenizer.encode(code)) < len(code) / 2
    for text in (code, PROBE, "<|im_end|> <|endoftext|><think> x </think>\n", "हिन्दी \0"):
        *ids, end = encoder.encode([text])[0].tolist()
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
        assert end == tokenizer.eos_token_id
        assert encoder.utf8(encoder.encode([text * 20])[0]) == text.encode() * 20
    assert len(tokenizer.encode("1234567")) == 7


def test_the_same_text_gives_the_same_tokenizer_however_it_was_saved(trained, tmp_path):
    (tmp_path / "windows.txt").write_bytes(SOURCE.read_text().replace("\n", "\r\n").encode("utf-16"))
    main([f"source={tmp_path / 'windows.txt'}", "size=512", f"out={tmp_path / 'again'}"])
    assert Encoder(str(tmp_path / "again")).fingerprint == Encoder(trained).fingerprint


def test_its_template_is_chatml_and_only_the_answer_is_a_target(trained):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}]
    tokenizer = AutoTokenizer.from_pretrained(trained)
    prompt = tokenizer.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=True)
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    [stored] = ChatEncoder(Encoder(trained)).encode(make_conversation(messages, "here"))
    targets = [token - TARGET for token in stored.tolist() if token >= TARGET]
    assert tokenizer.decode(targets) == "<think>\nHm\n</think>\n\nYes<|im_end|>"
    assert tokenizer.convert_ids_to_tokens([targets[0], targets[-1]]) == ["<think>", "<|im_end|>"]


def test_a_sample_comes_from_all_files_in_proportion_to_their_size(write_jsonl, tmp_path):
    write_jsonl(["a" * 100] * 600, "corpus/a.jsonl")
    write_jsonl(["b" * 100] * 200, "corpus/b.jsonl")
    for number in range(200):
        write_jsonl(["c" * 100], f"corpus/c{number}.jsonl")
    parts = find_parts(str(tmp_path / "corpus"), None, None, "train")
    assert Counter("".join(Sample(parts, 10_000))) == pytest.approx({"a": 6000, "b": 2000, "c": 2000}, abs=200)
    assert len("".join(Sample(parts, 200_000))) == 100_000


def own_words(number):
    """Returns documents that each repeat a word of their own, which training on them makes into one token."""
    return [f" {a}{b}{a}" * 20 for a, b in product("abcdefghijklmnopqrst", repeat=2)][:number]


def decoded(corpus):
    tokenizer = AutoTokenizer.from_pretrained(corpus.tokenizer_dir)
    return {tokenizer.decode(document[:-1]) for document in corpus.documents()}


def train_on_every_word(source, out):
    with pytest.raises(DataError, match="set size") as refusal:
        main([f"source={source}", f"out={out}"])
    main([f"source={source}", re.search(r"size=\d+", str(refusal.value))[0], f"out={out}"])
    return AutoTokenizer.from_pretrained(out)


@pytest.mark.parametrize(("documents", "fraction"), [(400, 0.02), (400, 0.1), (40, 1e-6)])
def test_it_never_reads_a_document_that_is_held_out_later(write_jsonl, tmp_path, documents, fraction):
    source = write_jsonl(own_words(documents))
    tokenizer = train_on_every_word(source, tmp_path / "tokenizer")
    read = {text for text in own_words(documents) if len(tokenizer.encode(text)) == 20}
    assert len(read) > 0.8 * documents
    corpus = open_corpus(source, str(tmp_path / "tokenizer"), validation_fraction=fraction)
    held_out = decoded(corpus.validation)
    assert len(held_out) == pytest.approx(max(1, fraction * documents), rel=0.5) and not held_out & read
    with_saved_copy = prepare(source, tmp_path / "again", str(corpus.tokenizer_dir), validation_fraction=fraction)
    assert decoded(with_saved_copy.validation) == held_out


def test_a_reserved_document_that_is_most_of_the_text_is_read_and_trained_on(write_jsonl, tmp_path):
    large = next(text for n in count(500) if draw((text := " zebra" * n).encode()) < RESERVED_FRACTION)
    source = write_jsonl([large, *own_words(2)])
    assert len(train_on_every_word(source, tmp_path / "tokenizer").encode(" zebra")) == 1
    assert large in decoded(open_corpus(source, str(tmp_path / "tokenizer"), validation_fraction=1e-6))


def test_a_source_that_was_split_without_the_tokenizers_config_cannot_leak_into_another(trained, write_jsonl, tmp_path):
    source = write_jsonl(own_words(200))
    options = {"end_token": "<|endoftext|>", "validation_fraction": 0.5}
    prepare(source, tmp_path / "bare", f"{trained}/tokenizer.json", **options)
    prepare(source, tmp_path / "whole", trained, **options)
    text = open_text(Data(sources={name: Source(str(tmp_path / name)) for name in ("bare", "whole")}), validating=True)
    bare, whole = (corpus.num_documents for corpus in text.mixture.corpora.values())
    trained_on = set().union(*map(decoded, text.mixture.corpora.values()))
    assert max(bare, whole) < len(trained_on)
    assert [corpus.num_documents for corpus in text.held_out.values()] == [200 - len(trained_on)] * 2


def test_conversations_give_their_messages(tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"prompt": "Why?", "completion": "So."}))
    assert list(Sample(find_parts(str(tmp_path / "chat.jsonl"), None, None, "train"), 100)) == ["Why?", "So."]


def test_a_refusal_names_the_fix_and_leaves_the_folder_as_it_was(trained, write_jsonl, tmp_path):
    out = f"out={tmp_path / 'out'}"
    with pytest.raises(DataError, match=r"set size=\d+ or less") as refusal:
        main([f"source={SOURCE}", out])
    with pytest.raises(DataError, match="has no text"):
        main([f"source={write_jsonl([' '])}", out])
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": 5}\n')
    with pytest.raises(DataError, match=r"bad\.jsonl.*2"):
        main([f"source={tmp_path / 'bad.jsonl'}", out])
    prepare(str(SOURCE), tmp_path / "tokens")
    with pytest.raises(ConfigError, match="holds tokens already"):
        main([f"source={tmp_path / 'tokens'}", out])
    with pytest.raises(DataError, match="is not empty"):
        main([f"source={SOURCE}", "size=300", f"out={trained}"])
    assert not (tmp_path / "out").exists() and Encoder(trained).vocab_size == 512
    main([f"source={SOURCE}", re.search(r"size=\d+", str(refusal.value))[0], out])
