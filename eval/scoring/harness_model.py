"""Adapts a loaded model to lm-evaluation-harness."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...data.errors import DataError
from ...inference.engine import Engine, Generator
from ...inference.generators import generator_for
from ...inference.requests import Sampling
from .perplexity import CHUNK, predictions


class Scorer(HFLM):
    """Records which items had a prompt truncated, and scores long requests in bounded memory."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.truncated: set[tuple[str, int]] = set()  # each item's task and number
        self._truncated_prompts: set[str] = set()

    def loglikelihood(self, requests: list[Any], **options: Any) -> Any:
        return self._noting_truncation(super().loglikelihood, requests, options)

    def generate_until(self, requests: list[Any], **options: Any) -> Any:
        return self._noting_truncation(super().generate_until, requests, options)

    def _noting_truncation(self, answer: Callable, requests: list[Any], options: dict[str, Any]) -> Any:
        self._truncated_prompts.clear()
        results = answer(requests, **options)
        self.truncated |= {(x.task_name, x.doc_id) for x in requests if x.args[0] in self._truncated_prompts}
        return results

    def tok_batch_encode(self, strings: list[str], left_truncate_len: int, **options: Any) -> tuple[Tensor, Tensor]:
        ids, mask = super().tok_batch_encode(strings, **options)
        self._truncated_prompts |= {text for text, row in zip(strings, mask) if row.sum() > left_truncate_len}
        return ids[:, -left_truncate_len:], mask[:, -left_truncate_len:]

    def _loglikelihood_tokens(self, requests: list[Any], **options: Any) -> list[tuple[float, bool]]:
        fitted = [self._within_window(*request) for request in requests]
        is_short = [len(prompt) + len(answer) <= CHUNK + 1 for _, prompt, answer in fitted]
        short = [request for request, own in zip(fitted, is_short) if own]
        batched = iter(super()._loglikelihood_tokens(short, **options) if short else ())
        return [next(batched) if own else self._score_in_chunks(*x[1:]) for x, own in zip(fitted, is_short)]

    def _within_window(self, texts: Any, prompt: list[int], answer: list[int]) -> tuple[Any, list[int], list[int]]:
        room = self.max_length + 1 - len(answer)
        if room < 1:
            raise DataError(f"an answer has {len(answer):,} tokens, more than window={self.max_length}. Raise window.")
        if len(prompt) > room:
            self._truncated_prompts.add(texts[0])
        return texts, prompt[-room:], answer

    @torch.no_grad()
    def _score_in_chunks(self, prompt: list[int], answer: list[int]) -> tuple[float, bool]:
        """Returns the answer's log-likelihood, and whether it is the greedy one. The harness would hold all logits."""
        total, is_greedy = 0.0, True
        for _, logits, targets in predictions(self.model, np.array(prompt + answer), context_only=len(prompt) - 1):
            total -= float(F.cross_entropy(logits, targets, reduction="sum"))
            is_greedy &= torch.equal(logits.argmax(-1), targets)
        return total, is_greedy


class DecodingScorer(Scorer):
    """Gives greedy generation to tnl's decoder. A task that asks for more gets transformers' `generate`."""

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **settings: Any) -> Tensor:
        """Returns the padded prompts `[B, T]`, followed by their completions."""
        is_greedy = not any(value for name, value in settings.items() if name != "attention_mask")
        if not is_greedy or max_length > self.max_length or not isinstance(self._generator, Engine):
            return super()._model_generate(context, max_length, stop, **settings)
        sampling = Sampling(max_new_tokens=max_length - context.shape[1], stop=[text for text in stop if text])
        prompts = [row[real.bool()].tolist() for row, real in zip(context, settings["attention_mask"])]
        new = [torch.tensor(x.tokens, dtype=context.dtype) for x in self._generator.generate(prompts, sampling)]
        return torch.cat([context.cpu(), pad_sequence(new, batch_first=True, padding_value=self.eot_token_id)], 1)

    @functools.cached_property
    def _generator(self) -> Generator:
        return generator_for(self.model, self.tokenizer, self.batch_size, self.max_length)
