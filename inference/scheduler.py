"""Decides what the device does next, prefill or decoding, and shares the batch's slots fairly between requests."""

import math
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .device.decoder import Burst, Decoder
from .device.prefill import choose_batch, prefill_slices, score_slice, tokens_to_prefill
from .device.sampler import Needs
from .device.short_prompts import ShortPrompts
from .job import Job
from .prefix_cache import SHORTEST, PrefixCache
from .state import TextState

GPU_BURST = 8  # tokens. On a CPU the host computes them itself, so it gains nothing by synchronising less often
DECODING_SHARE = 4  # while most jobs are decoding, decoding gets this many times the time of the last prefill
TURN_SECONDS = 3.0  # for which a job may keep its slot from a request that has one slot fewer


class Scheduler:
    """Moves each job from `waiting` through `prefilling` to `running`. A job in either of the last two holds a slot."""

    def __init__(self, decoder: Decoder, cache: PrefixCache) -> None:
        self.decoder = decoder
        self.cache = cache
        self.rows = len(decoder.slots.positions)
        self.burst = GPU_BURST if decoder.model.device.type == "cuda" else 1
        self.turn_seconds = TURN_SECONDS
        self.waiting: list[Job] = []
        self.prefilling: list[Job] = []
        self.running: list[Job] = []  # in the order of their slots
        self._short_prompts = ShortPrompts(decoder)
        self._launched: list[tuple[Burst, list[Job]]] = []  # and not yet received, the oldest first
        self._next_prefill = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.prefilling or self.running or self._launched)

    @torch.no_grad()
    def step(self) -> list[Job]:
        """Runs at most one prefill and decodes one burst. Returns the jobs that got tokens or finished.

        A burst is received only after the next one is launched, so that a GPU never waits for the host.
        """
        self.waiting = [job for job in self.waiting if not job.is_finished]
        self.prefilling = [job for job in self.prefilling if not job.is_finished]
        self._free_slots()
        if self.waiting:
            self._admit()
        updated = self._prefill_and_start()
        self._launch()
        in_flight = 1 if self.running and self.burst > 1 else 0
        while len(self._launched) > in_flight:
            updated += self._receive(*self._launched.pop(0))
        return list(dict.fromkeys(updated))

    def abandon(self) -> None:
        """Forgets every job, as after a failure of the device."""
        self.waiting, self.prefilling, self.running, self._launched = [], [], [], []

    def _free_slots(self) -> None:
        for row in reversed(range(len(self.running))):
            if self.running[row].is_finished or self.running[row].unlaunched <= 0:
                self._vacate(row)

    def _vacate(self, row: int) -> None:
        """Moves the last running job into the row, so that the rows in use stay the first ones."""
        last = self.running.pop()
        if row < len(self.running):
            self.decoder.move(source=len(self.running), target=row)
            self.running[row] = last

    def _admit(self) -> None:
        """Gives slots to waiting jobs, first to those whose requests would then hold the fewest.

        With no slot free, a job preempts one of the request that holds the most: at once if that evens out their
        shares, and after a turn if it only swaps them. So no request waits for another to finish.
        """
        now = time.perf_counter()
        held = Counter(job.request for job in self.prefilling + self.running)
        claimed, ranks = dict(held), {}
        for job in self.waiting:
            ranks[job] = claimed[job.request] = claimed.get(job.request, 0) + 1
        for job in sorted(self.waiting, key=ranks.__getitem__):
            if len(self.prefilling) + len(self.running) == self.rows:
                victim = max(self.prefilling + self.running, key=lambda x: (held[x.request], -x.turn_start))
                lead = held[victim.request] - held[job.request]
                if lead < 1 or (lead == 1 and now - max(victim.turn_start, job.turn_start) < self.turn_seconds):
                    return
                self._preempt(victim)
                victim.turn_start = now
                held[victim.request] -= 1
            self._reserve_slot(job)
            job.turn_start = job.last_prefill = now
            held[job.request] += 1

    def _preempt(self, job: Job) -> None:
        """Moves a job's state to the host, and its request to the back of the queue."""
        if job in self.running:
            row = self.running.index(job)
            job.paused = self.decoder.save(row)
            self._vacate(row)
        else:
            self.prefilling.remove(job)
            job.state = job.state.to("cpu")
        self.waiting = sorted([job, *self.waiting], key=lambda other: other.request == job.request)

    def _reserve_slot(self, job: Job) -> None:
        self.waiting.remove(job)
        self.prefilling.append(job)
        model, completion = self.decoder.model, job.completion
        if not model.model.is_recurrent and len(job.state.ids) < len(completion.prompt) + len(completion.tokens):
            job.state = TextState(np.array(completion.prompt + completion.tokens))  # its keys and values were not saved
        job.state = job.state.to(model.device)

    def _prefill_and_start(self) -> list[Job]:
        """Prefills a slice of some prompts, and starts decoding those that are complete. Returns jobs that end here.

        A prefill costs about the same for one short prompt as for many, so new prompts are left to gather for a while.
        """
        jobs = self.prefilling
        if not jobs or (len(jobs) < len(self.running) and time.perf_counter() < self._next_prefill):
            return []
        for job in jobs:
            if (key := _cache_key(job)) is not None:
                own = job.state.read
                job.state = self.cache.advance(key, job.state)
                job.completion.cached_tokens += job.state.read - own
        if incomplete := [job for job in jobs if tokens_to_prefill(job.state)]:
            start = time.perf_counter()
            self._prefill(incomplete)
            end = time.perf_counter()
            self._next_prefill = end + DECODING_SHARE * (end - start)
        ready = [job for job in jobs if not tokens_to_prefill(job.state)]
        for job in ready:
            self._start(job)
        return [job for job in ready if job.is_finished]

    def _prefill(self, jobs: list[Job]) -> None:
        """Runs one forward pass. The prompt that has waited longest goes first, so a long one holds up no short one."""
        model = self.decoder.model
        jobs = sorted(jobs, key=lambda job: job.last_prefill)
        texts = [self._up_to_reusable_end(job) for job in jobs]
        chosen = choose_batch(texts, model.model.is_recurrent)
        for index, (state, hidden) in zip(chosen, self._forward([texts[index] for index in chosen])):
            job = jobs[index]
            if len(state.ids) < len(job.state.ids):  # a later pass continues it, and a CUDA graph reuses its outputs
                state = state.fork()
            job.state, job.last_prefill = replace(state, ids=job.state.ids), time.perf_counter()
            if job.sampling.score_prompt and job.paused is None:
                job.completion.prompt_scores += score_slice(model, state, hidden, job.sampling.logprobs or 0)
            elif (key := _cache_key(job)) is not None and state.read <= len(job.state.ids) - job.transient_tokens:
                self.cache.store(key, state)

    def _up_to_reusable_end(self, job: Job) -> TextState:
        """Ends a pass where a conversation's next turn will diverge from this prompt, so that this state is cached."""
        end = len(job.state.ids) - job.transient_tokens
        if _cache_key(job) is not None and self.cache.budget and max(job.state.read, SHORTEST - 1) < end:
            return replace(job.state, ids=job.state.ids[: end + 1])
        return job.state

    def _forward(self, states: list[TextState]) -> list[tuple[TextState, Tensor]]:
        if self._short_prompts.fits(states):
            return self._short_prompts.prefill(states)
        if self.burst > 1:  # without a graph, launching the pass takes longer than the GPU needs for its current burst
            self._launch()
            self._free_slots()
        return prefill_slices(self.decoder.model, states)

    def _start(self, job: Job) -> None:
        self.prefilling.remove(job)
        if not all(math.isfinite(score.logprob) for score in job.completion.prompt_scores):
            job.finish("not_finite")
        elif job.sampling.max_new_tokens == 0:
            job.finish("length")
        else:
            self.decoder.fill(len(self.running), job.state, job.sampling, job.paused)
            self.running.append(job)
        job.state, job.paused = replace(job.state, layers=[]), None

    def _launch(self) -> None:
        if not self.running:
            return
        tokens = min(self.burst, max(job.unlaunched for job in self.running))
        draws = [[job.random.random() for job in self.running] for _ in range(tokens)]
        for job in self.running:
            job.unlaunched -= tokens
        needs = Needs.of_all(job.needs for job in self.running)
        self._launched.append((self.decoder.run(torch.tensor(draws), needs), list(self.running)))

    def _receive(self, burst: Burst, jobs: list[Job]) -> list[Job]:
        updated = []
        for row, (job, tokens) in enumerate(zip(jobs, burst.tokens())):
            if not job.is_finished:
                alternatives = job.sampling.logprobs
                job.receive(tokens, scores=[] if alternatives is None else burst.scores(row).as_list(alternatives))
                updated.append(job)
        return updated


def _cache_key(job: Job) -> str | None:
    """Returns a job's prefix cache key, or None if it bypasses the cache, as when it scores its prompt or resumes."""
    return None if job.sampling.score_prompt or job.paused is not None else job.cache_key
