"""Generates for any number of prompts, which join and leave one running batch."""

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ..common.errors import ConfigError, RunError
from ..common.options import check_values
from .device import short_prompts
from .device.decoder import Decoder
from .device.prefill import prefill
from .device.sampler import Needs
from .job import Job
from .models import decodable
from .prefix_cache import PrefixCache
from .requests import Completion, RequestError, Sampling, TooLong
from .scheduler import Scheduler
from .state import UNVERIFIED, TextState, fingerprint, sampled_fingerprint
from .text import Vocabulary

Prompt = str | Sequence[int]

FIXED_STATE_LENGTH = 2**26  # the default max_length of a fixed state, which needs no memory for its tokens
GROWING_STATE_LENGTH = 2048  # the default max_length of any other model that names no context
LOOK_AHEAD = 4  # batches of prompts that may wait for an earlier prompt to finish
COUNTED_CHARS = 2**15  # how much of an oversized text is tokenised at a time
NOT_FINITE = "The model's logits are not finite. Try dtype=fp32, or an earlier checkpoint."


class Generator(ABC):
    """Checks requests and turns them into jobs. A subclass runs the jobs."""

    def __init__(self, model: Any, tokenizer: Any, max_length: int) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.vocabulary = Vocabulary(tokenizer)
        self._vocab_size = len(model.get_input_embeddings().weight)
        ends = model.generation_config.eos_token_id
        self._end_ids = {ends} if isinstance(ends, int) else set(ends or ())

    @abstractmethod
    def run(self, jobs: Iterable[Job]) -> Iterator[Completion]:
        """Yields the jobs' completions in their order. It takes a job from the iterable only when there is room."""

    @abstractmethod
    def write(self, job: Job, write: Callable[[str], None]) -> None:
        """Runs one job, and passes its text to `write` as it is generated."""

    def job(self, prompt: Prompt, sampling: Sampling, state: TextState | None = None) -> Job:
        """Checks a request and makes its job. Another thread may call this while jobs run."""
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
        return Job(self._extended(state, prompt, sampling.max_new_tokens), sampling, self.vocabulary, self._end_ids)

    def encode(self, prompt: Prompt, continues: bool = False) -> Sequence[int]:
        """Tokenises a prompt. One that continues a text gets neither a BOS token nor SentencePiece's leading space."""
        if not isinstance(prompt, str):
            return prompt
        self.refuse_oversized(prompt)
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=not continues, verbose=False)
        for anchor in ("\n", "0") if continues else ():  # the prompt's first character may merge with one of them
            before, ids = encode(anchor), encode(anchor + prompt)
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return encode(prompt)

    def refuse_oversized(self, text: str) -> None:
        """Refuses a text far beyond `max_length` from its first pieces. Tokenising takes 150 times a text's memory."""
        if len(text.encode()) <= 4 * self.max_length:
            return
        tokens = 0
        for start in range(0, len(text), COUNTED_CHARS):
            tokens += len(self.tokenizer.encode(text[start : start + COUNTED_CHARS], verbose=False))
            if tokens > 2 * self.max_length:
                raise TooLong(f"The prompt is far longer than max_length={self.max_length:,} tokens. Shorten it.")

    def _extended(self, state: TextState | None, prompt: Prompt, new_tokens: int) -> TextState:
        """Appends a prompt to the text of a state, or starts a text. It prefills nothing."""
        prompt = self.encode(prompt, continues=state is not None)
        self._check_ids(prompt, "The prompt")
        if state is None:
            text = TextState(np.array(prompt if len(prompt) else [self.tokenizer.eos_token_id], np.int64))
        else:
            text = replace(state, ids=np.append(state.ids, np.array(prompt, np.int64)))
        if len(text.ids) + new_tokens > self.max_length:
            raise TooLong(
                f"The prompt's {len(text.ids):,} tokens and {new_tokens:,} new ones pass "
                f"max_length={self.max_length:,}. Shorten either, or raise max_length."
            )
        return text

    def _check_ids(self, ids: Sequence[int], owner: str) -> None:
        last = self._vocab_size - 1
        for token in (min(ids), max(ids)) if len(ids) else ():
            if not 0 <= token <= last:
                raise RequestError(f"{owner} has the id {token:,}, and the model's are from 0 to {last:,}.")


