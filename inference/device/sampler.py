"""Chooses the next token of each slot on the device. A row's choice depends on nothing but its own settings."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.dense.likeliest import NOT_FINITE, likeliest
from ..requests import MOST_ALTERNATIVES, Sampling, Score

IN_PROMPT, GENERATED = 1, 2


class Needs(NamedTuple):
    """The stages of sampling that some row of a batch needs. The other stages are skipped."""

    penalties: bool
    sampling: bool
    truncation: bool
    scores: bool

    @classmethod
    def of(cls, sampling: Sampling) -> "Needs":
        penalties = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        return cls(
            penalties=bool(penalties or sampling.logit_bias),
            sampling=sampling.temperature > 0,
            truncation=sampling.temperature > 0 and (sampling.top_p < 1 or sampling.top_k > 0),
            scores=sampling.logprobs is not None,
        )

    @classmethod
    def of_all(cls, needs: Iterable["Needs"]) -> "Needs":
        return cls(*map(any, zip(*needs)))


class Scores(NamedTuple):
    """`Score`s as tensors, whose first axis is the token."""

    logprobs: Tensor
    likeliest: Tensor  # int64 [..., MOST_ALTERNATIVES]
    their_logprobs: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor) -> "Scores":
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(min(MOST_ALTERNATIVES, logits.shape[1]))
        return cls(logprobs.gather(1, tokens[:, None])[:, 0], top.indices, top.values)

    def as_list(self, alternatives: int) -> list[Score]:
        likeliest, theirs = (x[:, :alternatives].tolist() for x in (self.likeliest, self.their_logprobs))
        return [Score(own, list(zip(*top))) for own, *top in zip(self.logprobs.tolist(), likeliest, theirs)]


class _Settings(NamedTuple):
    """The sampling settings of a batch, each `[rows, 1]`."""

    temperature: Tensor
    top_p: Tensor
    top_k: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor


class Sampler:
    def __init__(
        self, rows: int, vocab_size: int, banned: Sequence[int], device: torch.device, backend: str = "auto"
    ) -> None:
        self._backend = backend
        self._settings = torch.ones(rows, len(_Settings._fields), device=device)
        self._bias = torch.zeros(rows, vocab_size, device=device)  # `logit_bias`, less the penalties so far
        self._seen = torch.zeros(rows, vocab_size, dtype=torch.int8, device=device)
        self._ban = torch.zeros(vocab_size, device=device)
        self._ban[[token for token in banned if token < vocab_size]] = -torch.inf
        self.draws = torch.zeros(rows, device=device)  # in [0, 1): the host gives each row a new one for each token

    def fill(self, row: int, sampling: Sampling, prompt: np.ndarray) -> None:
        """Sets a row's settings. It copies only the ids concerned, because a large copy makes the host synchronise."""

        def on_device(values: np.ndarray | list, dtype: torch.dtype) -> Tensor:
            return torch.tensor(values, dtype=dtype).to(self._ban.device, non_blocking=True)

        vocab_size = len(self._ban)
        values = {name: getattr(sampling, name) for name in _Settings._fields}
        values["top_k"] = min(sampling.top_k or vocab_size, vocab_size)
        self._settings[row].copy_(torch.tensor(list(values.values())), non_blocking=True)
        bias, seen = self._bias[row].zero_(), self._seen[row].zero_()
        if sampling.logit_bias:
            tokens = on_device(list(sampling.logit_bias), torch.int64)
            bias.index_copy_(0, tokens, on_device(list(sampling.logit_bias.values()), bias.dtype))
        if sampling.repetition_penalty != 1:  # the other penalties leave the prompt out
            seen.index_fill_(0, on_device(np.unique(prompt), torch.int64), IN_PROMPT)

    def tensors(self) -> list[Tensor]:
        """Returns the tensors that hold a row for each slot."""
        return [self._settings, self._bias, self._seen]

    def choose(self, logits: Tensor, needs: Needs) -> Tensor:
        """Chooses a token for each of the first rows, from their fp32 logits."""
        rows = len(logits)
        settings = _Settings(*self._settings[:rows].split(1, dim=1))
        bias, seen = self._bias[:rows], self._seen[:rows]
        if needs.penalties:
            penalty = settings.repetition_penalty
            logits = torch.where(seen > 0, torch.where(logits < 0, logits * penalty, logits / penalty), logits) + bias
        best = likeliest(logits, self._ban, self._backend)
        if not needs.sampling and not needs.penalties:
            return best
        tokens = best.clamp(min=0)[:, None]
        if needs.sampling:
            is_greedy = settings.temperature == 0
            logits = logits + self._ban
            weights = ((logits - logits.gather(1, tokens)) / settings.temperature.masked_fill(is_greedy, 1)).exp()
            if needs.truncation:
                weights = weights * (weights >= _least_kept(weights, settings))
            tokens = torch.where(is_greedy, tokens, _draw(weights, self.draws[:rows, None]))
        if needs.penalties:
            is_new = seen.gather(1, tokens) != GENERATED
            bias.scatter_add_(1, tokens, -settings.frequency_penalty - is_new * settings.presence_penalty)
            seen.scatter_(1, tokens, GENERATED)
        return tokens[:, 0].masked_fill_(best == NOT_FINITE, NOT_FINITE)


def _least_kept(weights: Tensor, settings: _Settings) -> Tensor:
    """Returns the smallest weight that `top_k` and then `top_p` leave in each row."""
    ranked = weights.sort(descending=True).values
    in_top_k = torch.arange(weights.shape[1], device=weights.device) < settings.top_k
    sums = (ranked * in_top_k).cumsum(1)
    in_top_p = (sums - ranked < settings.top_p * sums[:, -1:]) | (settings.top_p == 1)
    kept = (in_top_k & in_top_p).sum(1, keepdim=True)
    return ranked.gather(1, (kept - 1).clamp(min=0))


def _draw(weights: Tensor, draws: Tensor) -> Tensor:
    """Samples by inverse CDF: returns the first token at which the cumulative weight reaches `draws` of the total."""
    sums = torch.where(weights > 0, weights.cumsum(1), -1)  # a parallel sum may rise by rounding where nothing is added
    return (sums >= draws * sums.amax(1, keepdim=True)).byte().argmax(1, keepdim=True)
