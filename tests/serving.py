"""Requests for the tests of the server. `served` is the fixture of tests/inference/server/conftest.py."""

import http.client
import json
import time
from contextlib import closing

import torch

KEY = "open-sesame"
ENDLESS = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True}
GREEDY = {"model": "tiny", "prompt": "state: de", "max_tokens": 24, "temperature": 0}
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "state"}]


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
