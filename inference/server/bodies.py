"""Parses the bodies of the two generation routes, and makes the engine's jobs for them."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ...common.errors import UserError
from ..chat import chat_prompt, transient_tokens
from ..engine import Engine, Prompt
from ..job import Job
from ..requests import MOST_ALTERNATIVES, Sampling, TooLong
from .errors import Refusal

MOST_STOPS = 16
LONGEST_STOP = 256  # A stop string may have this many characters.
MOST_BIASES = 1024
MOST_MESSAGES = 4096
MOST_PROMPT_TOKENS = 2**23  # This limits one request, over all of its sequences.
MOST_SPELT_TOKENS = 2**18  # A reply may echo, or give log-probabilities for, this many tokens.
CHAT_TOKENS = 4096  # An answer has at most this many tokens, unless the client sets a limit.

# Clients send these fields routinely, and no value of theirs changes the answer.
IGNORED_FIELDS = {
    "annotations", "cache_control", "include_obfuscation", "metadata", "parallel_tool_calls", "prediction",
    "prompt_cache_breakpoint", "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier",
    "user",
}  # fmt: skip
# With these values, a field asks for what the server does anyway. The last rows are vLLM's and llama.cpp's.
NEUTRAL_VALUES: dict[str, list[Any]] = {
    "tools": [[]], "tool_choice": ["none", "auto"], "functions": [[]],
    "function_call": ["none", "auto"], "response_format": [{"type": "text"}], "modalities": [["text"]],
    "store": [False], "reasoning_effort": ["none"], "verbosity": ["medium"],
    "suffix": [""], "stop": [""], "best_of": [1], "top_logprobs": [0],
    "top_k": [-1], "min_p": [0], "typical_p": [1], "min_tokens": [0], "length_penalty": [1], "stop_token_ids": [[]],
    "use_beam_search": [False], "skip_special_tokens": [True], "continuous_usage_stats": [False],
    "chat_template_kwargs": [{}],
}  # fmt: skip

Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Count = Annotated[int, Field(ge=0)]
FAIL_FAST = Field(fail_fast=True)  # Without this, a long list of the wrong type would give an error for each item.
Ids = Annotated[list[int], FAIL_FAST]


class _Strict(BaseModel):
    """Refuses any field that asks for something which the server does not do."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            key: x
            for key, x in fields.items()
            if x is not None and key not in IGNORED_FIELDS and x not in NEUTRAL_VALUES.get(key, ())
        }


class StreamOptions(_Strict):
    include_usage: bool = False


class Body(_Strict):
    """The fields that both routes take."""

    model: str | None = None
    n: int = Field(1, ge=1, le=128)
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = Field({}, max_length=MOST_BIASES)
    stop: Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS)] = []
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: str = Field("", max_length=1024)
    # OpenAI does not have these.
    top_k: int = 0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False

    @classmethod
    def read(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate_json(raw)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
        field = str(fault["loc"][0])[:60] if fault["loc"] else None
        if fault["type"] == "extra_forbidden":
            name = str(fault["loc"][-1])[:60]
            fix = f", or send {json.dumps(NEUTRAL_VALUES[name][0])}" if name in NEUTRAL_VALUES else ""
            raise Refusal(400, f"This server does not take {name}. Leave it out{fix}.", param=field)
        raise Refusal(400, f"{field or 'The body'}: {fault['msg']}.", param=field)

    def sequences(self) -> int:
        return self.n

    def jobs(self, engine: Engine, share_cache: bool) -> list[Job]:
        """Makes `n` jobs for each prompt in turn. Without a cache key or `share_cache`, they bypass the cache."""
        try:
            prompts = [engine.encode(prompt) for prompt in self._prompts(engine)]
            settings = [self._sampling(room=engine.max_length - len(ids)) for ids in prompts]
            self._check_size([len(ids) for ids in prompts], settings, engine.max_length)
            seeds = [None if self.seed is None else self.seed + choice for choice in range(self.n)]
            jobs = [engine.job(ids, replace(x, seed=seed)) for ids, x in zip(prompts, settings) for seed in seeds]
        except UserError as error:
            raise Refusal(400, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None) from None
        request, cache_key = object(), self.prompt_cache_key or ("" if share_cache else None)
        tokenizer = engine.tokenizer
        transient = transient_tokens(tokenizer, tokenizer.chat_template) if isinstance(self, ChatBody) else 0
        for job in jobs:
            job.request, job.cache_key, job.transient_tokens = request, cache_key, transient
        return jobs

    def _check_size(self, lengths: list[int], settings: list[Sampling], max_length: int) -> None:
        if self.n * sum(lengths) > (most := max(MOST_PROMPT_TOKENS, max_length)):
            raise Refusal(400, f"A request's prompts, times n, may have {most:,} tokens. Split it.")
        spelt = sum(x.max_new_tokens for x in settings if x.logprobs is not None) + self.echo * sum(lengths)
        if self.n * spelt > MOST_SPELT_TOKENS:
            message = f"A request may ask for the echo or log-probabilities of {MOST_SPELT_TOKENS:,} tokens. Split it."
            raise Refusal(400, message)

    def _sampling(self, room: int) -> Sampling:
        shared = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "repetition_penalty")
        sampling = Sampling(
            **{name: getattr(self, name) for name in shared},
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            ignore_eos=self.ignore_eos,
            **self._own_settings(room),
        )
        return replace(sampling, top_p=1.0, top_k=1) if self.top_p == 0 else sampling

    def _prompts(self, engine: Engine) -> list[Prompt]:
        raise NotImplementedError

    def _own_settings(self, room: int) -> dict[str, Any]:
        """Returns the fields of `Sampling` that the routes name differently. `room` is what `max_length` leaves."""
        raise NotImplementedError


class CompletionBody(Body):
    prompt: str | Ids | Annotated[list[str], FAIL_FAST] | Annotated[list[Ids], FAIL_FAST]
    max_tokens: Count = 16
    logprobs: Alternatives | Literal[False] = False

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def sequences(self) -> int:
        return self.n * len(self.prompts)

    def _prompts(self, engine: Engine) -> list[Prompt]:
        if [] in self.prompts:
            fault = "holds" if self.prompt else "is"
            raise Refusal(400, f'prompt {fault} an empty list. To start a new document, send "".', param="prompt")
        return self.prompts

    def _own_settings(self, room: int) -> dict[str, Any]:
        logprobs = None if self.logprobs is False else self.logprobs
        score_prompt = self.echo and logprobs is not None
        return {"max_new_tokens": self.max_tokens, "logprobs": logprobs, "score_prompt": score_prompt}


class TextPart(_Strict):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[TextPart], FAIL_FAST] = ""
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], FAIL_FAST] | None = None
    function_call: dict[str, Any] | None = None

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class ChatBody(Body):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None  # This is the older name of `max_completion_tokens`.
    echo: Literal[False] = False
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def _prompts(self, engine: Engine) -> list[Prompt]:
        messages = [message.for_template() for message in self.messages]
        engine.refuse_oversized(str(messages))
        return [chat_prompt(engine.tokenizer, messages)]

    def _own_settings(self, room: int) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        limits = (self.max_completion_tokens, self.max_tokens, min(max(room, 1), CHAT_TOKENS))
        tokens = next(limit for limit in limits if limit is not None)
        return {"max_new_tokens": tokens, "logprobs": self.top_logprobs if self.logprobs else None}
