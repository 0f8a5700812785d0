"""The server on a loopback port, through the clients that people use. TNL_TEST_REQUESTS=2000 makes the soak longer."""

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
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest
import torch
from exports import exported

from tnl.common.errors import ConfigError
from tnl.data.chat import PLAIN_TEMPLATE
from tnl.eval.scoring import harness
from tnl.inference.engine import Engine
from tnl.inference.job import Job
from tnl.inference.prefixes import Prefixes
from tnl.inference.server.app import Terms
from tnl.inference.server.running import in_background, listening_socket
from tnl.scripts.eval import main as evaluate
from tnl.training.huggingface.pretrained import load_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of the completions route
KEY = "open-sesame"
ENDLESS = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True}
GREEDY = {"model": "tiny", "prompt": "state: de", "max_tokens": 24, "temperature": 0}
MESSAGES = [{"role": "user", "content": "state"}]


@pytest.fixture(scope="module")
def served():
    model, tokenizer, *_ = load_pretrained(str(exported().folder), device="cpu")
    tokenizer.chat_template = PLAIN_TEMPLATE
    engine = Engine(model, tokenizer, batch_size=4, max_length=100_000, cache_bytes=2**18)
    with in_background(engine, Terms(("tiny",), KEY, body_bytes=2**17, sequences=16)) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)
        yield SimpleNamespace(engine=engine, port=port, client=client)


def send(served, body, path="/v1/completions", key=KEY, method="POST"):
    connection = http.client.HTTPConnection("127.0.0.1", served.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, data, {"Authorization": f"Bearer {key}"})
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
    first, second = (served.client.completions.create(**GREEDY | {"prompt": prompt}, echo=True) for _ in range(2))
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
    ({"prompt": "a", "top_p": 0}, 400, "top_p"),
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


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_its_clients_disconnect(served, stream):
    connection = send(served, ENDLESS | {"n": 16, "stream": stream})
    wait_for(served, sequences=16, slots_taken=4)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        served.client.completions.create(**GREEDY)
    connection.close()
    wait_for(served, sequences=0, slots_taken=0)
    assert served.client.completions.create(**GREEDY).choices[0].text == generated(served, "state: de")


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
            assert answer(served, {"prompt": prompt, "max_tokens": 3, "logprobs": 1})[0] == 200

    def objects_after(numbers):
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(request, numbers))
        wait_for(served, sequences=0, slots_taken=0)
        scheduler = served.engine.scheduler
        assert 0 < scheduler.prefixes.nbytes <= 2**18
        scheduler.prefixes = Prefixes(2**18)  # how many states it holds varies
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
