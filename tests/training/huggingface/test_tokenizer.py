"""An export keeps all of its tokenizer, takes new tokens, and is not loaded with a tokenizer that does not fit."""

import shutil
from pathlib import Path

import pytest
import torch
from exports import exported, load_remote, train_each
from ranks import run_ranks
from transformers import AddedToken, AutoTokenizer

from tnl.common.errors import RunError
from tnl.data.tokenizer import Encoder, load_tokenizer
from tnl.training.huggingface.export import export
from tnl.training.huggingface.pretrained import load_pretrained

FORMATS = pytest.mark.parametrize("kind", ["tied", "llama"])
TEMPLATES = {
    "default": "{% for m in messages %}<|user|>{{ m.content }}{{ eos_token }}{% endfor %}",
    "tool_use": "{% for m in messages %}<tool>{{ m.content }}{% endfor %}",
}
PROMPT = torch.tensor([list(b"state")])


def copy_of(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / "copy"))


def allowed_ids(model):
    output = model.generate(PROMPT, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    return output.scores[0][0].isfinite().nonzero()[:, 0].tolist()


def test_all_that_a_tokenizer_carries_survives_in_both_formats(tmp_path, text, bpe_folder):
    original = AutoTokenizer.from_pretrained(
        bpe_folder,
        extra_special_tokens={"image_token": "<image>"},
        padding_side="left",
        truncation_side="left",
        model_max_length=500,
    )
    original.add_special_tokens({"extra_special_tokens": ["<|user|>", "<|assistant|>"], "mask_token": "<mask>"})
    original.add_tokens(["<tool>", AddedToken("Ünï", lstrip=True, single_word=True)])
    original.chat_template = TEMPLATES
    original.save_pretrained(tmp_path / "chat")
    shared = ["train.steps=1", f"data.tokenizer={tmp_path / 'chat'}"]
    runs = {tmp_path / "tnl": shared, tmp_path / "llama": ["model=llama_tiny", *shared]}
    run_ranks(1, train_each, text, runs)
    chat, sample = [{"role": "user", "content": "state"}], "<|user|>a Ünï<tool><image><mask>"
    for run in runs:
        export(run, tmp_path / "out", overwrite=True)
        for kept in (AutoTokenizer.from_pretrained(tmp_path / "out"), load_pretrained(str(run)).tokenizer):
            assert kept.chat_template == TEMPLATES
            assert kept.apply_chat_template(chat) == original.apply_chat_template(chat)
            assert kept.extra_special_tokens == ["<|user|>", "<|assistant|>"]
            assert sorted(kept.all_special_tokens) == sorted(original.all_special_tokens)
            assert (kept.image_token, kept.mask_token, kept.pad_token) == ("<image>", "<mask>", "<pad>")
            assert (kept.padding_side, kept.truncation_side, kept.model_max_length) == ("left", "left", 500)
            for token, added in original.added_tokens_decoder.items():
                assert repr(kept.added_tokens_decoder[token]) == repr(added)
            assert kept.encode(sample) == original.encode(sample)


@FORMATS
def test_an_untouched_export_generates_only_what_the_run_could_spell(kind):
    for model in (load_remote(exported(kind).folder), load_pretrained(str(exported(kind).folder), device="cpu").model):
        assert model.config.vocab_size == 384
        assert allowed_ids(model) == list(range(257))


@FORMATS
def test_a_token_added_after_the_export_is_generated_once_it_is_learnt(tmp_path, kind):
    model, tokenizer = load_remote(exported(kind).folder), load_tokenizer(str(exported(kind).folder))
    tokenizer.add_tokens(["<new>"])
    new = tokenizer.convert_tokens_to_ids("<new>")
    model.resize_token_embeddings(len(tokenizer))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(200):
        log_p = model(PROMPT).logits[0, -1].log_softmax(0)[new]
        if log_p.exp() > 0.99:
            break
        optimizer.zero_grad()
        log_p.neg().backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for tuned in (model, load_remote(tmp_path), load_pretrained(str(tmp_path), device="cpu").model):
        assert tokenizer.decode(tuned.generate(PROMPT, max_new_tokens=1)[0]) == "state<new>"
        assert allowed_ids(tuned) == [*range(257), new]


@pytest.mark.parametrize(("tokens", "multiple", "allowed"), [(259, 128, 259), (400, 128, 400), (None, 256, 257)])
def test_resizing_keeps_the_ban_on_what_is_still_padding_and_a_ban_of_the_users(tokens, multiple, allowed):
    model = load_remote(exported().folder)
    model.generation_config.suppress_tokens.append(0)
    model.resize_token_embeddings(tokens, pad_to_multiple_of=multiple)
    assert allowed_ids(model) == list(range(1, allowed))


def test_a_token_added_within_the_padding_is_allowed_on_loading(tmp_path):
    folder = copy_of(exported().folder, tmp_path)
    tokenizer = load_tokenizer(str(folder))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    assert allowed_ids(load_pretrained(str(folder), device="cpu").model) == list(range(258))


@FORMATS
def test_a_tokenizer_with_more_ids_than_the_model_is_refused(tmp_path, kind):
    folder = copy_of(exported(kind).folder, tmp_path)
    tokenizer = load_tokenizer(str(folder))
    tokenizer.add_tokens([f"<{number}>" for number in range(385 - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    with pytest.raises(RunError, match="385 ids, and its model only 384"):
        load_pretrained(str(folder))


@pytest.mark.parametrize("source", ["folder", "run"])
def test_another_tokenizer_of_the_same_size_is_refused(tmp_path, source):
    folder = copy_of(getattr(exported(), source), tmp_path)
    [file] = folder.rglob("tokenizer.json")
    file.write_text(file.read_text().replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97'))
    with pytest.raises(RunError, match=r"is not the .* trained with"):
        load_pretrained(str(folder))


def test_a_llamas_names_for_its_padding_do_not_make_it_another_tokenizer():
    assert Encoder(str(exported("llama").folder)).fingerprint == Encoder("bytes").fingerprint
