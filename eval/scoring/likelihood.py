"""Computes the log-probabilities of given tokens, for any number of texts of any length.

A tnl model reads many texts packed into one forward pass, and its logits never exist. The CPU launches a pass before
it reads the scores of the one before, so the GPU does not wait for it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common.errors import ConfigError, RunError
from ...kernels.dense.target_scores import TargetScores, target_scores
from ...model.component import Use
from ...model.decoding.cache import TnlCache
from ...model.decoding.generation import CACHE
from ...model.layout import Layout
from ...model.modeling import TnlForCausalLM
from ...model.stack import check_use

CHUNK = 2048  # tokens in a forward pass on a CPU, or of a model that gives all its logits
GPU_PASS_VALUES = 2**25  # in the residual stream of a pass on a GPU: 32,768 tokens at a width of 1,024
SHORTEST = 64  # A text counts as at least this many tokens, because the kernels give each a chunk and a state.


class Text(NamedTuple):
    """A model's inputs, and the tokens to score after the last of them."""

    inputs: np.ndarray  # [T]
    targets: np.ndarray  # [alternatives, M]: what may follow each of the last M inputs

    @classmethod
    def of(cls, ids: np.ndarray, context: int = 1) -> "Text":
        """Asks for the scores of `ids[context:]`."""
        return cls(ids[:-1], ids[None, context:])

    def between(self, start: int, stop: int) -> "Text":
        """Returns those inputs, with the targets that follow them."""
        unscored = len(self.inputs) - self.targets.shape[1]
        return Text(self.inputs[start:stop], self.targets[:, max(start - unscored, 0) : max(stop - unscored, 0)])


class Likelihoods(NamedTuple):
    """The scores of a text's targets, in their shape."""

    logprobs: np.ndarray  # fp64
    is_greedy: np.ndarray  # whether the target is the model's likeliest token


def score_texts(
    model: Any, texts: Iterable[Text], advance: Callable[[int], object] = lambda _: None
) -> Iterator[Likelihoods]:
    """Yields the scores of each text in turn. `advance` gets the number of inputs of each forward pass."""
    earlier = None
    for batch in _batches(model, texts):
        launched = _Launched(model, batch, advance)
        if earlier is not None:
            yield from earlier.scores()
        earlier = launched
    if earlier is not None:
        yield from earlier.scores()


