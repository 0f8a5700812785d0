"""Continues prompts with tnl's engine or, where that cannot, with transformers' `generate`."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from transformers.generation import BaseStreamer
from transformers.utils.logging import get_logger

from .engine import Engine, Generator
from .job import Job
from .models import NoDecoder
from .requests import Completion

log = logging.getLogger(__name__)


def generator_for(
    model: Any, tokenizer: Any, batch_size: int, max_length: int | None, beams: int = 1, cache_bytes: int = 0
) -> Generator:
    """Chooses how to generate, and logs the choice. The sizes are those of `Engine`."""
    try:
        if beams > 1:
            raise NoDecoder("it does not search beams")
        engine = Engine(model, tokenizer, batch_size, max_length, cache_bytes)
    except NoDecoder as reason:
        log.info("Generating with transformers. tnl's decoder cannot: %s.", reason)
        return TransformersGenerator(model, tokenizer, beams)
    log.info("Generating with %s.", engine.scheduler.decoder.describe())
    return engine


class TransformersGenerator(Generator):
    """Runs one job at a time. It gives no log-probabilities, and of the penalties it has only `repetition_penalty`."""

    def __init__(self, model: Any, tokenizer: Any, beams: int) -> None:
        super().__init__(model, tokenizer, max_length=2**63)
        self._beams = beams
        get_logger("transformers.generation.stopping_criteria").addFilter(_is_no_length_reminder)

    def run(self, jobs: Iterable[Job]) -> Iterator[Completion]:
        for job in jobs:
            self.write(job, lambda _: None)
            yield job.completion

    def write(self, job: Job, write: Callable[[str], None]) -> None:
        sampling = job.sampling
        torch.manual_seed(torch.seed() if sampling.seed is None else sampling.seed)
        prompt = torch.tensor([job.completion.prompt], device=self.model.device)
        streamer = _Streamer(job, write)
        is_sampled = sampling.temperature > 0 and self._beams == 1
        [tokens] = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            streamer=streamer if self._beams == 1 else None,
            stopping_criteria=[lambda rows, _: rows.new_full(rows.shape[:1], job.is_finished, dtype=torch.bool)],
            max_new_tokens=sampling.max_new_tokens,
            repetition_penalty=sampling.repetition_penalty,
            num_beams=self._beams,
            do_sample=is_sampled,
            # transformers warns of sampling settings that it does not use.
            **{name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k") if is_sampled},
        )
        streamer.put(tokens[prompt.shape[1] + len(job.completion.tokens) :])  # beam search streams nothing
        if not job.is_finished:  # the model's own generation config ended it
            job.finish("stop")
        streamer.end()


class _Streamer(BaseStreamer):
    """Gives a job the tokens from `generate`, and writes the text that they add."""

    def __init__(self, job: Job, write: Callable[[str], None]) -> None:
        self._job = job
        self._write = write
        self._written = 0

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() == 1 and not self._job.is_finished:  # the prompt comes first, as a batch
            self._job.receive(tokens.tolist())
            self.end()

    def end(self) -> None:
        self._write(self._job.completion.text[self._written :])
        self._written = len(self._job.completion.text)


def _is_no_length_reminder(record: logging.LogRecord) -> bool:
    """Keeps transformers from printing, in the middle of the text, a length limit that `check_context` has checked."""
    return "reminder" not in record.getMessage()
