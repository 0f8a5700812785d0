"""The server on a loopback port, through the clients that people use. TNL_TEST_REQUESTS=2000 makes the soak longer."""

import copy
import gc
import http.client
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import openai
import pytest
import torch
import trl
from chats import turns
from exports import exported

from tnl.common.errors import ConfigError
from tnl.data.chat import PLAIN_TEMPLATE
from tnl.eval.scoring import harness
from tnl.inference.engine import Engine
from tnl.inference.job import Job
from tnl.inference.options import ServeOptions
from tnl.inference.prefix_cache import PrefixCache
from tnl.inference.server.access import Settings
from tnl.inference.server.running import in_background, listening_socket, settings_of
from tnl.scripts.eval import main as evaluate
from tnl.training.huggingface.pretrained import load_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of the completions route
KEY = "open-sesame"
ENDLESS = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True}
GREEDY = {"model": "tiny", "prompt": "state: de", "max_tokens": 24, "temperature": 0}
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "state"}]


@pytest.fixture(scope="module")
def served():
    model, tokenizer, *_ = load_pretrained(str(exported().folder), device="cpu")
    tokenizer.chat_template = PLAIN_TEMPLATE
    engine = Engine(model, tokenizer, batch_size=4, max_length=100_000, cache_bytes=2**18)
    with in_background(engine, Settings(("tiny",), KEY, body_bytes=2**17, sequences=16)) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)
        yield SimpleNamespace(engine=engine, port=port, client=client)


