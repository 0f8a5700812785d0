from types import SimpleNamespace

import openai
import pytest
from exports import exported
from serving import KEY

from tnl.data.chat import PLAIN_TEMPLATE
from tnl.inference.engine import Engine
from tnl.inference.server.access import Settings
from tnl.inference.server.running import in_background
from tnl.training.huggingface.pretrained import load_pretrained


@pytest.fixture(scope="module")
def served():
    model, tokenizer, *_ = load_pretrained(str(exported().folder), device="cpu")
    tokenizer.chat_template = PLAIN_TEMPLATE
    engine = Engine(model, tokenizer, batch_size=4, max_length=100_000, cache_bytes=2**18)
    with in_background(engine, Settings(("tiny",), KEY, body_bytes=2**17, sequences=16)) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)
        yield SimpleNamespace(engine=engine, port=port, client=client)
