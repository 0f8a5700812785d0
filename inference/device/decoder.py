"""Decodes a batch of sequences in place. The CPU launches several steps at once, a *burst*, without synchronising."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from ...kernels.backend import BACKEND_NAMES, resolve_backend
from ...kernels.gpu import next_power_of_2, tile_count
from ...kernels.graphs import Graphs
from ...model.decoding.slots import Slots
from ...model.decoding.step import advance
from ...model.modeling import TnlForCausalLM
from ...model.stack import components_of
from ..requests import Sampling
from ..state import TextState
from .sampler import Needs, Sampler, Scores

ROW_MULTIPLE = 16  # a CUDA graph's batch size is a multiple of this, or a smaller power of 2


class Burst:
    """A few new tokens of each slot, which are being copied to the host."""

    def __init__(self, tokens: list[Tensor], scores: list[Scores]) -> None:
        def to_host(steps: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
            return torch.stack(steps, 1).to("cpu", non_blocking=True)

        self._tokens = to_host(tokens)
        self._scores = [to_host(part) for part in zip(*scores)]
        self._arrived = torch.cuda.current_stream(tokens[0].device).record_event() if tokens[0].is_cuda else None

    def tokens(self) -> list[list[int]]:
        """Waits for the copy, and returns each row's tokens."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tokens.tolist()

    def scores(self, row: int) -> Scores:
        """Returns a row's log-probabilities, if the burst computed them. Call `tokens` first."""
        return Scores(*(part[row] for part in self._scores))


class Decoder:
    """Decodes up to `rows` sequences, each in one slot. The slots in use are always the first ones."""

    def __init__(self, model: TnlForCausalLM, rows: int, capacity: int) -> None:
        architecture, device = model.config.architecture, model.device
        vocab_size = model.config.vocab_size
        self.model = model
        self.slots = Slots.empty(model.model.layers, rows, capacity, device)
        banned = model.generation_config.suppress_tokens or []
        self.sampler = Sampler(rows, vocab_size, banned, device, architecture.backend)
        can_replay = all(layer.can_replay(architecture) for layer in components_of(architecture).values())
        if architecture.experts and resolve_backend(architecture.backend, device, model.dtype) == "torch":
            can_replay = False  # The experts' PyTorch path reads its counts.
        self.graphs = Graphs(device) if device.type == "cuda" and can_replay else None
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=device)  # each slot's next input
        self._logits = torch.zeros(rows, vocab_size, device=device)
        self._scores = Scores.of(self._logits, self._tokens)

    def describe(self) -> str:
        backend = BACKEND_NAMES[resolve_backend(self.model.config.backend, self.model.device, self.model.dtype)]
        return f"{backend} kernels on {self.model.device}, {'without' if self.graphs is None else 'in'} CUDA graphs"

    def fill(self, row: int, state: TextState, sampling: Sampling, saved: list[Tensor] | None = None) -> None:
        """Puts a text that is prefilled up to its last token into a slot, with what `save` gave if it was preempted."""
        if saved is None or not self.model.model.is_recurrent:
            self.slots.fill(row, self.model.model.layers, state.layers, length=state.read)
        if saved is None:
            self.sampler.fill(row, sampling, prompt=state.ids)
            self._tokens[row].fill_(int(state.ids[-1]))
        for target, source in zip(self._slot_tensors(), saved or []):
            target[row].copy_(source)

    def save(self, row: int) -> list[Tensor]:
        """Copies a slot to the host. A growing KV cache is left out: it is large, and a prefill restores it."""
        tensors = self._slot_tensors(with_state=self.model.model.is_recurrent)
        return [x[row].to("cpu", copy=True) for x in tensors]

    def move(self, source: int, target: int) -> None:
        for x in self._slot_tensors():
            x[target].copy_(x[source])

    def _slot_tensors(self, with_state: bool = True) -> list[Tensor]:
        return [self._tokens, *self.sampler.tensors(), *(self.slots.tensors() if with_state else ())]

    def run(self, draws: Tensor, needs: Needs) -> Burst:
        """Launches a step for each row of `draws`, which is `[steps, slots in use]` of random numbers in [0, 1)."""
        used = draws.shape[1]
        rows = self._padded(used)
        if rows > used:
            self.slots.positions[used:rows].zero_()  # Idle rows then have almost no keys to attend to.
        tokens, scores = [], []
        for line in draws.to(self._tokens.device, non_blocking=True):
            self._launch(rows, partial(self._advance, rows))
            if needs.sampling:
                self.sampler.draws[:used].copy_(line)
            self._launch((rows, needs), partial(self._choose, rows, needs))
            tokens.append(self._tokens[:used].clone())
            if needs.scores:
                scores.append(Scores(*(part[:used].clone() for part in self._scores)))
        return Burst(tokens, scores)

    def _padded(self, used: int) -> int:
        """Rounds a batch size up to that of a CUDA graph. Nobody reads the results of the extra rows."""
        if self.graphs is None:
            return used
        rounded = next_power_of_2(used) if used < ROW_MULTIPLE else tile_count(used, ROW_MULTIPLE) * ROW_MULTIPLE
        return min(rounded, len(self._tokens))

    def _launch(self, key: Hashable, function: Callable[[], None]) -> None:
        if self.graphs is None:
            function()
        else:
            self.graphs.run(key, function)

    def _advance(self, rows: int) -> None:
        ids = self._tokens[:rows].clamp(min=0)  # A non-finite row keeps decoding until the CPU sees it.
        self._logits[:rows] = advance(self.model, ids, self.slots.view(0, rows))

    def _choose(self, rows: int, needs: Needs) -> None:
        logits = self._logits[:rows]
        self._tokens[:rows] = tokens = self.sampler.choose(logits, needs)
        if needs.scores:
            for kept, part in zip(self._scores, Scores.of(logits, tokens.clamp(min=0))):
                kept[:rows] = part
