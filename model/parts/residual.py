"""Computes a block's two residual branches, and applies activation checkpointing to them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ..component import Component
from ..feed_forward import FeedForward
from ..layout import Layout
from .short_conv import ShortConv


class Branch(NamedTuple):
    """The modules of one residual branch, `layer(conv(norm(x)))`."""

    norm: nn.RMSNorm
    conv: ShortConv | None
    layer: Any  # the mixer or the feed-forward layer

    def layer_input(
        self, x: Tensor, layout: Layout, tail: Tensor | None, want_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns `conv(norm(x))`, and the convolution's next tail."""
        if self.conv is None:
            return self.norm(x), tail
        return self.conv(x, self.norm.weight, layout, tail, want_state)


class Residual:
    """Adds a branch to the residual stream in the model's dtype. `fused.py` and `decoding.py` have subclasses."""

    preserve_rng_state = True

    def add(
        self, branch: Branch, x: Tensor, layout: Layout, tail: Tensor | None, want_state: bool, *arguments: Any
    ) -> tuple[Tensor, Any, Tensor | None]:
        """Returns the new residual stream, the layer's second result, and the convolution's `tail`: its last inputs.

        The layer gets `arguments` after its input and the layout. Its second result is a mixer's state, or a
        feed-forward layer's `Auxiliary`.
        """
        normed, tail = branch.layer_input(x, layout, tail, want_state)
        y, second = branch.layer(normed, layout, *arguments)
        return x + y, second, tail

    def recomputing(self, layer: Component, level: str, function: Callable, *arguments: Any) -> Any:
        """Calls the function of a layer's branch, and saves as much for the backward pass as the level says."""
        if level == "none":
            return function(*arguments)
        if level == "mlp" and isinstance(layer, FeedForward):
            return self.saving_inputs(function, *arguments)
        return checkpoint(function, *arguments, use_reentrant=False, context_fn=_SAVE_COSTLY_RESULTS)

    def saving_inputs(self, function: Callable, *arguments: Any) -> Any:
        """Calls a function and saves only its inputs, so that the backward pass runs it again."""
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=self.preserve_rng_state)


def is_costly(op: Any) -> bool:
    """Returns whether an op is a matmul, attention or a custom op. Two of the custom ops are only norms."""
    namespace, _, name = op.name().partition("::")
    is_custom = namespace not in ("aten", "prims", "prim")
    return (is_custom or name in ("mm", "addmm") or "attention" in name) and name not in ("norm_conv", "gated_norm")


def _policy(_: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_costly(op) else CheckpointPolicy.PREFER_RECOMPUTE


_SAVE_COSTLY_RESULTS: Any = functools.partial(create_selective_checkpoint_contexts, _policy)
_SAVE_COSTLY_RESULTS.cache_hash = "costly"  # without one, torch.compile would not cache a graph that uses it
