"""The clients of the serving benchmark. They run in a process of their own, which needs no PyTorch."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

PROMPT_TOKENS = 32
ROUNDS = 4  # Each client sends this many requests.


class Answer(NamedTuple):
    first_token_seconds: float
    tokens: int


def ask(port: int, prompt: list[int], tokens: int) -> Answer:
    """Streams one greedy completion of exactly that many tokens."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}, "prompt_cache_key": "benchmark"}
    start = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        response.readline()
        first_token_seconds = time.perf_counter() - start
        *_, usage, _done = response.read().strip().split(b"\n\n")
    return Answer(first_token_seconds, json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"])


def tokens_per_second(port: int, clients: int, tokens: int, vocab_size: int) -> float:
    """Measures throughput while each client sends requests back to back, each for 0.5 to 1.5 times `tokens`.

    The clients thus fall out of step, as real ones do. Each asks for the same total, so that they end together.
    """

    def client(number: int) -> int:
        generator = random.Random(number)
        excesses = [generator.randint(-(tokens // 2), tokens // 2) for _ in range(ROUNDS // 2)]
        counts = [tokens + sign * excess for sign in (1, -1) for excess in excesses]
        return sum(ask(port, generator.choices(range(vocab_size), k=PROMPT_TOKENS), count).tokens for count in counts)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(client, range(clients))) / (time.perf_counter() - start)


def two_questions(port: int, document: int, vocab_size: int, seed: int) -> list[float]:
    """Returns the seconds until the first token of each of two questions that follow one document."""
    generator = random.Random(seed)
    text, *questions = (generator.choices(range(vocab_size), k=k) for k in (document, PROMPT_TOKENS, PROMPT_TOKENS))
    return [ask(port, text + question, tokens=1).first_token_seconds for question in questions]
