"""Decides what the device does next: read prompts, or decode. Requests join and leave the batch between bursts."""

import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from .device.decoder import Burst, Decoder
from .device.reading import one_pass, read_slices, score_slice, unread
from .device.sampler import Needs
from .device.short_prompts import ShortPrompts
from .job import Job
from .prefixes import Prefixes
from .state import TextState

GPU_BURST = 8  # tokens. On a CPU the host computes them itself, so it gains nothing by waiting less often
DECODING_SHARE = 4  # while most requests are decoding, they get this many times the time that a pass of prompts took


class Scheduler:
    def __init__(self, decoder: Decoder, prefixes: Prefixes) -> None:
        self.decoder = decoder
        self.prefixes = prefixes
        self.rows = len(decoder.slots.positions)
        self.burst = GPU_BURST if decoder.model.device.type == "cuda" else 1
        self.waiting: list[Job] = []  # in the order that they came
        self.running: list[Job] = []  # by their slots
        self._short_prompts = ShortPrompts(decoder)
        self._launched: list[tuple[Burst, list[Job]]] = []  # and not yet received, the oldest first
        self._next_pass = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running or self._launched)

    @torch.no_grad()
    def step(self) -> list[Job]:
        """Works for a moment, and returns the jobs that have news.

        It takes in a burst only after it has launched the next, so that a GPU never waits for the host.
        """
        self.waiting = [job for job in self.waiting if not job.is_finished]
        self._free_slots()
        news = self._admit()
        self._launch()
        unawaited = 1 if self.running and self.burst > 1 else 0
        while len(self._launched) > unawaited:
            news += self._receive(*self._launched.pop(0))
        return list(dict.fromkeys(news))

    def abandon(self) -> None:
        """Forgets every job, as after a failure of the device."""
        self.waiting, self.running, self._launched = [], [], []

    def _free_slots(self) -> None:
        """The last slot in use moves into each that is no longer needed."""
        for row in reversed(range(len(self.running))):
            if self.running[row].is_finished or self.running[row].unlaunched <= 0:
                last = self.running.pop()
                if row < len(self.running):
                    self.decoder.move(source=len(self.running), target=row)
                    self.running[row] = last

    def _admit(self) -> list[Job]:
        """Reads on in the prompts that there are slots for, and starts those that are read. Returns any that end here.

        A pass costs about the same for one short prompt as for many, so they are left to gather for a while.
        """
        admitted = self.waiting[: self.rows - len(self.running)]
        if not admitted or (len(admitted) < len(self.running) and time.perf_counter() < self._next_pass):
            return []
        for job in admitted:
            if not job.sampling.score_prompt:
                own = job.state.read
                job.state = self.prefixes.furthest(job.state)
                job.completion.cached_tokens += job.state.read - own
        if to_read := [job for job in admitted if unread(job.state)]:
            start = time.perf_counter()
            self._read(to_read)
            end = time.perf_counter()
            self._next_pass = end + DECODING_SHARE * (end - start)
        ready = [job for job in admitted if not unread(job.state)]
        for job in ready:
            self._start(job)
        return [job for job in ready if job.is_finished]

    def _read(self, jobs: list[Job]) -> None:
        """One pass. The prompt that has waited longest goes first, so a long one holds up no short one."""
        model = self.decoder.model
        jobs = sorted(jobs, key=lambda job: job.idle_since)
        jobs = [jobs[index] for index in one_pass([job.state for job in jobs], model.model.is_recurrent)]
        for job, (state, hidden) in zip(jobs, self._pass([job.state for job in jobs])):
            job.state, job.idle_since = state, time.perf_counter()
            if job.sampling.score_prompt:
                job.completion.prompt_scores += score_slice(model, state, hidden, job.sampling.logprobs or 0)
            else:
                self.prefixes.keep(state)

    def _pass(self, states: list[TextState]) -> list[tuple[TextState, Tensor]]:
        if self._short_prompts.fits(states):
            return self._short_prompts.read(states)
        if self.burst > 1:  # without a graph, it takes the host longer than the burst in progress takes the GPU
            self._launch()
            self._free_slots()
        return read_slices(self.decoder.model, states)

    def _start(self, job: Job) -> None:
        self.waiting.remove(job)
        if not all(math.isfinite(score.logprob) for score in job.completion.prompt_scores):
            job.finish("not_finite")
        elif job.sampling.max_new_tokens == 0:
            job.finish("length")
        else:
            self.decoder.fill(len(self.running), job.state, job.sampling)
            self.running.append(job)
        job.state = replace(job.state, layers=[])

    def _launch(self) -> None:
        if not self.running:
            return
        tokens = min(self.burst, max(job.unlaunched for job in self.running))
        draws = [[job.chance.random() for job in self.running] for _ in range(tokens)]
        for job in self.running:
            job.unlaunched -= tokens
        needs = Needs.of_all(job.needs for job in self.running)
        self._launched.append((self.decoder.run(torch.tensor(draws), needs), list(self.running)))

    def _receive(self, burst: Burst, jobs: list[Job]) -> list[Job]:
        news = []
        for row, (job, tokens) in enumerate(zip(jobs, burst.tokens())):
            if not job.is_finished:
                alternatives = job.sampling.logprobs
                job.receive(tokens, scores=[] if alternatives is None else burst.scores(row).as_list(alternatives))
                news.append(job)
        return news