def _pass_tokens(model: Any) -> int:
    is_large = isinstance(model, TnlForCausalLM) and model.device.type == "cuda"
    return max(CHUNK, GPU_PASS_VALUES // max(model.config.hidden_size, 1024)) if is_large else CHUNK


def _batches(model: Any, texts: Iterable[Text]) -> Iterator[list[Text]]:
    """Groups consecutive texts into passes. A text that is too long for one is a group of its own."""
    if not isinstance(model, TnlForCausalLM):
        yield from ([text] for text in texts)
        return
    limit, can_pack = _pass_tokens(model), _can_pack(model)
    batch: list[Text] = []
    total = longest = 0
    for text in texts:
        size = max(len(text.inputs), SHORTEST)
        total, longest = total + size, max(longest, size)
        tokens = total if model.model.is_recurrent else (len(batch) + 1) * longest  # A state that grows is padded.
        if batch and (tokens > limit or not (can_pack or len(text.inputs) == len(batch[0].inputs))):
            yield batch
            batch, total, longest = [], size, size
        batch.append(text)
    if batch:
        yield batch


def _can_pack(model: TnlForCausalLM) -> bool:
    try:
        check_use(model.config.architecture, Use(packed=True, sliced=False))
    except ConfigError:
        return False
    return True


class _Launched:
    """The scores of some texts, which the device is computing and then copies to the host."""

    @torch.no_grad()
    def __init__(self, model: Any, texts: list[Text], advance: Callable[[int], object]) -> None:
        is_ours, limit, length = isinstance(model, TnlForCausalLM), _pass_tokens(model), len(texts[0].inputs)
        if length <= limit or (is_ours and not model.model.is_recurrent):  # A KV cache would save no memory.
            passes = [texts]
        else:
            passes = [[texts[0].between(start, start + limit)] for start in range(0, length, limit)]
        self._shapes = [text.targets.shape for text in texts]
        self._parts: list[Tensor] = []
        cache = None
        for own in passes:
            scores, cache = (_score_packed if is_ours else _score_logits)(model, own, cache, len(passes) > 1)
            self._parts.append(scores.to("cpu", non_blocking=True))
            advance(sum(len(text.inputs) for text in own))
        on_gpu = model.device.type == "cuda"
        self._arrived = torch.cuda.current_stream(model.device).record_event() if on_gpu else None

    def scores(self) -> Iterator[Likelihoods]:
        """Waits for the copies, and yields each text's scores."""
        if self._arrived is not None:
            self._arrived.synchronize()
        scores = torch.cat(self._parts).double().numpy()
        if np.isnan(scores).any():
            raise RunError("The model's logits are not finite. Try dtype=fp32, or an earlier checkpoint.")
        ends = np.cumsum([alternatives * count for alternatives, count in self._shapes])
        for own, shape in zip(np.split(scores, ends[:-1]), self._shapes):
            logprobs, is_greedy = own.reshape(*shape[::-1], 2).T
            yield Likelihoods(logprobs, is_greedy != 0)


def _score_packed(model: TnlForCausalLM, texts: list[Text], cache: Any, use_cache: bool) -> tuple[Tensor, Any]:
    """Returns `[targets, 2]` of log-probabilities and greedy flags, in the order of `_on_device`, and the cache."""
    ids, rows, targets = _on_device(texts, model.device)
    lengths = [len(text.inputs) for text in texts]
    cache = TnlCache() if use_cache and cache is None else cache
    if len(set(lengths)) == 1:
        layout = Layout.of_rows(len(texts), lengths[0], None if cache is None else cache.offsets, model.device)
    else:
        cu_seqlens = _sent([np.cumsum([0, *lengths])], model.device)
        layout = Layout.of_documents(cu_seqlens, total=len(ids), longest=max(lengths), offsets=None)

    def score(hidden: Tensor) -> Tensor:
        return _stacked(target_scores(hidden[rows], model.lm_head.weight, targets, model.config.backend))

    # The head is scored as the model's loss, because under ZeRO-3 its weight is whole only within this call.
    return model(ids[None], targets=ids[None], loss_of=score, layout=layout, cache=cache, return_dict=True).loss, cache


def _score_logits(model: Any, texts: list[Text], cache: Any, use_cache: bool) -> tuple[Tensor, Any]:
    """Does the work of `_score_packed` for one text, with any causal model of transformers."""
    ids, rows, targets = _on_device(texts, model.device)
    output = model(ids[None], use_cache=use_cache, **{CACHE: cache})
    return _stacked(TargetScores.of_logits(output.logits[0, rows], targets)), output.get(CACHE)


def _stacked(scores: TargetScores) -> Tensor:
    return torch.stack([scores.logprobs, scores.is_greedy.to(scores.logprobs.dtype)], 1)


def _on_device(texts: list[Text], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Returns all inputs, the input that each target follows, and the targets. Alternatives are neighbours."""
    ends = itertools.accumulate(len(text.inputs) for text in texts)
    rows = [np.arange(end - text.targets.shape[1], end).repeat(len(text.targets)) for text, end in zip(texts, ends)]
    targets = [text.targets.ravel(order="F") for text in texts]
    return _sent([text.inputs for text in texts], device), _sent(rows, device), _sent(targets, device)


def _sent(parts: list[np.ndarray], device: torch.device) -> Tensor:
    """Joins integers on the device. A copy from memory that is not pinned would wait for the GPU."""
    joined = torch.from_numpy(np.concatenate(parts, dtype=np.int64))
    return joined.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else joined.to(device)
