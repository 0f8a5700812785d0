"""The engine's sampling settings, results and errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..common.errors import UserError
from ..common.options import NOT_NEGATIVE, Allowed, between, option

MOST_ALTERNATIVES = 20
# Within these two ranges, no logit overflows in fp32.
TEMPERATURE = Allowed("0, or from 1e-20 to 1e20", lambda x: x == 0 or 1e-20 <= x <= 1e20)
PENALTY = Allowed("from 1e-10 to 1e10", lambda x: 1e-10 <= x <= 1e10)
TOP_P = Allowed("above 0 and at most 1", lambda x: 0 < x <= 1)


class RequestError(UserError, ValueError):
    """A request cannot be met. Other requests are not affected."""


class TooLong(RequestError):
    """The prompt and its new tokens exceed the engine's `max_length`."""


@dataclass
class Sampling:
    """How to choose the new tokens, and which log-probabilities to report."""

    max_new_tokens: int = option(200, "stop after this many, or at the end of a document", NOT_NEGATIVE)
    temperature: float = option(0.0, "0: always the likeliest token", TEMPERATURE)
    top_p: float = option(1.0, "sample among the likeliest tokens that add up to this probability", TOP_P)
    top_k: int = option(0, "sample among this many tokens; 0: no limit", NOT_NEGATIVE)
    seed: int | None = option(None, "of the sample; by default a new one")
    repetition_penalty: float = option(1.0, "above 1, tokens that have occurred are less likely", PENALTY)
    presence_penalty: float = option(0.0, "subtracted from the logit of a token that was generated", between(-2, 2))
    frequency_penalty: float = option(0.0, "subtracted for each time that it was generated", between(-2, 2))
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()  # the text ends before the first of these
    ignore_eos: bool = option(False, "go on past the end of a document")
    logprobs: int | None = option(
        None, "give log-probabilities, and so many likeliest tokens", between(0, MOST_ALTERNATIVES)
    )
    score_prompt: bool = option(False, "give log-probabilities for the prompt too")


class Score(NamedTuple):
    """The model's own log-probabilities at one position, before any penalty or temperature."""

    logprob: float  # of the token that stands there
    likeliest: list[tuple[int, float]]  # the likeliest tokens, with their log-probabilities


@dataclass
class Completion:
    """The answer to one prompt. It grows until it has a `finish_reason`."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # with the one that ended it
    pieces: list[str] = field(default_factory=list)  # the text that each of those added
    text: str = ""  # without a stop string, or what may yet turn out to be one
    scores: list[Score] = field(default_factory=list)  # of the tokens, with `logprobs`
    prompt_scores: list[Score] = field(default_factory=list)  # from the prompt's second token on, with `score_prompt`
    cached_tokens: int = 0  # of the prompt, which needed no prefill
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "not_finite"
