"""Generates for any number of prompts, which join and leave one running batch."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..common.errors import ConfigError
from ..common.options import check_values
from ..training.errors import RunError
from .device import short_prompts
from .device.decoder import Decoder
from .device.reading import read_slices, unread
from .device.sampler import Needs
from .job import Job
from .models import decodable
from .prefixes import Prefixes
from .requests import Completion, RequestError, Sampling, TooLong
from .scheduler import Scheduler
from .state import TextState, fingerprint

Prompt = str | Sequence[int]

FIXED_STATE_LENGTH = 2**26  # tokens, which cost a fixed state nothing
GROWING_STATE_LENGTH = 2048  # of a model that names no context
LOOK_AHEAD = 4  # batches of prompts that may wait for an earlier one to finish
NOT_FINITE = "The model's logits are not finite. Try dtype=fp32, or an earlier checkpoint."


class Engine:
    """One thread at a time may use it.

    Args:
        model, tokenizer: as `load_pretrained` gives them.
        batch_size: how many sequences decode at once.
        max_length: the most tokens of a prompt and its completion. Full softmax layers reserve that much for each
            sequence, by default the context that the model names. Other models have no practical limit.
        cache_bytes: the memory for the states of recent prompts, on the model's device.
    """

    def __init__(
        self, model: Any, tokenizer: Any, batch_size: int = 1, max_length: int | None = None, cache_bytes: int = 0
    ) -> None:
        if batch_size < 1 or (max_length is not None and max_length < 1):
            raise ConfigError(f"batch_size and max_length must be positive, not {batch_size} and {max_length}.")
        self.model = model = decodable(model, tokenizer)
        self.tokenizer = tokenizer
        named = getattr(model.config, "max_position_embeddings", None) or GROWING_STATE_LENGTH
        self.max_length = max_length or (FIXED_STATE_LENGTH if model.model.is_recurrent else named)
        self.scheduler = Scheduler(Decoder(model, batch_size, self.max_length), Prefixes(cache_bytes))
        ends = model.generation_config.eos_token_id
        self._end_ids = {ends} if isinstance(ends, int) else set(ends or ())

    def generate(
        self, prompts: Iterable[Prompt], sampling: Sampling | None = None, state: TextState | None = None
    ) -> Iterator[Completion]:
        """Each prompt's completion, in their order. With a `state`, each goes on from that text."""
        if isinstance(prompts, str):
            raise RequestError("generate takes a list of prompts. Put the one in brackets.")
        return self.run(self.job(prompt, sampling or Sampling(), state) for prompt in prompts)

    def run(self, jobs: Iterable[Job]) -> Iterator[Completion]:
        """Likewise for jobs, which may differ in their settings. It draws on them only as there is room."""
        started: deque[Job] = deque()
        try:
            for job in jobs:
                self.scheduler.waiting.append(job)
                started.append(job)
                while len(started) >= LOOK_AHEAD * self.scheduler.rows:
                    yield self._finished(started)
            while started:
                yield self._finished(started)
        finally:
            self._cancel(started)

    def stream(self, prompt: Prompt, sampling: Sampling | None = None, state: TextState | None = None) -> Iterator[str]:
        """One completion's text, as it comes."""
        job = self.job(prompt, sampling or Sampling(), state)
        self.scheduler.waiting.append(job)
        shown = 0
        try:
            while not job.is_finished:
                self.scheduler.step()
                if new := job.completion.text[shown:]:
                    shown += len(new)
                    yield new
            _checked(job.completion)
        finally:
            self._cancel([job])

    @torch.no_grad()
    def read(self, text: Prompt, state: TextState | None = None) -> TextState:
        """The state after a text, which may go on from an earlier state."""
        state = self._unread(text, state, new_tokens=0)
        while unread(state):
            [(state, _)] = read_slices(self.model, [state])
        return replace(state, model=self._fingerprint).fork()

    def job(self, prompt: Prompt, sampling: Sampling, state: TextState | None = None) -> Job:
        """Checks a request. It uses nothing that a step changes, so another thread may call it meanwhile."""
        try:
            check_values(sampling)
        except ConfigError as error:
            raise RequestError(str(error)) from None
        if isinstance(sampling.stop, str) or "" in sampling.stop:
            raise RequestError("stop must be a list of strings that are not empty.")
        if not all(-100 <= bias <= 100 for bias in sampling.logit_bias.values()):
            raise RequestError("Each value of logit_bias must be from -100 to 100.")
        if sampling.score_prompt and state is not None:
            raise RequestError("A state has no scores of its text. For score_prompt, pass all of it as the prompt.")
        self._check_ids(list(sampling.logit_bias), "logit_bias")
        text = self._unread(prompt, state, sampling.max_new_tokens)
        return Job(text, sampling, self.tokenizer.backend_tokenizer, self._end_ids)

    def encode(self, prompt: Prompt, goes_on: bool = False) -> Sequence[int]:
        """A prompt's ids. One that goes on from other text gets no token to open a document."""
        if not isinstance(prompt, str):
            return prompt
        return self.tokenizer.encode(prompt, add_special_tokens=not goes_on, verbose=False)

    @torch.no_grad()
    def warm_up(self) -> None:
        """Records the graphs for short prompts and for greedy and plain sampled tokens, so that no request waits."""
        decoder = self.scheduler.decoder
        if decoder.graphs is None:
            return
        for rows in range(1, self.scheduler.rows + 1):
            for temperature in (0, 1):
                decoder.run(torch.zeros(1, rows), Needs.of(Sampling(temperature=temperature)))
        for lengths in ((3,), (3, 2 * short_prompts.TOKENS)):
            prompts = [[0] * min(length, self.max_length - 1) for length in lengths]
            list(self.generate(prompts, Sampling(max_new_tokens=0)))

    def _unread(self, prompt: Prompt, state: TextState | None, new_tokens: int) -> TextState:
        """The whole text, of which only the state's has been read."""
        prompt = self.encode(prompt, goes_on=state is not None)
        self._check_ids(prompt, "The prompt")
        if state is None:
            text = TextState(np.array(prompt if len(prompt) else [self.tokenizer.eos_token_id], np.int64))
        elif state.model == self._fingerprint:
            text = replace(state.to(self.model.device), ids=np.append(state.ids, np.array(prompt, np.int64)))
        else:
            raise RequestError("This state is of another model, or of another dtype. Read its text again.")
        if len(text.ids) + new_tokens > self.max_length:
            raise TooLong(
                f"The prompt's {len(text.ids):,} tokens and {new_tokens:,} new ones pass "
                f"max_length={self.max_length:,}. Shorten either, or raise max_length."
            )
        return text

    def _check_ids(self, ids: Sequence[int], owner: str) -> None:
        vocab_size = self.model.config.vocab_size
        for token in (min(ids), max(ids)) if len(ids) else ():
            if not 0 <= token < vocab_size:
                raise RequestError(f"{owner} has the id {token:,}, and the model's are from 0 to {vocab_size - 1:,}.")

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.model)

    def _finished(self, jobs: deque[Job]) -> Completion:
        """Takes off the first, once it is done."""
        while not jobs[0].is_finished:
            self.scheduler.step()
        return _checked(jobs.popleft().completion)

    def _cancel(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if not job.is_finished:
                job.finish("cancelled")


def _checked(completion: Completion) -> Completion:
    if completion.finish_reason == "not_finite":
        raise RunError(NOT_FINITE)
    return completion
