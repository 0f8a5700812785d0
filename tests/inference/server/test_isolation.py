"""No client can shut out another or learn its prompts, and only permitted clients get in."""

from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import openai
import pytest
import trl
from chats import turns
from serving import CHAT, ENDLESS, GREEDY, KEY, MESSAGES, answer, generated, send, wait_for

from tnl.inference.engine import Engine
from tnl.inference.options import ServeOptions
from tnl.inference.server.access import Settings
from tnl.inference.server.running import in_background, settings_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of the completions route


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
