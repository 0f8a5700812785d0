"""What a token mixer is. All that the trainer, generation and export know about one, they ask it here."""

from enum import Enum
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .architecture import Architecture
from .layout import Layout

State = tuple[Tensor, ...]  # what a mixer hands on. The first axis of each tensor is the document.


def to_documents(state: State, layout: Layout) -> State:
    """Gives each row's state to the document that goes on in this slice, and zeros to all others."""
    assert layout.edges is not None
    return tuple(layout.edges.receive(x, documents=len(layout.cu_seqlens) - 1) for x in state)


def to_rows(state: State, layout: Layout) -> State:
    """The state of each row's last document in this slice."""
    assert layout.edges is not None
    return tuple(x.index_select(0, layout.edges.last) for x in state)


class OptimizerRole(Enum):
    MATRIX = "matrix"  # a linear map: it has weight decay, and Muon takes it if the run uses Muon
    DECAYED = "decayed"  # always AdamW, with weight decay
    UNDECAYED = "undecayed"  # always AdamW, without


class Use(NamedTuple):
    """How a run will give its sequences to the model."""

    packed: bool  # a row holds several documents, which must stay apart
    sliced: bool  # a row passes in slices, as segments or on several ranks


class KeptSteps(NamedTuple):
    """Vectors of the model's width. One in fp32 counts as two."""

    eager: int = 0
    compiled: int = 0


class Mixer(nn.Module):
    """The part of a block that moves information between tokens. It is built as `Mixer(architecture, layer)`.

    A subclass must define `mix`. All else has a default.
    """

    # The first version of a saved model that may name it. A release that reads less asks for an upgrade.
    format_version: ClassVar[int] = 1
    # A model card calls the model this, and gives it this tag, if any of its layers has this mixer.
    card_title: ClassVar[str | None] = None
    card_tag: ClassVar[str | None] = None
    # The `model` keys that mean nothing without such a mixer. A run warns if one is set in vain.
    own_keys: ClassVar[tuple[str, ...]] = ()
    # For the memory estimate: its widest projection passes an activation, whose slope an FP8 run keeps.
    has_activation: ClassVar[bool] = True
    # Likewise: a gate or a norm lies between its mixing and its last layer.
    has_output_gate: bool = True
    # Likewise: what its elementwise steps keep of a token beyond linear attention's, if nothing is computed again.
    kept_steps: ClassVar[KeptSteps] = KeptSteps()

    # What it computes

    def mix(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        """Mixes `[N, d]` causally within each document, going on from `state`. Returns the next state if wanted."""
        raise NotImplementedError

    def step(self, x: Tensor, layout: Layout, state: State) -> tuple[Tensor, State | None]:
        """Decodes one token of each document, without gradients. Override it if that has a faster way than `mix`.

        With `layout.in_slots` it may overwrite the state, and return the same tensors.
        """
        return self.mix(x, layout, state, want_state=True)

    def forward(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        if state is not None and want_state and not torch.is_grad_enabled() and layout.is_one_token_each:
            return self.step(x, layout, state)
        return self.mix(x, layout, state, want_state)

    def prepare(self, layout: Layout) -> Layout:
        """Adds to the layout what all layers of this class share. The first of them is asked, once in a pass."""
        return layout

    def empty_state(self, documents: int, device: torch.device) -> State:
        """The state before any token. Define it only if the state does not grow."""
        raise NotImplementedError

    def empty_slots(self, rows: int, capacity: int, device: torch.device) -> State:
        """The state that `step` gets with `layout.in_slots`: of one size, for sequences of up to `capacity` tokens."""
        return self.empty_state(rows, device)

    def fill_slot(self, slot: State, state: State | None, length: int) -> None:
        """Writes into one row of `empty_slots` what `mix` gave for a document of `length` tokens, or None for 0."""
        for target, source in zip(slot, state or (self.empty_state(1, slot[0].device) if slot else ()), strict=True):
            target.copy_(source)

    def enter_slice(self, state: State, layout: Layout) -> State:
        """From the state of each row where a segment begins, to what `mix` takes: that of each of its documents."""
        return to_documents(state, layout)

    def leave_slice(self, state: State, layout: Layout) -> State:
        """From what `mix` gave for a segment, to the state of each row."""
        return to_rows(state, layout)

    # Its parameters

    def initial_values(self) -> dict[str, Tensor]:
        """The first values of its parameters and buffers, by their names within it.

        Of those that it leaves out, a linear layer starts from a normal distribution, and any other from what the
        constructor gave it. List every buffer that is not saved: loading a model does not keep the constructor's.
        """
        return {}

    def optimizer_roles(self) -> dict[str, OptimizerRole]:
        """The roles of its parameters, by their names within it.

        Of those that it leaves out, a linear layer's weight is a matrix, a vector is undecayed, and any other decayed.
        """
        return {}

    # What it can do. These are asked before a model exists.

    @classmethod
    def has_fixed_state(cls, architecture: Architecture) -> bool:
        """Whether the state has one size at any length, which segments and reading a prompt in chunks rely on."""
        return cls.empty_state is not Mixer.empty_state

    @classmethod
    def has_slots(cls, architecture: Architecture) -> bool:
        """Whether `empty_slots` works, which tnl's own decoder and a static cache rely on."""
        return cls.has_fixed_state(architecture) or cls.empty_slots is not Mixer.empty_slots

    @classmethod
    def can_split(cls, architecture: Architecture) -> bool:
        """Whether `mix` follows `layout.split`, so that ranks can share a sequence."""
        return False

    @classmethod
    def can_replay(cls, architecture: Architecture) -> bool:
        """Whether a CUDA graph may replay it: the host reads no tensor's values, and nothing is random."""
        return False

    @classmethod
    def gains_from_compiling(cls, architecture: Architecture) -> bool:
        """Whether it has elementwise steps of its own, for which an FP8 run should wait for `torch.compile`."""
        return True

    @classmethod
    def divides_width(cls, architecture: Architecture) -> bool:
        """Whether it needs `architecture.head_size`, so that the number of heads must divide the model's width."""
        return True

    @classmethod
    def check(cls, architecture: Architecture, layers: list[int]) -> None:
        """Raises a `ValueError` that names the fix if the options do not suit it. `layers` are those that have it."""

    @classmethod
    def check_use(cls, architecture: Architecture, use: Use) -> None:
        """Likewise, if it cannot be trained in this way."""

    @classmethod
    def check_device(cls, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        """Likewise, if it cannot run on such tensors."""

    # What a run reports

    def flops_per_token(self, context: float) -> float:
        """Forward FLOPs outside its linear layers, when a token has `context` tokens before it on average."""
        return 0

    def kept_channels(self) -> int:
        """How many values of a token its backward pass keeps, beside its output and its linear layers' results."""
        return 0

    def kernel_name(self, device: torch.device, dtype: torch.dtype) -> str:
        """What computes it on such tensors."""
        return type(self).__name__
