"""The options of `tnl generate` and `tnl serve`. They are apart from the code, so that --help needs no PyTorch."""

import importlib.util
from dataclasses import dataclass

from ..common.errors import ConfigError
from ..common.options import NOT_NEGATIVE, POSITIVE, REQUIRED, between, one_of, option
from .requests import PENALTY, TEMPERATURE, TOP_P

# Every subcommand that loads a model has these options. Each is a default, a help text and a range.
MODEL = (REQUIRED, "an export, a run folder or a hub name")
STEP = (None, "of a run; by default the latest", NOT_NEGATIVE)
DTYPE = ("auto", "by default as stored", one_of("auto", "fp32", "bf16", "fp16"))
DEVICE = ("auto", "such as cpu or cuda:1; by default a GPU if there is one")

LENGTH = between(1, 2**26)  # in tokens. A longer one could fill the memory before anything refuses it
BATCH = between(1, 4096)
SERVED_LENGTH = 2**17


@dataclass
class GenerateOptions:
    """Continues a prompt and prints the text as it comes, or completes a file of prompts, or chats."""

    model: str = option(*MODEL)
    prompt: str = option("", "empty: start a new document")
    max_new_tokens: int = option(200, "stop after this many, or at the end of a document", POSITIVE)
    temperature: float = option(0.8, "0: always the likeliest token", TEMPERATURE)
    top_p: float = option(0.95, "sample among the likeliest tokens that add up to this probability", TOP_P)
    top_k: int = option(0, "sample among this many tokens; 0: no limit", NOT_NEGATIVE)
    repetition_penalty: float = option(1.0, "above 1, tokens that have occurred are less likely", PENALTY)
    beams: int = option(1, "above 1: beam search, which does not sample and prints at its end", between(1, 4096))
    seed: int | None = option(None, "of the sample; by default a new one")
    step: int | None = option(*STEP)
    dtype: str = option(*DTYPE)
    device: str = option(*DEVICE)
    chat: bool = option(False, "answer the prompt as a user's message; with none, each line that is typed")
    stop: list[str] = option([], "end the text before any of these")
    prompts: str | None = option(None, "a file: a table with a column prompt or messages, or one prompt a line")
    text_column: str | None = option(None, "of prompts, if it has another name")
    out: str | None = option(None, "the JSON Lines file for their completions; by default they are printed")
    overwrite: bool = option(False, "replace out")
    batch_size: int = option(64, "prompts that decode at once", BATCH)


@dataclass
class ServeOptions:
    """Serves a model over OpenAI's completions and chat routes."""

    model: str = option(*MODEL)
    port: int = option(8000, "0: any that is free", between(0, 65535))
    host: str = option("127.0.0.1", "the address to listen on; 0.0.0.0 lets other machines in")
    api_key: str | None = option(None, "that each request must bear; by default TNL_API_KEY, if that is set")
    allowed_hosts: list[str] = option([], "further names to accept as a request's Host or Origin, such as a proxy's")
    name: str | None = option(None, "that clients ask for; by default the last part of model")
    batch_size: int = option(64, "sequences that decode at once", BATCH)
    queue: int = option(256, "sequences that may wait beyond those", between(0, 2**16))
    max_length: int | None = option(
        None, f"tokens of a prompt and its answer; by default {SERVED_LENGTH:,}, or a growing state's context", LENGTH
    )
    max_body_mib: float = option(8.0, "of a request", between(0.001, 1024))
    cache_gib: float = option(2.0, "for the states of recent prompts, on the model's device", between(0, 4096))
    share_cache: bool = option(False, "let all requests without a prompt_cache_key share cached states")
    step: int | None = option(*STEP)
    dtype: str = option(*DTYPE)
    device: str = option(*DEVICE)


def require_server() -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise ConfigError("The server needs Starlette and Uvicorn. In the repository, run `pip install -e '.[serve]'`.")
