"""The server starts, survives failures and stops. TNL_TEST_REQUESTS=2000 makes the soak test longer."""

import gc
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest
from exports import exported
from serving import ENDLESS, GREEDY, KEY, REFUSALS, answer, generated, send, wait_for

from tnl.common.errors import ConfigError
from tnl.inference.job import Job
from tnl.inference.prefix_cache import PrefixCache
from tnl.inference.server.running import listening_socket

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of the completions route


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
