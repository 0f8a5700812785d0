"""Defines a job: one sequence that the engine prefills and decodes."""

import math
import random
from collections.abc import Collection, Sequence

from torch import Tensor

from ..kernels.dense.likeliest import NOT_FINITE
from .device.sampler import Needs
from .requests import Completion, Sampling, Score
from .state import TextState
from .text import Detokenizer, StopStrings, Vocabulary


class Job:
    """A prompt, its sampling settings and its growing completion."""

    def __init__(self, state: TextState, sampling: Sampling, vocabulary: Vocabulary, end_ids: Collection[int]) -> None:
        self.state = state  # as far as the prompt is prefilled. Its layers are dropped when decoding starts
        self.sampling = sampling
        self.needs = Needs.of(sampling)
        self.completion = Completion(prompt=state.ids.tolist(), cached_tokens=state.read)
        self.unlaunched = sampling.max_new_tokens  # tokens that the decoder has yet to be asked for
        self.random = random.Random(None if sampling.seed is None else str(sampling.seed))  # as a number, -1 would be 1

        # A caller may set these before it submits the job.
        self.request: object = None  # The scheduler divides the slots fairly between these values.
        self.cache_key: str | None = ""  # jobs with the same key share cached states. None bypasses the cache
        self.transient_tokens = 0  # at the prompt's end, which the next turn of its conversation will not repeat

        # The scheduler sets these.
        self.turn_start = -math.inf  # when the job last got or lost a slot
        self.last_prefill = -math.inf
        self.paused: list[Tensor] | None = None  # what `Decoder.save` gave when the job lost its slot

        self._end_ids = () if sampling.ignore_eos else end_ids
        self._detokenizer = Detokenizer(vocabulary, before=self.completion.prompt)
        self._stop = StopStrings(sampling.stop, vocabulary.special_tokens)

    @property
    def is_finished(self) -> bool:
        return self.completion.finish_reason is not None

    def receive(self, tokens: Sequence[int], scores: Sequence[Score] = ()) -> None:
        """Appends new tokens, up to the one that ends the completion."""
        completion = self.completion
        for index, token in enumerate(tokens):
            if token == NOT_FINITE:
                return self.finish("not_finite")
            piece = "" if token in self._end_ids else self._detokenizer.add(token)
            completion.tokens.append(token)
            completion.pieces.append(piece)
            completion.scores += scores[index : index + 1]
            completion.text += self._stop.add(piece, token)
            if self._stop.found or token in self._end_ids:
                return self.finish("stop")
            if len(completion.tokens) == self.sampling.max_new_tokens:
                return self.finish("length")

    def finish(self, reason: str) -> None:
        completion = self.completion
        if completion.tokens and not self._stop.found:
            rest = self._detokenizer.rest()
            completion.pieces[-1] += rest
            completion.text += self._stop.held + rest
        completion.finish_reason = reason
