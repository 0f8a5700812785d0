"""An export prompts as its training did, and keeps the context and the stop tokens of all training before it."""

import json
import shutil
from pathlib import Path

import pytest
from chats import CHATML, TOOLS, prompts_and_answers, turns, write_tokenizer_for
from ranks import run_ranks
from runs import SMALL, commands
from transformers import AutoTokenizer

from tnl.common.errors import RunError
from tnl.data.ingest.prepare import prepare
from tnl.data.store.corpus import Corpus
from tnl.training.huggingface import export as export_module
from tnl.training.huggingface.export import export
from tnl.training.huggingface.pretrained import document_start, load_pretrained

# Like Llama 3's, this template opens with the BOS token. Like gpt-oss's, it ends some answers with another token.
TEMPLATE = "{{ bos_token }}" + CHATML.replace("'<|im_end|>\\n'", "('<|call|>' if message.name else '<|im_end|>')")
TALKS = [
    {"messages": turns("sky", "blue"), "tools": TOOLS},
    {"messages": [*turns("snow"), {"role": "assistant", "content": "white", "name": "caller"}]},
]
SHORT = ["train.seq_len=16", "train.steps=2", "train.batch_size=2", "schedule.warmup_steps=1", "validation.every=0"]


def train_all(root, text):
    """A chat run and its export, followed by runs on text that start from each."""
    chat = ["data.path=chats", *SMALL, *SHORT, "train.seq_len=320", "run.dir=chat"]
    said = commands(root, chat)
    export(root / "chat", root / "source", max_length=8192)
    shutil.copytree(root / "source", root / "export")
    tuned = ["run.init_from=source", f"data.path={text}", *SHORT, "wandb.mode=disabled", "run.dir=resumed"]
    branch = ["run.branch_from=chat", f"data.path={text}", "train.seq_len=16", "train.steps=3", "run.dir=branch"]
    said += commands(root, [*tuned, "run.stop_at_step=1"], branch)
    shutil.rmtree(root / "source")
    return said + commands(root, ["run.dir=resumed"])


@pytest.fixture(scope="module")
def root(tmp_path_factory, text):
    root = tmp_path_factory.mktemp("lineage")
    tokenizer = write_tokenizer_for(TEMPLATE, root / "tokenizer")
    (root / "chats.jsonl").write_text("".join(json.dumps(talk) + "\n" for talk in TALKS))
    prepare(str(root / "chats.jsonl"), root / "chats", tokenizer)
    # The text is prepared with the same vocabulary, and no template.
    bare = shutil.copytree(tokenizer, root / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    prepare(str(text), root / "text", str(bare))
    [said] = run_ranks(1, train_all, root, root / "text")
    assert "Resumed from step 1" in said[-1], said
    return root


def stop_tokens(model, tokenizer):
    return tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id)


def test_the_export_prompts_with_the_ids_that_training_read(root):
    corpus = prepare(str(root / "chats.jsonl"), root / "chats", str(root / "tokenizer"))
    tokenizer = AutoTokenizer.from_pretrained(root / "export", trust_remote_code=True)
    for talk, (trained, _) in zip(TALKS, prompts_and_answers(corpus), strict=True):
        settings = {"tools": talk.get("tools"), "add_generation_prompt": True, "return_dict": False}
        assert tokenizer.apply_chat_template(talk["messages"][:1], **settings) == trained
        assert tokenizer.decode(trained[0]) == "<s>"


def test_generation_stops_at_every_token_that_ends_a_target(root):
    assert stop_tokens(*load_pretrained(str(root / "export"))[:2]) == ["<|im_end|>", "<|call|>", "</s>"]


@pytest.mark.parametrize(("run", "context"), [("resumed", 8192), ("branch", 320)])
@pytest.mark.parametrize("is_exported", [False, True])
def test_training_on_short_text_keeps_the_context_the_stop_tokens_and_the_template(
    root, tmp_path, run, context, is_exported
):
    if is_exported:
        export(root / run, tmp_path)
    model, tokenizer, *_ = load_pretrained(str(tmp_path if is_exported else root / run))
    assert model.config.max_position_embeddings == context
    assert stop_tokens(model, tokenizer) == ["<|im_end|>", "<|call|>", "</s>"]
    prompt = tokenizer.apply_chat_template(turns("sky"), add_generation_prompt=True, tokenize=False)
    assert prompt == "<s><|im_start|>user\nsky<|im_end|><|im_start|>assistant\n"


def test_a_run_on_text_hands_the_template_to_conversations_that_use_its_tokenizer(root, tmp_path):
    again = prepare(str(root / "chats.jsonl"), tmp_path / "again", str(root / "branch" / "tokenizer"))
    assert again.fingerprint == Corpus(root / "chats").fingerprint


def test_scoring_opens_a_document_with_end_of_text_as_training_did(root):
    model, tokenizer, *_ = load_pretrained(str(root / "resumed"))
    assert tokenizer.decode(document_start(model, tokenizer)) == "</s>"


def test_an_export_whose_prompt_differs_from_trainings_is_not_written(root, tmp_path, monkeypatch):
    save = export_module._save

    def save_with_another_first_token(model, tokenizer, *arguments):
        tokenizer.bos_token = tokenizer.eos_token
        return save(model, tokenizer, *arguments)

    monkeypatch.setattr(export_module, "_save", save_with_another_first_token)
    with pytest.raises(RunError, match="other ids than those that training read"):
        export(root / "chat", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_run_whose_template_was_edited_is_refused(root, tmp_path):
    run = Path(shutil.copytree(root / "chat", tmp_path / "run"))
    (run / "tokenizer" / "chat_template.jinja").write_text(CHATML)
    with pytest.raises(RunError, match="is not the one that the run trained with"):
        load_pretrained(str(run))