def send(served, body, path="/v1/completions", key=KEY, method="POST", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", served.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, data, {"Authorization": f"Bearer {key}", **headers})
    return connection


def answer(served, body, **options):
    with closing(send(served, body, **options)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def wait_for(served, **figures):
    deadline = time.monotonic() + 30
    while not figures.items() <= (health := answer(served, None, path="/health", method="GET")[1]).items():
        assert time.monotonic() < deadline, health
        time.sleep(0.01)


def generated(served, text, tokens=24):
    ids = torch.tensor([served.engine.tokenizer.encode(text)])
    new = served.engine.model.generate(ids, max_new_tokens=tokens)[0, ids.shape[1] :]
    return served.engine.tokenizer.decode(new, skip_special_tokens=True)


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
    expected = harness.named_scores(json.loads((tmp_path / "out/results.json").read_text())["tasks"])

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


REFUSALS = [
    (b"{", 400, "Invalid JSON"),
    (b"[" * 5000, 400, "Invalid JSON"),
    (b'{"prompt": "\\ud83d"}', 400, "Invalid JSON"),
    (b"[]", 400, "The body"),
    (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
    ({}, 400, "prompt: Field required"),
    ({"prompt": [1.5]}, 400, "prompt"),
    ({"prompt": [2**70]}, 400, "from 0 to 383"),
    ({"prompt": "a", "top_p": 2}, 400, "top_p"),
    ({"prompt": []}, 400, "prompt is an empty list"),
    ({"prompt": [[1], []]}, 400, "holds an empty list"),
    ({"prompt": "a", "store": True}, 400, "does not take store"),
    ({"prompt": "a", "logit_bias": {f"{n % 300:0{3 + n // 300}}": 1 for n in range(1025)}}, 400, "at most 1024"),
    ({"prompt": "a" * 90_000, "n": 3, "echo": True}, 400, "echo"),
    ({"prompt": "a", "max_tokens": -1}, 400, "max_tokens"),
    ({"prompt": "a", "stop": [""]}, 400, "stop"),
    ({"prompt": "a", "logit_bias": {"999": 1}}, 400, "logit_bias has the id 999"),
    ({"prompt": "a", "suffix": "b"}, 400, "does not take suffix"),
    ({"prompt": "a", "n": 17}, 400, "16 sequences"),
    ({"prompt": "a", "n": 3, "logprobs": 0, "max_tokens": 99_000}, 400, "log-probabilities"),
    ({"prompt": "a", "max_tokens": 100_000}, 400, "max_length=100,000"),
    ({"prompt": "a", "model": "other"}, 404, "Ask for 'tiny'"),
    ({"prompt": "a" * 2**17}, 413, "131,072 bytes"),
]


@pytest.mark.parametrize("body, status, words", REFUSALS, ids=[words for *_, words in REFUSALS])
def test_a_refusal_comes_in_openais_format_and_names_its_cause(served, body, status, words):
    found, reply = answer(served, body)
    assert (found, set(reply["error"])) == (status, {"message", "type", "param", "code"})
    assert words in reply["error"]["message"]


def test_the_key_the_route_and_a_body_of_unstated_length_are_checked(served):
    with pytest.raises(openai.AuthenticationError, match="API key"):
        served.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="does not take tools"):
        served.client.chat.completions.create(model="tiny", messages=MESSAGES, tools=[{"type": "function"}])
    assert answer(served, GREEDY, key="é")[0] == 401
    assert "/v1/completions" in answer(served, GREEDY, path="/generate")[1]["error"]["message"]
    assert answer(served, iter([b" " * 2**16] * 3))[0] == 413


def test_a_prompt_far_over_the_limit_is_refused_without_being_tokenised_whole(served):
    engine = Engine(served.engine.model, served.engine.tokenizer, max_length=1000)
    lengths, tokenise = [], type(engine.tokenizer)._encode_plus

    def measure(self, text, *args, **options):
        lengths.append(len(text) if isinstance(text, str) else sum(map(len, text)))
        return tokenise(self, text, *args, **options)

    text = "state decay " * 625_000
    bodies = {"/v1/completions": {"prompt": text}, CHAT: {"messages": turns(text)}}
    with (
        mock.patch.object(type(engine.tokenizer), "_encode_plus", measure),
        in_background(engine, Settings(("tiny",), KEY, body_bytes=2**23, sequences=16)) as port,
    ):
        for path, body in bodies.items():
            status, reply = answer(SimpleNamespace(port=port), body, path=path)
            assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert 0 < sum(lengths) < len(text) / 20


@pytest.mark.parametrize(("requests", "n"), [(1, 16), (4, 1)], ids=["one large request", "several small ones"])
def test_endless_answers_in_every_slot_do_not_shut_out_another_request(served, monkeypatch, requests, n):
    monkeypatch.setattr(served.engine.scheduler, "turn_seconds", 0.05, raising=False)
    with ExitStack() as connections:
        for _ in range(requests):
            connections.enter_context(closing(send(served, ENDLESS | {"n": n})))
        wait_for(served, sequences=requests * n, slots_taken=4)
        reply = served.client.completions.create(**GREEDY, timeout=10)
    assert reply.choices[0].text == generated(served, "state: de")
    wait_for(served, sequences=0, slots_taken=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_fills_the_queue_is_refused_until_it_disconnects_and_another_is_not(served, stream):
    with ExitStack() as connections:
        for _ in range(16):
            connections.enter_context(closing(send(served, ENDLESS | {"stream": stream})))
        wait_for(served, sequences=16, slots_taken=4)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            served.client.completions.create(**GREEDY)
        connections.enter_context(closing(send(served, ENDLESS, **{"X-Forwarded-For": "192.0.2.1"})))
        wait_for(served, sequences=17)
    wait_for(served, sequences=0, slots_taken=0)
    assert served.client.completions.create(**GREEDY).choices[0].text == generated(served, "state: de")


def cached_tokens(served, body, **options):
    status, reply = answer(served, body | {"max_tokens": 1}, **options)
    assert status == 200, reply
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(("first", "second"), [(None, None), ("", ""), ("a", None), (None, "a"), ("a", "b")])
def test_a_client_cannot_confirm_a_guess_at_another_clients_prompt(served, first, second):
    prompt = f"{first} and {second}. " + "You are a bank. " * 5 + "The PIN is 4821."
    cached_tokens(served, {"prompt": prompt, "prompt_cache_key": first})
    assert cached_tokens(served, {"prompt": prompt, "prompt_cache_key": second}) == 0


def test_health_tells_nothing_about_prompts(served):
    assert answer(served, None, path="/health", method="GET", key="") == (200, {"status": "ok"})
    assert set(answer(served, None, path="/health", method="GET")[1]) == {"status", "sequences", "slots_taken", "slots"}


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", name, 403) for name in ("page.example:8000", "localhost.page.example", "192.0.2.1", "[", "")),
        *(("Origin", url, 403) for url in ("https://page.example", "null", "http://127.0.0.1:1")),
        *(("Host", name, 200) for name in ("LocalHost:8000", "[::1]:8000")),
        ("Origin", "http://127.0.0.1:{port}", 200),
    ],
)
def test_a_web_page_cannot_drive_the_server(served, header, value, status):
    headers = {header: value.format(port=served.port)}
    assert answer(served, {"prompt": "a", "max_tokens": 1}, **headers)[0] == status
    assert answer(served, None, path="/health", method="GET", **headers)[0] == status


def test_the_options_let_in_a_proxys_name_and_let_trusting_clients_share_the_cache(served):
    settings = settings_of(ServeOptions("tiny", allowed_hosts=["llm.example"], share_cache=True))
    with in_background(Engine(served.engine.model, served.engine.tokenizer, cache_bytes=2**18), settings) as port:
        headers = {"Host": "llm.example", "Origin": "https://llm.example"}
        counts = [cached_tokens(SimpleNamespace(port=port), {"prompt": "a" * 99}, **headers) for _ in range(2)]
    assert counts == [0, 98]


def test_each_turn_hits_the_cache_under_a_template_whose_history_drops_the_empty_thought(served, monkeypatch):
    template = Path(trl.__file__).with_name("chat_templates") / "qwen3_5_nothink.jinja"
    monkeypatch.setattr(served.engine.tokenizer, "chat_template", template.read_text())
    first, second = turns("state " * 12), turns("state " * 12, "decay", "and then?")
    counts = [cached_tokens(served, {"messages": x, "prompt_cache_key": "k"}, path=CHAT) for x in (first, second)]
    assert counts == [0, len(f"<|im_start|>user\n{('state ' * 12).strip()}<|im_end|>\n<|im_start|>assistant\n")]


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


def test_a_failure_of_the_engine_ends_its_requests_and_not_the_server(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(served.engine.scheduler.decoder, "run", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="engine failed"):
            served.client.completions.create(**GREEDY)
        with pytest.raises(openai.APIError, match="engine failed"):
            list(served.client.completions.create(**GREEDY, stream=True))
    assert served.client.completions.create(**GREEDY).choices[0].text == generated(served, "state: de")


def test_many_requests_with_disconnects_and_malformed_bodies_leave_nothing_behind(served):
    def request(number):
        chance = random.Random(number)
        if number % 4 == 0:
            body, status, _ = chance.choice(REFUSALS)
            assert answer(served, body)[0] == status
        elif number % 4 == 1:
            with closing(send(served, ENDLESS | {"stream": (streams := chance.random() < 0.5)})) as connection:
                assert not streams or connection.getresponse().readline()
        else:
            prompt = chance.choices(range(256), k=chance.randint(1, 99))
            assert (
                answer(served, {"prompt": prompt, "max_tokens": 3, "logprobs": 1, "prompt_cache_key": str(number)})[0]
                == 200
            )

    def objects_after(numbers):
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(request, numbers))
        wait_for(served, sequences=0, slots_taken=0)
        scheduler = served.engine.scheduler
        assert 0 < scheduler.cache.nbytes <= 2**18
        scheduler.cache = PrefixCache(2**18)  # how many states it holds varies
        gc.collect()
        return gc.get_objects()

    count = int(os.environ.get("TNL_TEST_REQUESTS", 300))
    warm = len(objects_after(range(100)))
    after = objects_after(range(100, 100 + count))
    assert len(after) - warm < 150
    assert sum(type(x) is Job for x in after) <= 16


def test_a_port_that_is_taken_is_named(served):
    with pytest.raises(ConfigError, match=f"port={served.port}"):
        listening_socket("127.0.0.1", served.port)


def test_the_command_listens_on_loopback_takes_its_key_from_the_environment_and_ends_on_sigint():
    command = [sys.executable, "-m", "tnl.scripts.cli", "serve", f"model={exported().folder}", "port=0", "device=cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"TNL_API_KEY": KEY}) as server:
        try:
            said = next(line for line in server.stderr if "Serving" in line)
            served = SimpleNamespace(port=int(re.fullmatch(r"Serving tied at http://127.0.0.1:(\d+)/v1\n", said)[1]))
            assert answer(served, {"model": "tied", "prompt": "a"})[0] == 200
            assert answer(served, {"prompt": "a"}, key="")[0] == 401
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=30)[1]
        finally:
            server.kill()
