"""Under each template that TRL ships, an answer is trained after its own generation prompt, through its stop token."""

import importlib.util
import itertools
import json
from datetime import datetime
from pathlib import Path
from unittest import mock

import pytest
from chats import CALL, TOOLS, answer_texts, prompts_and_answers, turns, write_tokenizer_for
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import chat_template_utils

from tnl.data.errors import DataError
from tnl.data.ingest.prepare import prepare
from tnl.training.huggingface.tokenizer import run_tokenizer

TEMPLATES = Path(importlib.util.find_spec("trl").submodule_search_locations[0]) / "chat_templates"
TALK = [
    {"role": "user", "content": "Question one"},
    {"role": "assistant", "content": "Answer one", "reasoning_content": "Thought one"},
    {"role": "user", "content": "Question two"},
    {"role": "assistant", "content": "", "reasoning_content": "Thought two", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": "Rain"},
    {"role": "assistant", "content": "Answer two", "reasoning_content": "Thought three"},
    {"role": "user", "content": "Question three"},
    {"role": "assistant", "content": "Answer three"},
]


def source_of(name):
    if not (TEMPLATES / f"{name}.jinja").exists():
        pytest.skip(f"this TRL has no template {name}")
    return (TEMPLATES / f"{name}.jinja").read_text()


@pytest.fixture
def prepared(tmp_path):
    numbers = itertools.count()

    def make(name, messages, **columns):
        folder = tmp_path / str(next(numbers))
        tokenizer = write_tokenizer_for(source_of(name), folder / "tokenizer")
        (folder / "chat.jsonl").write_text(json.dumps({"messages": messages, **columns}))
        corpus = prepare(str(folder / "chat.jsonl"), folder / "corpus", tokenizer)
        return corpus, AutoTokenizer.from_pretrained(corpus.tokenizer_dir)

    return make


NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
NO_TOOLS = ("idefics2", "idefics3", "llava_next", "smolvlm")  # these vision models' templates take content as parts
ARGUMENTS = '{"city": "Oslo"}'
AS_TEXT = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Thought {}<|end|><|start|>assistant"
# What each model writes for the first answer, the tool call and the last answer of TALK, by its publisher's format.
EXPECTED = {
    "llama3": ["Answer one<|eot_id|>", f"{AS_TEXT}<|eot_id|>", "Answer three<|eot_id|>"],
    "llama3_2": [
        "Answer one<|eot_id|>",
        f'{{"name": "weather", "parameters": {ARGUMENTS}}}<|eot_id|>',
        "Answer three<|eot_id|>",
    ],
    "qwen3": [
        "<think>\nThought one\n</think>\n\nAnswer one<|im_end|>",
        f"<think>\nThought two\n</think>\n\n{AS_TEXT}<|im_end|>",
        "<think>\n\n</think>\n\nAnswer three<|im_end|>",
    ],
    "gemma3": ["Answer one<end_of_turn>", f"{AS_TEXT}<end_of_turn>", "Answer three<end_of_turn>"],
    "gemma4_v7": [
        "Answer one<turn|>",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
        "Answer three<turn|>",
    ],
    "glm4_7": [
        "Thought one</think>Answer one<|user|>",
        "Thought two</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
        "<|observation|>",
        "</think>Answer three<|user|>",
    ],
    "deepseekv3": [
        "Thought one\n</think>\n\nAnswer one<｜end▁of▁sentence｜>",
        "Thought two\n</think>\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
        "\n</think>\n\nAnswer three<｜end▁of▁sentence｜>",
    ],
    "gptoss": [
        ANALYSIS.format("one") + "<|channel|>final<|message|>Answer one<|return|>",
        ANALYSIS.format("two") + f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
        "<|channel|>final<|message|>Answer three<|return|>",
    ],
    "phi3": ["Answer one<|end|>", f"{AS_TEXT}<|end|>", "Answer three<|end|>"],
}


def as_transformers_takes_them(messages, name):
    """DeepSeek-V3's templates take a call's arguments only as a string, and gpt-oss's reads `thinking`."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning"] = message["reasoning_content"]
        if name.startswith("deepseekv3") and "training" not in name:
            for call in message.get("tool_calls", []):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if name.removesuffix("_training") in NO_TOOLS:
            message["content"] = [{"type": "text", "text": message["content"]}]
    return messages


def check_prompts(corpus, messages, name, **settings):
    """Each run of targets follows the ids that transformers gives as its prompt with the exported tokenizer."""
    exported = run_tokenizer(corpus.path, corpus.chat)
    messages = as_transformers_takes_them(messages, name)
    histories = [messages[:index] for index, message in enumerate(messages) if message["role"] == "assistant"]
    expected = exported.apply_chat_template(histories, add_generation_prompt=True, return_dict=False, **settings)
    assert [prompt for prompt, _ in prompts_and_answers(corpus)] == expected


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.endswith("_training")) for name in NAMES]
)
@pytest.mark.sampled(2)
def test_each_answer_follows_the_exports_prompt_and_ends_with_a_stop_token(name, prepared):
    messages, tools = TALK, TOOLS
    if name.removesuffix("_training") in NO_TOOLS:
        with pytest.raises(DataError, match=r"The chat template of .*tokenizer .* no place for tools"):
            prepared(name, TALK, tools=TOOLS)
        messages, tools = TALK[:3] + TALK[5:], None
    corpus, tokenizer = prepared(name, messages, tools=tools)
    texts = answer_texts(corpus, tokenizer)
    if name in EXPECTED:
        assert [*texts[:2], texts[3]] == EXPECTED[name]
    check_prompts(corpus, messages, name, tools=tools)
    answers = [message for message in messages if message["role"] == "assistant"]
    for message, text, (_, ids) in zip(answers, texts, prompts_and_answers(corpus), strict=True):
        assert (message["content"] or "Oslo") in text
        assert "Question" not in text and "Rain" not in text
        assert [token in corpus.chat["stop_ids"] for token in ids] == [False] * (len(ids) - 1) + [True]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4_v5", "deepseekv3"])
def test_a_long_conversation_has_the_prompts_that_whole_renderings_give(name, prepared):
    messages = json.loads(json.dumps(TALK * 2 + TALK[2:3] + TALK[3:5] * 6 + TALK[5:] + TALK[:2]))
    for index, message in enumerate(messages):
        message["content"] += str(index) if message["content"] else ""
    check_prompts(prepared(name, messages, tools=TOOLS)[0], messages, name, tools=TOOLS)


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_ten_times_the_turns_render_about_ten_times_the_messages(name, prepared):
    rendered = []
    apply = PreTrainedTokenizerBase.apply_chat_template
    for count in (40, 400):
        with mock.patch.object(PreTrainedTokenizerBase, "apply_chat_template", autospec=True, side_effect=apply) as spy:
            prepared(name, turns(*map(str, range(count))))
        rendered.append(sum(len(call.args[1]) for call in spy.call_args_list))
    assert rendered[1] < 12 * rendered[0]


@pytest.mark.parametrize("name", ["gptoss", "llama3_2"])
def test_a_template_with_a_clock_gives_the_same_corpus_and_prompts_on_another_day(name, prepared):
    today, _ = prepared(name, TALK[:2])
    with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: datetime(2040, 1, 2))):
        assert prepared(name, TALK[:2])[0].fingerprint == today.fingerprint
        check_prompts(today, TALK[:2], name)


def test_chat_template_kwargs_turn_on_a_thinking_mode(prepared, caplog):
    assert answer_texts(*prepared("qwen3_5_nothink", TALK[:2])) == ["Answer one<|im_end|>"]
    assert "enable_thinking" in caplog.text
    corpus, tokenizer = prepared("qwen3_5_nothink", TALK[:2], chat_template_kwargs={"enable_thinking": True})
    assert answer_texts(corpus, tokenizer) == ["Thought one\n</think>\n\nAnswer one<|im_end|>"]
    check_prompts(corpus, TALK[:2], "qwen3_5_nothink", enable_thinking=True)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_5_think", "deepseekv4_1_flash"])
def test_a_thought_inside_the_content_is_trained_like_one_in_its_own_key(name, prepared):
    inline = turns("Question one", "<think>\nThought one\n</think>\n\nAnswer one")
    [text] = answer_texts(*prepared(name, inline))
    assert [text] == answer_texts(*prepared(name, TALK[:2]))
    assert text.startswith("Thought one")


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_parallel_calls_are_all_trained_under_a_template_that_takes_one_at_a_time(name, prepared):
    other = {"id": "ihgfedcba", "type": "function", "function": {"name": "clock", "arguments": {}}}
    time = {"role": "tool", "tool_call_id": other["id"], "content": "Noon"}
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    parallel = [TALK[0], call | {"tool_calls": [CALL, other]}, time, TALK[4], TALK[7]]
    serial = [TALK[0], call, TALK[4], call | {"tool_calls": [other]}, time, TALK[7]]
    assert prepared(name, parallel)[0].fingerprint == prepared(name, serial)[0].fingerprint
