"""One layer of the model: a token mixer and a feed-forward layer, each on a residual branch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .architecture import Architecture
from .feed_forward import Auxiliary
from .layers import norm, start_with_std
from .layout import Layout
from .mixer import State, to_documents, to_rows
from .parts.decoding import DecodingResidual
from .parts.residual import Branch, Residual
from .parts.short_conv import ShortConv
from .registry import find_feed_forward, find_mixer

BlockOutput = tuple[Tensor, State | None, Auxiliary | None]


class StateParts(NamedTuple):
    """A block's state is its mixer's, followed by the last inputs of its two convolutions if it has them."""

    mixer: State | None
    mixer_tail: Tensor | None = None
    mlp_tail: Tensor | None = None

    def joined(self) -> State | None:
        if self.mixer_tail is None or self.mlp_tail is None:
            return self.mixer
        return (*(self.mixer or ()), self.mixer_tail, self.mlp_tail)


class Block(nn.Module):
    """Computes `x += mixer(norm(x)); x += mlp(norm(x))`. With `model.short_conv`, a convolution follows each norm.

    A `Residual` computes each of the two sums: with plain PyTorch modules, on the fused sublayers in the model's dtype
    or in FP8, or with the kernels of decoding.

    `recompute` is the level of activation checkpointing, which trades time for memory in the backward pass:
        none         nothing is recomputed
        elementwise  only the results of matmuls and attention are saved
        mlp          the mixer is treated as in elementwise, and the whole feed-forward layer runs again
        full         only the block's input is saved
    """

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        self.mixer_norm = norm(architecture)
        self.mlp_norm = norm(architecture)
        self.mixer = find_mixer(architecture.layer_mixers[layer])(architecture, layer)
        self.mlp = find_feed_forward(architecture.layer_feed_forwards[layer])(architecture, layer)
        self.mixer_conv = ShortConv(architecture) if architecture.short_conv else None
        self.mlp_conv = ShortConv(architecture) if architecture.short_conv else None
        for last_layer in (getattr(self.mixer, "out", None), getattr(self.mlp, "down", None)):
            start_with_std(last_layer, architecture.output_std)
        self.recompute = "none"
        self.fused: Residual | None = None  # `fuse_blocks` sets these two.
        self.fp8: Residual | None = None
        self._plain = Residual()
        self._decoding = DecodingResidual(architecture.backend)
        self._compiled: Callable | None = None

    def forward(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> BlockOutput:
        """Returns the residual stream `[N, d]`, the next state if it is wanted, and what the `mlp` reports."""
        if layout.in_slots:
            return self._branches(x, layout, state, want_state, "none")
        return (self._compiled or Block._with_recomputation)(self, x, layout, state, want_state)

    def mixer_input(self, x: Tensor, layout: Layout) -> Tensor:
        """Returns what the mixer reads of the residual stream, in documents that begin in this pass."""
        return Branch(self.mixer_norm, self.mixer_conv, self.mixer).layer_input(x, layout, None, want_state=False)[0]

    def mixer_output(self, x: Tensor, layout: Layout) -> Tensor:
        """Returns what the mixer adds to the residual stream. It is not fused, since that would round the sum."""

        def mix(x: Tensor) -> Tensor:
            return self.mixer(self.mixer_input(x, layout), layout, None, False)[0]

        return self._plain.saving_inputs(mix, x) if self.recompute != "none" and torch.is_grad_enabled() else mix(x)

    def after_mixer(self, x: Tensor, layout: Layout) -> Tensor:
        """Returns the block's output, from the residual stream to which `mixer_output` has been added."""
        return self._feed_forward(x, layout, None, want_state=False)[0]

    def compile_whole(self, backend: Any) -> None:
        """Compiles the block as one graph, for any number of tokens. Blocks of one kind share the compilation."""
        self._compiled = torch.compile(Block._with_recomputation, dynamic=True, fullgraph=True, backend=backend)

    def _with_recomputation(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> BlockOutput:
        level = self.recompute if torch.is_grad_enabled() else "none"
        if level == "full":
            return self._residual(layout).saving_inputs(self._branches, x, layout, state, want_state, "none")
        return self._branches(x, layout, state, want_state, level)

    def _branches(self, x: Tensor, layout: Layout, state: State | None, want_state: bool, level: str) -> BlockOutput:
        residual = self._residual(layout)
        old = self.parts_of(state)
        x, mixer_state, mixer_tail = residual.recomputing(
            self.mixer, level, self._mix, x, layout, old.mixer, old.mixer_tail, want_state
        )
        x, auxiliary, mlp_tail = residual.recomputing(
            self.mlp, level, self._feed_forward, x, layout, old.mlp_tail, want_state
        )
        return x, StateParts(mixer_state, mixer_tail, mlp_tail).joined(), auxiliary

    def _mix(self, x: Tensor, layout: Layout, state: State | None, tail: Tensor | None, want_state: bool) -> tuple:
        branch = Branch(self.mixer_norm, self.mixer_conv, self.mixer)
        return self._residual(layout).add(branch, x, layout, tail, want_state, state, want_state)

    def _feed_forward(self, x: Tensor, layout: Layout, tail: Tensor | None, want_state: bool) -> tuple:
        branch = Branch(self.mlp_norm, self.mlp_conv, self.mlp)
        return self._residual(layout).add(branch, x, layout, tail, want_state)

    def _residual(self, layout: Layout) -> Residual:
        if layout.in_slots:
            return self._decoding
        return self.fp8 if self.fp8 is not None and self.training else self.fused or self._plain

    def parts_of(self, state: State | None) -> StateParts:
        if state is None or self.mixer_conv is None:
            return StateParts(state)
        return StateParts(state[:-2] or None, mixer_tail=state[-2], mlp_tail=state[-1])

    def empty_state(self, documents: int, device: torch.device) -> State:
        """Returns the state before any token. The mixer's state must have a fixed size."""
        tails = [conv.empty_tail(documents, device) for conv in self._convs()]
        return (*self.mixer.empty_state(documents, device), *tails)

    def empty_slots(self, rows: int, capacity: int, device: torch.device) -> State:
        tails = [conv.empty_tail(rows, device) for conv in self._convs()]
        return (*self.mixer.empty_slots(rows, capacity, device), *tails)

    def fill_slot(self, slot: State, state: State | None, length: int) -> None:
        """Copies one document's state after `length` tokens, or None after 0, into one row of `empty_slots`."""
        own, given = self.parts_of(slot), self.parts_of(state)
        self.mixer.fill_slot(own.mixer or (), given.mixer, length)
        for tail, source in ((own.mixer_tail, given.mixer_tail), (own.mlp_tail, given.mlp_tail)):
            if tail is not None:
                tail.copy_(torch.zeros_like(tail) if source is None else source)

    def enter_slice(self, state: State, layout: Layout) -> State:
        """Converts the state of each row at the start of a segment into what `forward` takes."""
        own = len(state) - len(self._convs())
        return (*self.mixer.enter_slice(state[:own], layout), *to_documents(state[own:], layout))

    def leave_slice(self, state: State, layout: Layout) -> State:
        """Converts the state that `forward` gave for a segment into one for each row."""
        own = len(state) - len(self._convs())
        return (*self.mixer.leave_slice(state[:own], layout), *to_rows(state[own:], layout))

    def kernel_names(self, device: torch.device, dtype: torch.dtype) -> set[str]:
        names = {self.mixer.kernel_name(device, dtype), *(conv.kernel_name(device, dtype) for conv in self._convs())}
        names |= {name} if (name := self.mlp.kernel_name(device, dtype)) else set()
        return names | {"Fused sublayers"} if self.fused else names

    def _convs(self) -> list[ShortConv]:
        return [conv for conv in (self.mixer_conv, self.mlp_conv) if conv is not None]
