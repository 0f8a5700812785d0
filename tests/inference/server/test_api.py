"""The server's replies, on a loopback port and through the clients that people use."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from exports import exported
from serving import CHAT, GREEDY, KEY, MESSAGES, REFUSALS, answer, generated, send

from tnl.eval.reports.scores import named_scores
from tnl.eval.scoring import harness
from tnl.inference.engine import Engine
from tnl.inference.server.access import Settings
from tnl.inference.server.running import in_background
from tnl.scripts.eval import main as evaluate

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of the completions route


def test_a_completion_is_generates_whole_and_streamed(served):
    whole = served.client.completions.create(**GREEDY, logprobs=2)
    [choice] = whole.choices
    assert (choice.text, choice.finish_reason) == (generated(served, "state: de"), "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (9, 24, 33)
    assert "".join(choice.logprobs.tokens) == choice.text and choice.logprobs.text_offset == list(range(24))
    assert choice.logprobs.token_logprobs == [max(top.values()) for top in choice.logprobs.top_logprobs]

    *chunks, last = served.client.completions.create(
        **GREEDY, logprobs=2, stream=True, stream_options={"include_usage": True}
    )
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.text for part in parts) == choice.text
    assert [x for part in parts for x in part.logprobs.token_logprobs] == choice.logprobs.token_logprobs
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"] and len(parts) > 1
    assert last.usage == whole.usage
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve("tiny").id]


def test_a_chat_goes_through_the_template_whole_and_streamed(served):
    settings = {"model": "tiny", "messages": MESSAGES, "max_completion_tokens": 24, "temperature": 0}
    [choice] = served.client.chat.completions.create(**settings, logprobs=True, top_logprobs=3).choices
    assert choice.message.content == generated(served, "User:\nstate\n\nAssistant:\n")
    first = choice.logprobs.content[0]
    assert [top.logprob for top in first.top_logprobs[:1]] == [first.logprob] and len(first.top_logprobs) == 3
    stop = choice.message.content[5:7]
    with served.client.chat.completions.stream(**settings, stop=stop) as stream:
        [streamed] = stream.get_final_completion().choices
    assert (streamed.message.role, streamed.finish_reason) == ("assistant", "stop")
    assert streamed.message.content == choice.message.content.partition(stop)[0]


def test_a_seed_repeats_its_choices_whatever_else_runs(served):
    def texts(seed):
        reply = served.client.completions.create(model="tiny", prompt=["a", "b"], n=2, seed=seed, temperature=1.5)
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3] and reply.usage.prompt_tokens == 2
        return [choice.text for choice in reply.choices]

    with ThreadPoolExecutor(3) as threads:
        first, other, again = threads.map(texts, [1, 9, 1])
    assert first == again != other and first[0] != first[1]


def test_a_repeated_prompt_is_counted_as_cached_and_echo_gives_it_as_typed(served):
    prompt = "bücher <|endoftext|> " * 9
    settings = GREEDY | {"prompt": prompt, "echo": True, "extra_body": {"prompt_cache_key": "mine"}}
    first, second = (served.client.completions.create(**settings) for _ in range(2))
    assert second.choices[0].text == first.choices[0].text == prompt + generated(served, prompt)
    assert second.usage.prompt_tokens_details.cached_tokens == second.usage.prompt_tokens - 1


def test_the_harness_scores_through_the_server_as_tnl_eval_does(served, tmp_path, monkeypatch):
    from lm_eval import simple_evaluate

    questions = [f"state: {word}" for word in ("de", "ga", "no", "la", "he")]
    quiz = [
        {"query": query, "choices": ["decay", "gate", "a norm"], "gold": n % 3} for n, query in enumerate(questions)
    ]
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, quiz)))
    items = [{"q": query, "a": generated(served, query, 8) + "x" * (n % 2)} for n, query in enumerate(questions)]
    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "items.jsonl")}}}
    common |= {"test_split": "test", "doc_to_text": "{{q}}", "doc_to_target": "{{a}}", "target_delimiter": ""}
    tasks = {
        "write": {"output_type": "generate_until", "generation_kwargs": {"until": ["###"], "max_gen_toks": 8}},
        "last": {"output_type": "loglikelihood"},
    }
    for name, own in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **own}))
    names = [str(tmp_path / name) for name in ("quiz.jsonl", "write.yaml", "last.yaml")]
    evaluate([f"model={exported().folder}", f"tasks=[{','.join(names)}]", f"out={tmp_path}/out", "device=cpu"])
    expected = named_scores(json.loads((tmp_path / "out/results.json").read_text())["tasks"])

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    loaded = harness.load_tasks(harness.plan_tasks(names, None, tmp_path / "tasks"), include_path=None)
    url = f"http://127.0.0.1:{served.port}/v1/completions"
    results = simple_evaluate(
        "local-completions",
        {"model": "tiny", "base_url": url, "tokenizer": str(exported().folder), "max_retries": 1},
        tasks=[task for own, _ in loaded for task in own],
        batch_size=4,
        task_manager=harness._task_manager([], None),
        bootstrap_iters=0,
    )["results"]
    found = {name: results[task][f"{metric}{'' if ',' in metric else ',none'}"] for name in expected
             for task, metric in [name.split("/")]}  # fmt: skip
    assert found == pytest.approx(expected, rel=1e-5)
    assert expected["write/exact_match"] == 0.6 and len(expected) == 5


@pytest.mark.parametrize("body, status, words", REFUSALS, ids=[words for *_, words in REFUSALS])
def test_a_refusal_comes_in_openais_format_and_names_its_cause(served, body, status, words):
    found, reply = answer(served, body)
    assert (found, set(reply["error"])) == (status, {"message", "type", "param", "code"})
    assert words in reply["error"]["message"]


@pytest.mark.parametrize("stop", ["<|endoftext|>", "<|endoftext|><|endoftext|>"])
def test_a_stop_string_may_spell_special_tokens(served, stop):
    body = {"prompt": "a", "logit_bias": {"256": 100}, "ignore_eos": True, "stop": [stop, "text"]}
    _, reply = answer(served, body)
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("", "stop")
    assert reply["usage"]["completion_tokens"] == stop.count("<")


def test_a_token_that_is_part_of_a_character_has_its_own_bytes(served):
    settings = {"model": "tiny", "messages": MESSAGES, "max_tokens": 3, "logprobs": True, "top_logprobs": 20}
    model = copy.deepcopy(served.engine.model)
    with torch.no_grad():
        model.lm_head.weight[128:256] = model.lm_head.weight[:128]  # which makes each byte as likely as an ASCII one
    with in_background(Engine(model, served.engine.tokenizer), Settings(("tiny",), KEY, 2**17, sequences=1)) as port:
        client = served.client.with_options(base_url=f"http://127.0.0.1:{port}/v1")
        [choice] = client.chat.completions.create(**settings, logit_bias={0xE2: 100}).choices
    assert [token.bytes for token in choice.logprobs.content] == [[0xE2]] * 3
    spelt = {top.token: top.bytes for top in choice.logprobs.content[0].top_logprobs}
    parts = {token: x for token, x in spelt.items() if token.startswith("bytes:")}
    assert len(parts) >= 5 and all(token == f"bytes:\\x{byte:02x}" for token, [byte] in parts.items())
    assert list("\ufffd".encode()) not in spelt.values()


def test_every_chunk_before_the_usage_has_a_null_one(served):
    with closing(send(served, GREEDY | {"stream": True, "stream_options": {"include_usage": True}})) as connection:
        *events, _done = connection.getresponse().read().strip().split(b"\n\n")
    *earlier, last = (json.loads(event.removeprefix(b"data: "))["usage"] for event in events)
    assert set(earlier) == {None} and last["completion_tokens"] == 24


HARMLESS = [
    {"top_p": 0, "temperature": 1.5},
    {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
    {"functions": [], "function_call": "none", "tool_choice": "none"},
    {"store": False},
    {"response_format": {"type": "text"}},
    {"metadata": {"a": "b"}, "service_tier": "auto", "safety_identifier": "me", "prompt_cache_retention": "24h"},
    {"modalities": ["text"], "reasoning_effort": "none", "verbosity": "medium", "stop": ""},
    {"stream_options": {"include_obfuscation": False}, "prediction": {"type": "content", "content": "x"}},
    {"top_k": -1, "min_p": 0.0, "min_tokens": 0, "echo": False, "skip_special_tokens": True},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "state", "cache_control": {}}]}]},
]


@pytest.mark.parametrize("fields", HARMLESS, ids=lambda fields: ",".join(fields))
def test_a_field_whose_value_asks_for_nothing_special_is_accepted(served, fields):
    status, reply = answer(served, {"messages": MESSAGES, "max_tokens": 4, "temperature": 0} | fields, path=CHAT)
    assert status == 200, reply
    assert reply["choices"][0]["message"]["content"] == generated(served, "User:\nstate\n\nAssistant:\n", 4)


def test_the_messages_that_a_client_sends_back_are_accepted(served):
    def prompt_tokens(*messages):
        return served.client.chat.completions.create(model="tiny", messages=messages, max_tokens=1).usage.prompt_tokens

    said, result = {"role": "assistant", "content": "a"}, {"role": "tool", "content": "b"}
    echoed = said | {"annotations": [], "refusal": None, "tool_calls": [], "audio": None, "function_call": None}
    assert prompt_tokens(*MESSAGES, echoed, result | {"tool_call_id": "1"}) == prompt_tokens(*MESSAGES, said, result)
