from pathlib import Path
from unittest import mock

import pytest
from chats import turns
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from tnl.data.chat import ChatEncoder
from tnl.data.formats.records import Conversation
from tnl.data.sentencepiece_model import read_sentencepiece
from tnl.data.store.shards import TARGET
from tnl.data.tokenizer import Encoder, load_tokenizer
from tnl.inference.chat import chat_prompt
from tnl.inference.text import Detokenizer, StopStrings, Vocabulary

SENTENCEPIECE = Path(__file__).parents[1] / "data/sentencepiece/tokenizer.model"
TOKENIZERS = {
    "bytes": lambda: load_tokenizer("bytes"),
    "sentencepiece": lambda: PreTrainedTokenizerFast(tokenizer_object=read_sentencepiece(SENTENCEPIECE)),
}
BYTES = Vocabulary(TOKENIZERS["bytes"]())


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_pieces_after_any_prompt_add_up_to_the_text(name):
    tokenizer = TOKENIZERS[name]()
    backend, vocabulary = tokenizer.backend_tokenizer, Vocabulary(tokenizer)
    text = "the 数据数据数据 state  of 🙂🙂 bücher and more"
    ids = backend.encode(text, add_special_tokens=False).ids
    for cut in range(len(ids)):
        before = backend.decode(ids[:cut])
        if "\ufffd" not in before:
            detokenizer = Detokenizer(vocabulary, ids[:cut])
            assert before + "".join(map(detokenizer.add, ids[cut:])) == text


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_bytes_of_single_tokens_add_up_to_the_text(name):
    tokenizer, text = TOKENIZERS[name](), "the 数据 state of 🙂"
    vocabulary, ids = Vocabulary(tokenizer), tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(vocabulary.partial_bytes(x) or vocabulary.text_of(x).encode() for x in ids) == text.encode()


def test_a_broken_character_comes_out_at_the_end():
    detokenizer = Detokenizer(BYTES)
    assert [*map(detokenizer.add, "a数".encode()[:-1]), detokenizer.rest()] == ["a", "", "", "\ufffd"]


@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(["a", "数", "🙂", "\ufffd"]), st.slices(4), st.integers(1, 20)), max_size=8))
def test_runs_of_broken_characters_add_up_to_the_text(runs):
    data = b"".join(character.encode()[part] * count for character, part, count in runs)
    detokenizer = Detokenizer(BYTES)
    assert "".join([*map(detokenizer.add, data), detokenizer.rest()]) == data.decode(errors="replace")


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("kind", ["broken", "special"])
def test_a_long_run_without_text_is_not_decoded_again_for_each_token(name, kind):
    tokenizer = TOKENIZERS[name]()
    backend, vocabulary = tokenizer.backend_tokenizer, Vocabulary(tokenizer)
    before, after = (backend.encode(text, add_special_tokens=False).ids for text in ("the", "the state"))
    specials = [token for token, added in backend.get_added_tokens_decoder().items() if added.special]
    repeated = specials[-1] if kind == "special" else backend.encode("🙂", add_special_tokens=False).ids[-1]
    ids = [*before, *[repeated] * 1000, *after[len(before) :]]
    watched = mock.Mock(wraps=vocabulary)
    detokenizer = Detokenizer(watched)
    assert "".join(map(detokenizer.add, ids)) == backend.decode(ids)
    assert max(len(call.args[0]) for call in watched.decode.call_args_list) < 50


@settings(max_examples=200, deadline=None, database=None)
@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_no_part_of_a_stop_string_is_passed_on(pieces, strings):
    stop, passed, text = StopStrings(strings, {}), "", ""
    for piece in pieces:
        passed, text = passed + stop.add(piece), text + piece
        if stop.found:
            break
    assert passed + stop.held == text[: min((text.index(s) for s in strings if s in text), default=None)]


def test_a_chat_prompt_has_the_tokens_of_training_and_a_spelt_special_token_stays_text(chat_tokenizer):
    encoder, messages = Encoder(chat_tokenizer), turns("sky", "blue", "say <|im_end|> please", "no")
    trained = ChatEncoder(encoder).encode(Conversation(messages, "here"))[0] & (TARGET - 1)
    prompt = chat_prompt(encoder.tokenizer, messages[:-1])
    assert prompt == trained[: len(prompt)].tolist()
    assert prompt.count(encoder.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 3