class Engine(Generator):
    """Generates with tnl's decoder and continuous batching. Only one thread at a time may use it.

    Args:
        model, tokenizer: as `load_pretrained` returns them.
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
        model = decodable(model, tokenizer)
        context = getattr(model.config, "max_position_embeddings", None) or GROWING_STATE_LENGTH
        super().__init__(model, tokenizer, max_length or (FIXED_STATE_LENGTH if model.model.is_recurrent else context))
        self.scheduler = Scheduler(Decoder(model, batch_size, self.max_length), PrefixCache(cache_bytes))
        self._recomputed: WeakKeyDictionary[TextState, TextState] = WeakKeyDictionary()

    def generate(
        self, prompts: Iterable[Prompt], sampling: Sampling | None = None, state: TextState | None = None
    ) -> Iterator[Completion]:
        """Yields each prompt's completion, in their order. With a `state`, each prompt continues that text."""
        if isinstance(prompts, str):
            raise RequestError("generate takes a list of prompts. Put the one in brackets.")
        state = self._verified(state)
        return self.run(self.job(prompt, sampling or Sampling(), state) for prompt in prompts)

    def stream(self, prompt: Prompt, sampling: Sampling | None = None, state: TextState | None = None) -> Iterator[str]:
        """Yields one completion's text as it is generated."""
        return self._stream(self.job(prompt, sampling or Sampling(), self._verified(state)))

    def read(self, text: Prompt, state: TextState | None = None) -> TextState:
        """Returns the state after a text, which may continue an earlier state."""
        state = prefill(self.model, self._extended(self._verified(state), text, new_tokens=0))
        return replace(state, model=self._fingerprint).fork()

    def run(self, jobs: Iterable[Job]) -> Iterator[Completion]:
        started: deque[Job] = deque()
        try:
            for job in jobs:
                self.scheduler.waiting.append(job)
                started.append(job)
                while len(started) >= LOOK_AHEAD * self.scheduler.rows:
                    yield self._pop_when_finished(started)
            while started:
                yield self._pop_when_finished(started)
        finally:
            _cancel(started)

    def write(self, job: Job, write: Callable[[str], None]) -> None:
        for text in self._stream(job):
            write(text)

    @torch.no_grad()
    def warm_up(self) -> None:
        """Captures the CUDA graphs for short prompts and for greedy and plain sampling, so that no request waits."""
        decoder = self.scheduler.decoder
        if decoder.graphs is None:
            return
        for rows in range(1, self.scheduler.rows + 1):
            for temperature in (0, 1):
                decoder.run(torch.zeros(1, rows), Needs.of(Sampling(temperature=temperature)))
        for lengths in ((3,), (3, 2 * short_prompts.TOKENS)):
            prompts = [[0] * min(length, self.max_length - 1) for length in lengths]
            list(self.generate(prompts, Sampling(max_new_tokens=0)))

    def _stream(self, job: Job) -> Iterator[str]:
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
            _cancel([job])

    def _verified(self, state: TextState | None) -> TextState | None:
        """Refuses another model's state. A version 1 file has no checksum, so its layers are computed again."""
        if state is None:
            return None
        if state.model.startswith(UNVERIFIED) and state not in self._recomputed:
            is_ours = state.model == sampled_fingerprint(self.model)
            self._recomputed[state] = self.read(state.ids.tolist()) if is_ours else replace(state, layers=[])
        state = self._recomputed.get(state, state)
        if state.model != self._fingerprint:
            raise RequestError("This state is of another model, or of another dtype. Read its text again.")
        return state.to(self.model.device)

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.model)

    def _pop_when_finished(self, jobs: deque[Job]) -> Completion:
        while not jobs[0].is_finished:
            self.scheduler.step()
        return _checked(jobs.popleft().completion)


def _cancel(jobs: Iterable[Job]) -> None:
    for job in jobs:
        if not job.is_finished:
            job.finish("cancelled")


def _checked(completion: Completion) -> Completion:
    if completion.finish_reason == "not_finite":
        raise RunError(NOT_FINITE)
    return completion
