"""The interface of a token mixer. Training, generation and export know a mixer only through it."""

from typing import ClassVar

import torch
from torch import Tensor

from .architecture import Architecture
from .component import Component, OptimizerRole, Use
from .layout import Layout

__all__ = ["Mixer", "OptimizerRole", "State", "Use"]

State = tuple[Tensor, ...]  # what a mixer remembers of earlier tokens. The first axis of each tensor is the document.


def to_documents(state: State, layout: Layout) -> State:
    """Gives each row's state to the document that continues in this slice, and zeros to all other documents."""
    assert layout.edges is not None
    return tuple(layout.edges.receive(x, documents=len(layout.cu_seqlens) - 1) for x in state)


def to_rows(state: State, layout: Layout) -> State:
    """Returns the state of each row's last document in this slice."""
    assert layout.edges is not None
    return tuple(x.index_select(0, layout.edges.last) for x in state)


class Mixer(Component):
    """The part of a block that moves information between tokens. A subclass must define `mix`."""

    # The model card of an export has this title and this tag if any layer has this mixer.
    card_title: ClassVar[str | None] = None
    card_tag: ClassVar[str | None] = None
    # The mixer-specific fields of `Architecture` that this mixer reads. A run warns of one that no mixer reads.
    own_keys: ClassVar[tuple[str, ...]] = ()

    def mix(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        """Mixes `[N, d]` causally within each document, continuing from `state`. Returns the next state if wanted."""
        raise NotImplementedError

    def step(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State | None]:
        """Decodes one token of each document, without gradients. Override it if there is a faster way than `mix`.

        With `layout.in_slots` it may overwrite the state, and return the same tensors.
        """
        return self.mix(x, layout, state, want_state=True)

    def forward(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        if state is not None and want_state and not torch.is_grad_enabled() and layout.is_one_token_each:
            return self.step(x, layout, state)
        return self.mix(x, layout, state, want_state)

    def prepare(self, layout: Layout) -> Layout:
        """Adds to the layout what all layers of this class share. It is called once a pass, on the first of them."""
        return layout

    def empty_state(self, documents: int, device: torch.device) -> State:
        """Returns the state before any token. Define it only if the state does not grow."""
        raise NotImplementedError

    def empty_slots(self, rows: int, capacity: int, device: torch.device) -> State:
        """Returns the decoder's preallocated state for sequences of up to `capacity` tokens, which `step` updates."""
        return self.empty_state(rows, device)

    def fill_slot(self, slot: State, state: State | None, length: int) -> None:
        """Copies into one row of `empty_slots` the state that `mix` gave after `length` tokens, or None after 0."""
        for target, source in zip(slot, state or (self.empty_state(1, slot[0].device) if slot else ()), strict=True):
            target.copy_(source)

    def enter_slice(self, state: State, layout: Layout) -> State:
        """Converts the state of each row at the start of a segment into what `mix` takes: one for each document."""
        return to_documents(state, layout)

    def leave_slice(self, state: State, layout: Layout) -> State:
        """Converts the state that `mix` gave for a segment into one for each row."""
        return to_rows(state, layout)

    @classmethod
    def has_fixed_state(cls, architecture: Architecture) -> bool:
        """Returns whether the state has one size at any length, as segments and chunked prefill need."""
        return cls.empty_state is not Mixer.empty_state

    @classmethod
    def has_slots(cls, architecture: Architecture) -> bool:
        """Returns whether `empty_slots` works, as tnl's own decoder and a static cache need."""
        return cls.has_fixed_state(architecture) or cls.empty_slots is not Mixer.empty_slots

    @classmethod
    def can_split(cls, architecture: Architecture) -> bool:
        """Returns whether `mix` follows `layout.split`, as sequence parallelism needs."""
        return False

    @classmethod
    def divides_width(cls, architecture: Architecture) -> bool:
        """Returns whether the mixer reads `architecture.head_size`, so that the heads must divide the width."""
        return True

    def flops_per_token(self, context: float) -> float:
        """Returns the forward FLOPs outside its linear layers, for a token with `context` tokens before it."""
        return 0

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        """Returns the name of the kernel that computes the mixer on this device, for the run's summary."""
        return type(self).__name__
