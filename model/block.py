"""One layer of the stack, and how much of it the backward pass computes again."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from .architecture import Architecture
from .layers import GatedFeedForward, norm, start_with_std
from .layout import Layout
from .mixer import State, to_documents, to_rows
from .parts.short_conv import ShortConv
from .registry import find_mixer


class StateParts(NamedTuple):
    """A block's state is its mixer's, followed by the tails of its two convolutions if it has them."""

    mixer: State | None
    mixer_tail: Tensor | None = None
    mlp_tail: Tensor | None = None

    def joined(self) -> State | None:
        if self.mixer_tail is None or self.mlp_tail is None:
            return self.mixer
        return (*(self.mixer or ()), self.mixer_tail, self.mlp_tail)


class Block(nn.Module):
    """`x += mixer(norm(x)); x += mlp(norm(x))`. With `model.short_conv`, a convolution follows each norm.

    `recompute` trades time for memory:
        none         autograd keeps what it likes
        elementwise  only the results of matrix products and attention are kept
        mlp          as elementwise, and the feed-forward layer runs again
        full         only the block's input is kept
    """

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        self.mixer_norm = norm(architecture)
        self.mlp_norm = norm(architecture)
        self.mixer = find_mixer(architecture.layer_mixers[layer])(architecture, layer)
        self.mlp = GatedFeedForward(architecture)
        self.mixer_conv = ShortConv(architecture) if architecture.short_conv else None
        self.mlp_conv = ShortConv(architecture) if architecture.short_conv else None
        self.recompute = "none"
        for last_layer in (getattr(self.mixer, "out", None), self.mlp.down):
            start_with_std(last_layer, architecture.output_std)

    def forward(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        if self.recompute == "none" or not torch.is_grad_enabled():
            return self._both(x, layout, state, want_state)
        if self.recompute == "full":
            return _keep_input(self._both, x, layout, state, want_state)
        keep_for_mlp = _keep_input if self.recompute == "mlp" else _keep_products
        old = self.parts_of(state)
        x, mixer_state, mixer_tail = _keep_products(self.mix, x, layout, old.mixer, old.mixer_tail, want_state)
        x, mlp_tail = keep_for_mlp(self._feed_forward, x, layout, old.mlp_tail, want_state)
        return x, StateParts(mixer_state, mixer_tail, mlp_tail).joined()

    def _both(self, x: Tensor, layout: Layout, state: State | None, want_state: bool) -> tuple[Tensor, State | None]:
        old = self.parts_of(state)
        x, mixer_state, mixer_tail = self.mix(x, layout, old.mixer, old.mixer_tail, want_state)
        x, mlp_tail = self._feed_forward(x, layout, old.mlp_tail, want_state)
        return x, StateParts(mixer_state, mixer_tail, mlp_tail).joined()

    def mix(
        self, x: Tensor, layout: Layout, state: State | None, tail: Tensor | None, want_state: bool
    ) -> tuple[Tensor, State | None, Tensor | None]:
        """The first sublayer. Returns the residual stream, the mixer's state and the convolution's tail."""
        if self.mixer_conv is None:
            normed = self.mixer_norm(x)
        else:
            normed, tail = self.mixer_conv(x, self.mixer_norm.weight, layout, tail, want_state)
        mixed, state = self.mixer(normed, layout, state, want_state)
        return x + mixed, state, tail

    def _feed_forward(
        self, x: Tensor, layout: Layout, tail: Tensor | None, want_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        if self.mlp_conv is None:
            normed = self.mlp_norm(x)
        else:
            normed, tail = self.mlp_conv(x, self.mlp_norm.weight, layout, tail, want_state)
        return x + self.mlp(normed), tail

    def parts_of(self, state: State | None) -> StateParts:
        if state is None or self.mixer_conv is None:
            return StateParts(state)
        return StateParts(state[:-2] or None, mixer_tail=state[-2], mlp_tail=state[-1])

    def empty_state(self, documents: int, device: torch.device) -> State:
        """The state before any token, if the mixer's has a fixed size."""
        tails = [conv.empty_tail(documents, device) for conv in self._convs()]
        return (*self.mixer.empty_state(documents, device), *tails)

    def empty_slots(self, rows: int, capacity: int, device: torch.device) -> State:
        tails = [conv.empty_tail(rows, device) for conv in self._convs()]
        return (*self.mixer.empty_slots(rows, capacity, device), *tails)

    def fill_slot(self, slot: State, state: State | None, length: int) -> None:
        """As `Mixer.fill_slot`."""
        own, given = self.parts_of(slot), self.parts_of(state)
        self.mixer.fill_slot(own.mixer or (), given.mixer, length)
        for tail, source in ((own.mixer_tail, given.mixer_tail), (own.mlp_tail, given.mlp_tail)):
            if tail is not None:
                tail.copy_(torch.zeros_like(tail) if source is None else source)

    def enter_slice(self, state: State, layout: Layout) -> State:
        """From the state of each row where a segment begins, to what `forward` takes."""
        own = len(state) - len(self._convs())
        return (*self.mixer.enter_slice(state[:own], layout), *to_documents(state[own:], layout))

    def leave_slice(self, state: State, layout: Layout) -> State:
        """From what `forward` gave for a segment, to the state of each row."""
        own = len(state) - len(self._convs())
        return (*self.mixer.leave_slice(state[:own], layout), *to_rows(state[own:], layout))

    def kernel_names(self, device: torch.device, dtype: torch.dtype) -> set[str]:
        return {self.mixer.kernel_name(device, dtype), *(conv.kernel_name(device, dtype) for conv in self._convs())}

    def _convs(self) -> list[ShortConv]:
        return [conv for conv in (self.mixer_conv, self.mlp_conv) if conv is not None]


def _save_products(_: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Keeps the results of PyTorch's matrix products and attention, and of every op that a library has registered.

    The norm with its convolution is such an op, but as cheap as a norm.
    """
    namespace, _, name = op.name().partition("::")
    costly = namespace not in ("aten", "prims", "prim") or name in ("mm", "addmm") or "attention" in name
    return CheckpointPolicy.MUST_SAVE if costly and name != "norm_conv" else CheckpointPolicy.PREFER_RECOMPUTE


_PRODUCTS: Any = functools.partial(create_selective_checkpoint_contexts, _save_products)
_PRODUCTS.cache_hash = "products"  # without one, torch.compile would not cache a graph that uses it


def _keep_input(function: Callable, *args: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False)


def _keep_products(function: Callable, *args: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False, context_fn=_PRODUCTS)
