"""Adapts a loaded model to lm-evaluation-harness."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from ...data.errors import DataError
from ...inference.engine import Engine, Generator
from ...inference.generators import generator_for
from ...inference.requests import Sampling
from ...model.modeling import TnlForCausalLM
from .likelihood import CHUNK, Text, score_texts


class Scorer(HFLM):
    """Records which items had a prompt truncated, and scores requests in bounded memory."""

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
        # The harness holds all logits of a padded batch, so it gets only the short requests of other people's models.
        is_foreign = not isinstance(self.model, TnlForCausalLM)
        is_theirs = [is_foreign and len(prompt) + len(answer) <= CHUNK + 1 for _, prompt, answer in fitted]
        for_them, for_us = ([x for x, flag in zip(fitted, is_theirs) if flag is wanted] for wanted in (True, False))
        theirs = iter(super()._loglikelihood_tokens(for_them, **options) if for_them else ())
        ours = iter(self._score(for_us, hide_progress=options.get("disable_tqdm", False)))
        return [next(theirs if flag else ours) for flag in is_theirs]

    def _within_window(self, texts: Any, prompt: list[int], answer: list[int]) -> tuple[Any, list[int], list[int]]:
        room = self.max_length + 1 - len(answer)
        if room < 1:
            raise DataError(f"an answer has {len(answer):,} tokens, more than window={self.max_length}. Raise window.")
        if len(prompt) > room:
            self._truncated_prompts.add(texts[0])
        return texts, prompt[-room:], answer

    def _score(self, requests: list[Any], hide_progress: bool) -> list[tuple[float, bool]]:
        """Returns each answer's log-likelihood, and whether it is the greedy one.

        Requests that differ only in their last token share their inputs, as the letters of a multiple choice do.
        """
        groups: dict[tuple[bytes, int], list[int]] = {}
        for index, (_, prompt, answer) in enumerate(requests):
            groups.setdefault((np.array(prompt + answer[:-1]).tobytes(), len(answer)), []).append(index)
        longest_first = sorted(groups.items(), key=lambda group: -len(group[0][0]))
        texts = (
            Text(np.frombuffer(inputs, np.int64), np.array([requests[index][2] for index in members], np.int64))
            for (inputs, _), members in longest_first
        )
        scores = tqdm(score_texts(self.model, texts), "Scoring", len(groups), disable=hide_progress or not groups)
        results: dict[int, tuple[float, bool]] = {}
        for (logprobs, is_greedy), (_, members) in zip(scores, longest_first):
            results.update(zip(members, zip(logprobs.sum(1).tolist(), is_greedy.all(1).tolist())))
        return [results[index] for index in range(len(requests))]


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
