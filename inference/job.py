"""One request on its way through the engine."""

import random
import time
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

from .device.sampler import NOT_FINITE, Needs
from .requests import Completion, Sampling, Score
from .state import TextState
from .text import Speller, StopStrings


class Job:
    def __init__(self, state: TextState, sampling: Sampling, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        self.state = state  # as far as the prompt has been read. Its layers are dropped when it gets a slot
        self.sampling = sampling
        self.needs = Needs.of(sampling)
        self.completion = Completion(prompt=state.ids.tolist(), cached_tokens=state.read)
        self.unlaunched = sampling.max_new_tokens  # tokens that the decoder has yet to be asked for
        self.chance = random.Random(None if sampling.seed is None else str(sampling.seed))  # as a number, -1 would be 1
        self.idle_since = time.perf_counter()  # of its prompt's reading
        self._end_ids = () if sampling.ignore_eos else end_ids
        self._speller = Speller(tokenizer, before=self.completion.prompt)
        self._stop = StopStrings(sampling.stop)

    @property
    def is_finished(self) -> bool:
        return self.completion.finish_reason is not None

    def receive(self, tokens: Sequence[int], scores: Sequence[Score]) -> None:
        """Takes the tokens of a burst, up to the one that ends the completion."""
        completion = self.completion
        for index, token in enumerate(tokens):
            if token == NOT_FINITE:
                return self.finish("not_finite")
            piece = "" if token in self._end_ids else self._speller.add(token)
            completion.tokens.append(token)
            completion.pieces.append(piece)
            completion.scores += scores[index : index + 1]
            completion.text += self._stop.add(piece)
            if self._stop.found or token in self._end_ids:
                return self.finish("stop")
            if len(completion.tokens) == self.sampling.max_new_tokens:
                return self.finish("length")

    def finish(self, reason: str) -> None:
        completion = self.completion
        if completion.tokens and not self._stop.found:
            rest = self._speller.rest()
            completion.pieces[-1] += rest
            completion.text += self._stop.held + rest
        completion.finish_reason = reason
