"""The server starts, survives failures and stops. TNL_TEST_REQUESTS=2000 makes the soak test longer."""

import gc
import os
import random
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest
from exports import exported
from ranks import Ranks
from serving import ENDLESS, GREEDY, KEY, REFUSALS, answer, generated, send, wait_for

from tnl.common.errors import ConfigError
from tnl.inference.job import Job
from tnl.inference.prefix_cache import PrefixCache
from tnl.inference.server.running import listening_socket
from tnl.scripts import cli

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of the completions route


def test_a_failure_of_the_engine_ends_its_requests_and_not_the_server(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(served.engine.scheduler.decoder, "run", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="engine failed"):
            served.client.completions.create(**GREEDY)
        with pytest.raises(openai.APIError, match="engine failed"):
            list(served.client.completions.create(**GREEDY, stream=True))
    assert served.client.completions.create(**GREEDY).choices[0].text == generated(served, "state: de")


@pytest.mark.slow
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


def serve(model, log):
    os.environ["TNL_API_KEY"] = KEY
    os.dup2(os.open(log, os.O_WRONLY), sys.stderr.fileno())
    sys.argv = ["tnl", "serve", f"model={model}", "port=0", "device=cpu"]
    cli.main()


def test_the_command_listens_on_loopback_takes_its_key_from_the_environment_and_ends_on_sigint(tmp_path):
    (log := tmp_path / "log").touch()
    server = Ranks(1, serve, exported().folder, log)
    try:
        while not (said := re.search(r"^Serving.*\n", log.read_text(), re.MULTILINE)):
            assert server.running(), server.results()
            time.sleep(0.01)
        served = SimpleNamespace(port=int(re.fullmatch(r"Serving tied at http://127.0.0.1:(\d+)/v1\n", said[0])[1]))
        assert answer(served, {"model": "tied", "prompt": "a"})[0] == 200
        assert answer(served, {"prompt": "a"}, key="")[0] == 401
        os.kill(server.processes[0].pid, signal.SIGINT)
        server.wait(30)
    finally:
        server.kill()
    assert server.processes[0].exitcode in (0, 128 + signal.SIGINT)  # It is 0 if the tests run as a background job.
    assert "Traceback" not in log.read_text()
